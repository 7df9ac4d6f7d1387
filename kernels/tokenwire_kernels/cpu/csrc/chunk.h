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

/* Turns a row's scores into weights. Its PANEL scores for each page are `stride` apart. */
INLINE void softmax_chunk(float *scores, int64_t stride, struct span span, float cap, struct softmax_state *state) {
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
            vec weights = exp_of(load(at + part * LANES) - max_score);
            store(at + part * LANES, weights);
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

struct queries {
    const float *x;         /* [head_dim / PANEL][rows][PANEL], already scaled */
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

/* Writes a softmax state for each row. `scores` is scratch, and becomes [CHUNK_PAGES][rows][PANEL]. */
static void attend_chunk(const struct attention_op *op, struct chunk *chunk, const struct queries *q, float *scores,
                         void *states) {
    const struct attention_layer *layer = &op->layer;
    const enum type type = layer->type;
    const int64_t rows = q->rows, size = layer->head_dim, steps = size / PANEL, stride = rows * PANEL;
    const struct span *spans = q->spans, *last = &spans[rows - 1];
    for (int64_t r = 0; r < rows; r++) clear_state(state_at(layer, states, r), size);
    if (spans[0].first >= last->end) return;

    struct product product = {q->x,           .offsets = q->offsets, .steps = steps,
                              .y_row = PANEL, .y_panel = stride,     .prefetch = &chunk->prefetch};
    for (int page = spans[0].first / PANEL, end = divide_up(last->end, PANEL); page < end; page += 2) {
        int panels = min_int(2, end - page);
        product.panels[0] = chunk->keys + chunk->pages[page];
        product.panels[1] = chunk->keys + chunk->pages[page + panels - 1];
        product.y = scores + page * stride;
        multiply(type, rows, panels, &product);
    }

    /* The pages that every row sees whole go through the tile; the ragged ends go row by row. */
    const int whole_first = round_up(last->first, PANEL),
              whole_end = max_int(whole_first, spans[0].end / PANEL * PANEL);
    for (int64_t r = 0; r < rows; r++) {
        if (spans[r].first == spans[r].end) continue;
        struct softmax_state *state = state_at(layer, states, r);
        if (op->position_bias) add_bias(scores + r * PANEL, stride, spans[r], q->biases[r]);
        softmax_chunk(scores + r * PANEL, stride, spans[r], op->soft_cap, state);
        WITH_SLAB_TYPE(type, add_values, chunk, scores + r * PANEL, stride, spans[r].first,
                       min_int(spans[r].end, whole_first), state->values, size);
    }
    product = (struct product){
        .x = scores + whole_first * rows,
        .offsets = chunk->pages + whole_first / PANEL,
        .steps = (whole_end - whole_first) / PANEL,
        .y_row = state_bytes(layer) / sizeof(float),
        .y_panel = PANEL,
        .resume = true,
        .prefetch = &chunk->prefetch,
    };
    for (int64_t step = 0; product.steps && step < steps; step += 2) {
        int panels = min_int(2, steps - step);
        product.panels[0] = chunk->values + q->offsets[step];
        product.panels[1] = chunk->values + q->offsets[step + panels - 1];
        product.y = state_at(layer, states, 0)->values + step * PANEL;
        multiply(type, rows, panels, &product);
    }
    for (int64_t r = 0; r < rows; r++)
        WITH_SLAB_TYPE(type, add_values, chunk, scores + r * PANEL, stride, whole_end, spans[r].end,
                       state_at(layer, states, r)->values, size);
}
