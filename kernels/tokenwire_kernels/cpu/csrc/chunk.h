/* Attention of a tile of queries over one chunk of positions.
 *
 * Chunks start at multiples of CHUNK. Each gets a softmax of its own, and a query's chunks are merged
 * in order. So its result is the same whichever queries share its tile and whichever thread takes a
 * chunk. A masked value is skipped, not multiplied by zero, because it may be NaN. */

enum { CHUNK = 256, CHUNK_PAGES = CHUNK / PANEL };

/* The state of an online softmax: a weighted sum of values, not yet divided by the sum of the weights. */
struct softmax_state {
    _Alignas(64) float max_score; /* the weights are exp(score - max_score) */
    _Alignas(64) vec weights[PARTS];
    float values[]; /* [head_dim] */
};

INLINE int64_t state_bytes(const struct attention_layer *layer) {
    return sizeof(struct softmax_state) + layer->head_dim * sizeof(float);
}

INLINE struct softmax_state *state_at(const struct attention_layer *layer, void *states, int64_t index) {
    return (struct softmax_state *)((char *)states + index * state_bytes(layer));
}

INLINE void clear_state(struct softmax_state *state, int64_t size) {
    state->max_score = -FLT_MAX;
    FOR_UNROLLED (int part = 0; part < PARTS; part++) state->weights[part] = splat(0);
    for (int64_t i = 0; i < size; i += LANES) store(state->values + i, splat(0));
}

/* Merging a cleared state changes nothing but the sign of a zero. */
static void merge_states(struct softmax_state *into, const struct softmax_state *next, int64_t size) {
    float max_score = next->max_score > into->max_score ? next->max_score : into->max_score;
    vec old = exp_of(splat(into->max_score - max_score)), new = exp_of(splat(next->max_score - max_score));
    into->max_score = max_score;
    FOR_UNROLLED (int part = 0; part < PARTS; part++)
        into->weights[part] = fmadd(into->weights[part], old, next->weights[part] * new);
    for (int64_t i = 0; i < size; i += LANES)
        store(into->values + i, fmadd(load(into->values + i), old, load(next->values + i) * new));
}

/* A `sink` is one more score, whose value is zero. */
static void write_result(const struct attention_layer *layer, float *out, const struct softmax_state *state,
                         const float *sink) {
    const int64_t size = layer->head_dim;
    float total = reduce_sum(state->weights);
    if (sink) total += exp_of(min_vec(splat(88), splat(*sink - state->max_score)))[0];
    const float factor = (float)cache_factor(layer, layer->v_scale) / total;
    for (int64_t i = 0; i < size; i += LANES) store(out + i, load(state->values + i) * factor + 0.0f); /* no -0 */
}

struct chunk {
    const char *keys, *values;
    int64_t pages[CHUNK_PAGES]; /* the offset of each page from both; set only where some query looks */
    struct prefetcher prefetch;
};

/* The positions that a query sees. */
struct span {
    int first, end;
};

INLINE void mask_scores(float *scores, int page, struct span span) {
    FOR_UNROLLED (int i = 0; i < PANEL; i += LANES) {
        ivec position = lane_numbers() + (page * PANEL + i);
        store(scores + i, blend((position >= span.first) & (position < span.end), load(scores + i), splat(-INFINITY)));
    }
}

/* Turns a row's scores into weights: in place, or `to_bfloat16` in `rounded`. In both, its PANEL numbers for each
 * page are `stride` apart. The first argument must be a constant. */
INLINE void softmax_chunk(bool to_bfloat16, float *scores, uint16_t *rounded, int64_t stride, struct span span,
                          float cap, struct softmax_state *state) {
    const int first_page = span.first / PANEL, last_page = (span.end - 1) / PANEL;
    float *first = scores + first_page * stride, *last = scores + last_page * stride;
    for (float *at = first; cap && at <= last; at += stride) {
        FOR_UNROLLED (int i = 0; i < PANEL; i += LANES) store(at + i, soft_capped(load(at + i), cap));
    }
    if (span.first % PANEL) mask_scores(first, first_page, span);
    if (span.end % PANEL) mask_scores(last, last_page, span);

    vec maxima[PARTS], sums[PARTS] = {0};
    FOR_UNROLLED (int part = 0; part < PARTS; part++) maxima[part] = splat(-FLT_MAX);
    for (float *at = first; at <= last; at += stride) {
        FOR_UNROLLED (int part = 0; part < PARTS; part++) maxima[part] = max_vec(load(at + part * LANES), maxima[part]);
    }
    FOR_UNROLLED (int part = 1; part < PARTS; part++) maxima[0] = max_vec(maxima[part], maxima[0]);
    const float max_score = state->max_score = reduce_max(maxima[0]);
    for (float *at = first; at <= last; at += stride) {
        FOR_UNROLLED (int part = 0; part < PARTS; part++) {
            vec weights = load(at + part * LANES) - max_score;
            weights = to_bfloat16 ? coarse_exp_of(weights) : exp_of(weights);
            if (to_bfloat16) store_uint16(rounded + (at - scores) + part * LANES, ((uvec)weights + 0x8000) >> 16);
            if (!to_bfloat16) store(at + part * LANES, weights);
            sums[part] += weights;
        }
    }
    FOR_UNROLLED (int part = 0; part < PARTS; part++) state->weights[part] = sums[part];
}

/* Adds the values at positions `first` to `end` to one row's sums: the arithmetic of a tile, a token at a time. */
INLINE void add_values(enum type type, const struct chunk *chunk, const float *weights, int64_t stride, int first,
                       int end, float *sums, int64_t size) {
    for (int position = first; position < end; position++) {
        const int page = position / PANEL, k = position % PANEL;
        const char *slab = chunk->values + chunk->pages[page];
        vec weight = splat(weights[page * stride + k]);
        for (float *at = sums; at < sums + size; slab += slab_bytes(type)) {
            FOR_UNROLLED (int part = 0; part < PARTS; part++, at += LANES)
                store(at, fmadd(weight, load_slab(type, slab, k, part), load(at)));
        }
    }
}

/* A thread's scratch for one tile. */
struct tile_scratch {
    float scores[CHUNK * TILE_ROWS];     /* [CHUNK_PAGES][rows][PANEL] */
    uint16_t weights[CHUNK * TILE_ROWS]; /* likewise, for a dot unit */
    _Alignas(64) char page[];            /* bf16 values, with zeros for the tokens that a row does not see */
};

/* Fills `to` with a page of bf16 values, of which only those in the span are kept. */
INLINE void mask_values(char *to, const char *page, struct span span, int64_t size) {
    for (int k = 0; k < PANEL; k += 2) {
        const uint32_t even = k >= span.first && k < span.end, odd = k + 1 >= span.first && k + 1 < span.end;
        const uint32_t mask = even * 0xFFFF | odd * 0xFFFF0000;
        for (int64_t at = 2 * k * PANEL; at < 2 * size * PANEL; at += slab_bytes(BFLOAT16)) {
            FOR_UNROLLED (int i = 0; i < PANEL; i += LANES)
                store(to + at + 4 * i, (vec)((uvec)load(page + at + 4 * i) & mask));
        }
    }
}

struct queries {
    const void *x;          /* [head_dim / PANEL][rows][PANEL], already scaled; bf16 for a dot unit */
    const int64_t *offsets; /* of the slabs in a page */
    int64_t rows;
    struct span spans[TILE_ROWS];   /* from the start of the chunk; both ends are sorted by row */
    const float *biases[TILE_ROWS]; /* each row's bias at the start of the chunk, if the op has one */
};

INLINE void add_bias(float *scores, int64_t stride, struct span span, const float *bias) {
    for (int page = span.first / PANEL; page * PANEL < span.end; page++) {
        float *at = scores + page * stride;
        FOR_UNROLLED (int i = 0; i < PANEL; i += LANES) store(at + i, load(at + i) + load(bias + page * PANEL + i));
    }
}

INLINE void multiply_pages(const struct attention_op *op, int64_t rows, int panels, const struct product *product) {
    if (op->unit) {
        DOT_UNITS[op->unit]->multiply_bfloat16(rows, panels, product);
    } else {
        multiply(op->layer.type, rows, panels, product);
    }
}

/* Adds to the states from `first` on, for each pair of panels of the values. The rest of `product` is set. */
INLINE void multiply_values(const struct attention_op *op, const char *values, int64_t rows, struct product *product,
                            struct softmax_state *first) {
    const int64_t steps = op->layer.head_dim / PANEL, slab = slab_bytes(op->layer.type);
    product->y_row = state_bytes(&op->layer) / sizeof(float);
    product->y_panel = PANEL;
    product->resume = true;
    for (int64_t step = 0; step < steps; step += 2) {
        const int panels = min_int(2, steps - step);
        product->panels[0] = values + step * slab;
        product->panels[1] = values + (step + panels - 1) * slab;
        product->y = first->values + step * PANEL;
        multiply_pages(op, rows, panels, product);
    }
}

/* Adds the values that some rows see at one ragged end of the chunk: each row's span, cut to `limits`. */
static void add_ragged_values(const struct attention_op *op, const struct chunk *chunk, const struct queries *q,
                              struct span limits, struct tile_scratch *scratch, void *states) {
    const struct attention_layer *layer = &op->layer;
    const int64_t stride = q->rows * PANEL;
    for (int64_t r = 0, rows; r < q->rows; r += rows) {
        const struct span span = {max_int(q->spans[r].first, limits.first), min_int(q->spans[r].end, limits.end)};
        rows = 1;
        if (!op->unit) {
            WITH_SLAB_TYPE(layer->type, add_values, chunk, scratch->scores + r * PANEL, stride, span.first, span.end,
                           state_at(layer, states, r)->values, layer->head_dim);
            continue;
        }
        /* A dot unit takes whole pages. The heads of one token share a masked copy. */
        while (r + rows < q->rows && !memcmp(&q->spans[r], &q->spans[r + rows], sizeof span)) rows++;
        for (int at = span.first / PANEL * PANEL; span.first < span.end && at < span.end; at += PANEL) {
            const struct span in_page = {span.first - at, span.end - at};
            mask_values(scratch->page, chunk->values + chunk->pages[at / PANEL], in_page, layer->head_dim);
            struct prefetcher nothing = {0};
            struct product product = {scratch->weights + at * q->rows + r * PANEL, .offsets = &(int64_t){0}, .steps = 1,
                                      .prefetch = &nothing};
            multiply_values(op, scratch->page, rows, &product, state_at(layer, states, r));
        }
    }
}

/* Writes a softmax state for each row. */
static void attend_chunk(const struct attention_op *op, struct chunk *chunk, const struct queries *q,
                         struct tile_scratch *scratch, void *states) {
    const struct attention_layer *layer = &op->layer;
    const int64_t rows = q->rows, size = layer->head_dim, stride = rows * PANEL;
    const struct span *spans = q->spans, *last = &spans[rows - 1];
    for (int64_t r = 0; r < rows; r++) clear_state(state_at(layer, states, r), size);
    if (spans[0].first >= last->end) return;

    struct product product = {q->x,           .offsets = q->offsets, .steps = size / PANEL,
                              .y_row = PANEL, .y_panel = stride,     .prefetch = &chunk->prefetch};
    for (int page = spans[0].first / PANEL, end = divide_up(last->end, PANEL); page < end; page += 2) {
        int panels = min_int(2, end - page);
        product.panels[0] = chunk->keys + chunk->pages[page];
        product.panels[1] = chunk->keys + chunk->pages[page + panels - 1];
        product.y = scratch->scores + page * stride;
        multiply_pages(op, rows, panels, &product);
    }

    for (int64_t r = 0; r < rows; r++) {
        if (spans[r].first == spans[r].end) continue;
        struct softmax_state *state = state_at(layer, states, r);
        float *scores = scratch->scores + r * PANEL;
        if (op->position_bias) add_bias(scores, stride, spans[r], q->biases[r]);
        if (op->unit) {
            softmax_chunk(true, scores, scratch->weights + r * PANEL, stride, spans[r], op->soft_cap, state);
        } else {
            softmax_chunk(false, scores, NULL, stride, spans[r], op->soft_cap, state);
        }
    }

    /* The pages that every row sees whole go through one tile, between the two ragged ends. */
    const int whole_first = round_up(last->first, PANEL),
              whole_end = max_int(whole_first, spans[0].end / PANEL * PANEL);
    if (spans[0].first < whole_first) add_ragged_values(op, chunk, q, (struct span){0, whole_first}, scratch, states);
    product = (struct product){
        .x = op->unit ? (void *)(scratch->weights + whole_first * rows) : scratch->scores + whole_first * rows,
        .offsets = chunk->pages + whole_first / PANEL,
        .steps = (whole_end - whole_first) / PANEL,
        .prefetch = &chunk->prefetch,
    };
    if (product.steps) multiply_values(op, chunk->values, rows, &product, states);
    if (last->end > whole_end) add_ragged_values(op, chunk, q, (struct span){whole_end, CHUNK}, scratch, states);
}
