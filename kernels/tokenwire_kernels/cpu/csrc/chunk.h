/* Attention of a tile of queries over one chunk of positions.
 *
 * Chunks start at multiples of CHUNK. Each gets a softmax of its own, and a query's chunks are merged
 * in order. So its result is the same whichever queries share its tile and whichever thread takes a
 * chunk. A query never multiplies a value that it cannot see, not even by zero: that may be NaN. */

enum { CHUNK = 256, CHUNK_PAGES = CHUNK / PANEL };

/* A softmax-weighted sum, not yet divided by the sum of its weights. */
struct partial {
    _Alignas(64) float top; /* the weights are exp(score - top) */
    _Alignas(64) vec weights[PARTS];
    float values[]; /* [head_dim] */
};

INLINE int64_t partial_bytes(const struct layer *layer) {
    return sizeof(struct partial) + layer->head_dim * sizeof(float);
}

INLINE struct partial *partial_at(const struct layer *layer, void *partials, int64_t index) {
    return (struct partial *)((char *)partials + index * partial_bytes(layer));
}

INLINE void clear_partial(struct partial *partial, int64_t size) {
    partial->top = -FLT_MAX;
    FOR_UNROLLED (int part = 0; part < PARTS; part++) partial->weights[part] = splat(0);
    for (int64_t i = 0; i < size; i += LANES) store(partial->values + i, splat(0));
}

/* Merging a cleared partial changes nothing but the sign of a zero. */
static void merge(struct partial *into, const struct partial *next, int64_t size) {
    float top = next->top > into->top ? next->top : into->top;
    vec old = exp_of(splat(into->top - top)), new = exp_of(splat(next->top - top));
    into->top = top;
    FOR_UNROLLED (int part = 0; part < PARTS; part++)
        into->weights[part] = madd(into->weights[part], old, next->weights[part] * new);
    for (int64_t i = 0; i < size; i += LANES)
        store(into->values + i, madd(load(into->values + i), old, load(next->values + i) * new));
}

static void write_result(float *out, const struct partial *partial, int64_t size) {
    float factor = 1 / total(partial->weights);
    for (int64_t i = 0; i < size; i += LANES) store(out + i, load(partial->values + i) * factor + 0.0f); /* no -0 */
}

struct chunk {
    const char *keys, *values;
    int64_t pages[CHUNK_PAGES]; /* the offset of each page from both; set only where some query looks */
    struct lookahead ahead;
};

/* The positions that a query sees. */
struct span {
    int first, end;
};

INLINE void hide_unseen(float *scores, int page, struct span span) {
    FOR_UNROLLED (int i = 0; i < PANEL; i += LANES) {
        ivec position = lane_numbers() + (page * PANEL + i);
        store(scores + i, choose((position >= span.first) & (position < span.end), load(scores + i), splat(-INFINITY)));
    }
}

/* Turns a row's scores into weights. Its PANEL scores for each page are `stride` apart. */
INLINE void weigh(float *scores, int64_t stride, struct span span, float cap, struct partial *partial) {
    const int first_page = span.first / PANEL, last_page = (span.end - 1) / PANEL;
    float *first = scores + first_page * stride, *last = scores + last_page * stride;
    for (float *at = first; cap && at <= last; at += stride) {
        FOR_UNROLLED (int i = 0; i < PANEL; i += LANES) store(at + i, soft_capped(load(at + i), cap));
    }
    if (span.first % PANEL) hide_unseen(first, first_page, span);
    if (span.end % PANEL) hide_unseen(last, last_page, span);

    vec tops[PARTS], sums[PARTS] = {0};
    FOR_UNROLLED (int part = 0; part < PARTS; part++) tops[part] = splat(-FLT_MAX);
    for (float *at = first; at <= last; at += stride) {
        FOR_UNROLLED (int part = 0; part < PARTS; part++) tops[part] = larger(load(at + part * LANES), tops[part]);
    }
    FOR_UNROLLED (int part = 1; part < PARTS; part++) tops[0] = larger(tops[part], tops[0]);
    const float top = partial->top = largest(tops[0]);
    for (float *at = first; at <= last; at += stride) {
        FOR_UNROLLED (int part = 0; part < PARTS; part++) {
            vec weights = exp_of(load(at + part * LANES) - top);
            store(at + part * LANES, weights);
            sums[part] += weights;
        }
    }
    FOR_UNROLLED (int part = 0; part < PARTS; part++) partial->weights[part] = sums[part];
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
                store(at, madd(weight, widen(type, slab, k, part), load(at)));
        }
    }
}

struct queries {
    const float *x;         /* [head_dim / PANEL][rows][PANEL], already scaled */
    const int64_t *offsets; /* of the slabs in a page */
    int64_t rows;
    struct span spans[TILE_ROWS]; /* from the start of the chunk; neither end falls from one row to the next */
};

/* Writes a partial for each row. `scores` is scratch, and becomes [CHUNK_PAGES][rows][PANEL]. */
static void attend_chunk(const struct attention_op *op, struct chunk *chunk, const struct queries *q, float *scores,
                         void *partials) {
    const struct layer *layer = &op->layer;
    const enum type type = layer->type;
    const int64_t rows = q->rows, size = layer->head_dim, steps = size / PANEL, stride = rows * PANEL;
    const struct span *spans = q->spans, *last = &spans[rows - 1];
    for (int64_t r = 0; r < rows; r++) clear_partial(partial_at(layer, partials, r), size);
    if (spans[0].first >= last->end) return;

    struct product product = {q->x,           .offsets = q->offsets, .steps = steps,
                              .y_row = PANEL, .y_panel = stride,     .ahead = &chunk->ahead};
    for (int page = spans[0].first / PANEL, end = divide_up(last->end, PANEL); page < end; page += 2) {
        int panels = least(2, end - page);
        product.panels[0] = chunk->keys + chunk->pages[page];
        product.panels[1] = chunk->keys + chunk->pages[page + panels - 1];
        product.y = scores + page * stride;
        multiply(type, rows, panels, &product);
    }

    /* The pages that every row sees whole go through the tile; the ragged ends go row by row. */
    const int whole_first = round_up(last->first, PANEL), whole_end = most(whole_first, spans[0].end / PANEL * PANEL);
    for (int64_t r = 0; r < rows; r++) {
        if (spans[r].first == spans[r].end) continue;
        struct partial *partial = partial_at(layer, partials, r);
        weigh(scores + r * PANEL, stride, spans[r], op->soft_cap, partial);
        WITH_FLOAT_TYPE(type, add_values, chunk, scores + r * PANEL, stride, spans[r].first,
                        least(spans[r].end, whole_first), partial->values, size);
    }
    product = (struct product){
        .x = scores + whole_first * rows,
        .offsets = chunk->pages + whole_first / PANEL,
        .steps = (whole_end - whole_first) / PANEL,
        .y_row = partial_bytes(layer) / sizeof(float),
        .y_panel = PANEL,
        .resume = true,
        .ahead = &chunk->ahead,
    };
    for (int64_t step = 0; product.steps && step < steps; step += 2) {
        int panels = least(2, steps - step);
        product.panels[0] = chunk->values + q->offsets[step];
        product.panels[1] = chunk->values + q->offsets[step + panels - 1];
        product.y = partial_at(layer, partials, 0)->values + step * PANEL;
        multiply(type, rows, panels, &product);
    }
    for (int64_t r = 0; r < rows; r++)
        WITH_FLOAT_TYPE(type, add_values, chunk, scores + r * PANEL, stride, whole_end, spans[r].end,
                        partial_at(layer, partials, r)->values, size);
}
