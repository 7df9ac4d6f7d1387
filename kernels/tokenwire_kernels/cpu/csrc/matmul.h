/* Rows times a packed matrix, or each row times its own matrix of a stack.
 *
 * A piece of work is one band of rows times a few strips. A thread puts a band in the order that the
 * tiles read it in, and keeps that copy for its next piece. */

enum {
    BLOCK_STEPS = 16,       /* the depth that all of a band's tiles take at a time: those weights stay in L1 */
    MAX_STRIPS = 4,         /* in a piece */
    PREFETCH_BYTES = 16384, /* how far ahead to prefetch weights */
};

struct lora {
    const struct matrix *b;
    const float *shrunk;              /* a @ x: [entries][rank rounded up to PANEL] */
    const int32_t *choices, *entries; /* by row: its matrix of `b`, or -1, and its row of `shrunk` */
};

struct matmul {
    const struct matrix *matrix;
    const float *x;
    const int32_t *sources; /* the row of x for each row of `out`; NULL if they are the same */
    struct rows out;
    const struct band *bands;
    int64_t band_count;
    const struct lora *lora;
    enum activation activation;
    float soft_cap;
    bool times_out; /* multiply the result by what `out` holds */
    /* Set by matmul(). */
    int64_t piece_strips, band_pieces;
    struct narrow_inputs narrow;
};

/* Copies a band's rows of x to [tiles][steps][the tile's rows][PANEL], with zeros past the depth. */
static void copy_band(const struct matmul *job, const struct band *band, float *to) {
    int64_t depth = job->matrix->depth, steps = steps_of(job->matrix), tiles = divide_up(band->rows, TILE_ROWS);
    for (int64_t t = 0; t < tiles; t++) {
        int64_t first = split_point(band->rows, tiles, t), rows = split_point(band->rows, tiles, t + 1) - first;
        const float *from[TILE_ROWS];
        for (int64_t r = 0, row = band->first + first; r < rows; r++, row++)
            from[r] = job->x + (job->sources ? job->sources[row] : row) * depth;
        for (int64_t k = 0; k < steps * PANEL; k += PANEL) {
            for (int64_t r = 0; r < rows; r++, to += PANEL) {
                FOR_UNROLLED (int i = 0; i < PANEL; i += LANES) store(to + i, load_at(from[r], k + i, depth, 0));
            }
        }
    }
}

#define FOUR(step, size) (step) * (size), (step + 1) * (size), (step + 2) * (size), (step + 3) * (size)
#define OFFSETS(size)                                                                                                  \
    { FOUR(0, size), FOUR(4, size), FOUR(8, size), FOUR(12, size) }
static const int64_t STEP_OFFSETS[][BLOCK_STEPS] = {
    [FLOAT32] = OFFSETS(4 * STRIP * PANEL),
    [BFLOAT16] = OFFSETS(2 * STRIP * PANEL),
    [FLOAT16] = OFFSETS(2 * STRIP * PANEL),
    [INT8] = OFFSETS(STRIP * PANEL),
};

INLINE void set_weights(struct product *product, enum type type, const char *weights) {
    product->panels[0] = weights;
    product->panels[1] = weights + slab_bytes(type);
    product->offsets = STEP_OFFSETS[type];
}

/* y += b @ shrunk, for one row and one strip. */
static void lora_expand(const struct lora *lora, int64_t row, int64_t strip, float *y) {
    if (lora->choices[row] < 0) return;
    const struct matrix *b = lora->b;
    for (int64_t step = 0; step < steps_of(b); step += BLOCK_STEPS) {
        struct prefetcher nothing = {0};
        struct product product = {
            .x = lora->shrunk + (lora->entries[row] * steps_of(b) + step) * PANEL,
            .steps = min_int(BLOCK_STEPS, steps_of(b) - step),
            .y = y,
            .y_panel = PANEL,
            .resume = true,
            .prefetch = &nothing,
        };
        set_weights(&product, b->type, weights_at(b, lora->choices[row] * strips_of(b) + strip, step));
        multiply(b->type, 1, 2, &product);
    }
}

/* Applies the bias, the activation and the cap to a strip's sums, and writes them out. */
static void apply_epilogue(const struct matmul *job, const struct band *band, int64_t strip, const float *y) {
    const struct matrix *m = job->matrix;
    const int64_t size = job->out.size, stride = job->out.stride, width = m->gated ? PANEL : STRIP;
    const enum activation activation = job->activation;
    const float cap = job->soft_cap, *biases = m->bias ? m->bias + band->matrix * m->columns : NULL;
    const bool gated = m->gated, times_out = job->times_out;
    for (int64_t i = 0, at = strip * width; i < width && at < size; i += LANES, at += LANES) {
        vec bias = biases ? load_at(biases, at, size, 0) : splat(0);
        vec up_bias = biases && gated ? load_at(biases + size, at, size, 0) : splat(0);
        float *out = job->out.data + band->first * stride;
        for (int64_t r = 0, rows = band->rows; r < rows; r++, out += stride) {
            vec value = activate(load(y + r * STRIP + i) + bias, activation);
            if (gated) value *= activate(load(y + r * STRIP + PANEL + i) + up_bias, up_activation(activation));
            if (times_out) value *= load_at(out, at, size, 0);
            store_at(out, at, size, cap ? soft_capped(value, cap) : value);
        }
    }
}

/* A thread's scratch. */
struct matmul_scratch {
    float y[MAX_STRIPS * BAND_ROWS * STRIP]; /* [strips][rows][STRIP] */
    union {
        float widened[BLOCK_STEPS * PANEL * STRIP];
        struct integer_scales scales;
    };
    float x[]; /* and after the band, the `struct affine`s of a quantized matrix */
};

/* Multiplies each tile of a band by a block (some steps of one strip), while prefetching from `next` on. */
INLINE void multiply_block(const struct matrix *m, int64_t strip, int64_t step, int64_t steps, int64_t rows,
                           struct matmul_scratch *scratch, float *y, uintptr_t next) {
    const int64_t tiles = divide_up(rows, TILE_ROWS);
    enum type type = m->type;
    struct prefetcher prefetch = {next, UINTPTR_MAX, .pace = divide_up(256, tiles)};
    struct product product = {
        .scales = scales_at(m, strip, step),
        .steps = steps,
        .y_row = STRIP,
        .y_panel = PANEL,
        .resume = step > 0,
        .prefetch = &prefetch,
        .widened = type == INT8 && tiles > 1 ? scratch->widened : NULL,
    };
    set_weights(&product, type, weights_at(m, strip, step));
    for (int64_t line = 0; type == INT8 && line < steps * PANEL / GROUP * STRIP * 4; line += 64)
        __builtin_prefetch((const void *)((uintptr_t)product.scales + PREFETCH_BYTES / 8 + line), 0, 2);
    for (int64_t t = 0, row = 0; t < tiles; t++) {
        int64_t height = split_point(rows, tiles, t + 1) - row;
        product.x = scratch->x + (row * steps_of(m) + step * height) * PANEL;
        product.y = y + row * STRIP;
        multiply(type, height, 2, &product);
        row += height;
        if (type == INT8 && product.widened) { /* converting int8 is costly, so the other tiles reuse the result */
            set_weights(&product, type = FLOAT32, (const char *)scratch->widened);
            prefetch.pace = divide_up(prefetch.pace, 4);
        }
    }
}

/* The same for a matrix with scale tables. */
static void multiply_quantized_block(const struct matrix *m, int64_t strip, int64_t step, int64_t steps, int64_t rows,
                                     struct matmul_scratch *scratch, float *y, uintptr_t next) {
    struct affine *affine = (struct affine *)(scratch->x + rows * steps_of(m) * PANEL);
    struct quantized_block block = prepare_block(m, strip, step, steps, affine, next);
    if (is_fused(rows)) {
        if (step == 0) memset(y, 0, rows * STRIP * sizeof *y);
        QUANTIZED_TILES[m->type][rows](&block, scratch->x + step * rows * PANEL, y);
        return;
    }
    QUANTIZED_TILES[m->type][0](&block, NULL, scratch->widened);
    struct prefetcher nothing = {0};
    struct product product = {
        .steps = steps, .y_row = STRIP, .y_panel = PANEL, .resume = step > 0, .prefetch = &nothing};
    set_weights(&product, FLOAT32, (const char *)scratch->widened);
    for (int64_t t = 0, row = 0, tiles = divide_up(rows, TILE_ROWS); t < tiles; t++) {
        int64_t height = split_point(rows, tiles, t + 1) - row;
        product.x = scratch->x + (row * steps_of(m) + step * height) * PANEL;
        product.y = y + row * STRIP;
        multiply(FLOAT32, height, 2, &product);
        row += height;
    }
}

/* The same in bf16 arithmetic. */
static void multiply_bfloat16_block(const struct narrow_inputs *inputs, const struct band *band, int64_t strip,
                                    int64_t step, int64_t steps, float *y, uintptr_t next) {
    const struct matrix *m = inputs->matrix;
    const struct dot_unit *unit = DOT_UNITS[m->unit];
    const int64_t tiles = divide_up(band->rows, unit->tile_rows);
    struct prefetcher prefetch = {next, UINTPTR_MAX, .pace = divide_up(256, tiles)};
    struct product product = {
        .steps = steps, .y_row = STRIP, .y_panel = PANEL, .resume = step > 0, .prefetch = &prefetch};
    set_weights(&product, BFLOAT16, weights_at(m, strip, step));
    for (int64_t t = 0, row = 0; t < tiles; t++) {
        const int64_t height = split_point(band->rows, tiles, t + 1) - row;
        product.x = inputs->numbers + (band->first + row) * inputs->row_bytes + 2 * step * height * PANEL;
        product.y = y + row * STRIP;
        unit->multiply_bfloat16(height, 2, &product);
        row += height;
    }
}

/* The same in integer arithmetic. */
static void multiply_integer_block(const struct narrow_inputs *inputs, const struct band *band, int64_t strip,
                                   int64_t step, int64_t steps, struct integer_scales *spare, float *y,
                                   uintptr_t next) {
    const struct matrix *m = inputs->matrix;
    const int64_t group_steps = m->input_group / PANEL;
    struct integer_product product = {
        .type = m->type,
        .codes = weights_at(m, strip, step),
        .x = (const int8_t *)inputs->numbers + band->first * inputs->row_bytes + step * PANEL * band->rows,
        .inputs = inputs->groups + band->first * inputs->row_groups + step / group_steps * band->rows,
        .rows = band->rows,
        .steps = steps,
        .group_steps = group_steps,
        .y = y,
        .resume = step > 0,
        .fetch = next,
    };
    find_integer_scales(m, strip, step, spare, &product);
    DOT_UNITS[m->unit]->multiply_integers(&product);
}

/* As fp32, a whole block would crowd the tiles' inputs out of L1. A fused tile keeps no weights there. */
INLINE int64_t block_steps(const struct matrix *m, int64_t rows) {
    if (m->input_group) return INTEGER_STEPS;
    if (m->scaling.groups) return is_fused(rows) ? 2 * BLOCK_STEPS : BLOCK_STEPS / 2;
    return rows > TILE_ROWS && (m->type == INT8 || m->type == FLOAT32) ? BLOCK_STEPS / 2 : BLOCK_STEPS;
}

static void matmul_piece(const void *argument, int64_t piece, struct workspace *workspace) {
    const struct matmul *job = argument;
    const struct matrix *m = job->matrix;
    const struct band *band = &job->bands[piece / job->band_pieces];
    const int64_t first = piece % job->band_pieces * job->piece_strips, base = band->matrix * strips_of(m) + first;
    const int64_t strips = min_int(job->piece_strips, strips_of(m) - first), steps = steps_of(m);
    const bool one_tile = band->rows <= TILE_ROWS;
    const int64_t block = block_steps(m, band->rows);
    struct matmul_scratch *d = workspace->scratch;
    struct narrow_inputs narrow = job->narrow;
    if (m->unit && !narrow.numbers) {
        give_memory(&narrow, (char *)d->x);
        if (workspace->scratch_tag < 0) narrow_piece(&narrow, 0, workspace);
    }
    if (!m->unit && workspace->scratch_tag != band - job->bands) copy_band(job, band, d->x);
    workspace->scratch_tag = band - job->bands;

    float *y = d->y;
    for (int64_t step = 0; step < steps; step += block) {
        for (int64_t s = 0; s < strips; s++) {
            const char *next = s + 1 < strips         ? weights_at(m, base + s + 1, step)
                               : step + block < steps ? weights_at(m, base, step + block)
                                                      : weights_at(m, base + strips, 0);
            /* With one strip to a piece, the weights are simply read from end to end. */
            uintptr_t lead = one_tile ? PREFETCH_BYTES : block * step_bytes(m->type);
            uintptr_t fetch = job->piece_strips > 1 ? (uintptr_t)next : (uintptr_t)weights_at(m, base, step) + lead;
            const int64_t count = min_int(block, steps - step);
            float *sums = y + s * band->rows * STRIP;
            if (m->input_group) {
                multiply_integer_block(&narrow, band, base + s, step, count, &d->scales, sums, fetch);
            } else if (m->unit) {
                multiply_bfloat16_block(&narrow, band, base + s, step, count, sums, fetch);
            } else if (m->scaling.groups) {
                multiply_quantized_block(m, base + s, step, count, band->rows, d, sums, fetch);
            } else {
                multiply_block(m, base + s, step, count, band->rows, d, sums, fetch);
            }
        }
    }
    for (int64_t s = 0; s < strips; s++, y += band->rows * STRIP) {
        for (int64_t r = 0; job->lora && r < band->rows; r++)
            lora_expand(job->lora, band->first + r, first + s, y + r * STRIP);
        apply_epilogue(job, band, first + s, y);
    }
}

static failure matmul(struct pool *pool, struct matmul job) {
    int64_t strips = strips_of(job.matrix), rows = 0;
    for (int64_t index = 0; index < job.band_count; index++) rows = max_int(rows, job.bands[index].rows);
    if (!rows) return NULL;
    int64_t band_bytes = rows * steps_of(job.matrix) * PANEL * sizeof(float);
    size_t scratch = band_bytes + affine_bytes(job.matrix);
    if (job.matrix->unit) {
        job.narrow = (struct narrow_inputs){job.matrix, job.x, job.sources, job.bands, job.band_count};
        plan_narrowing(&job.narrow);
        failure failed = narrow_if_many(pool, &job.narrow);
        if (failed) return failed;
        band_bytes = rows * job.narrow.row_bytes;
        scratch = job.narrow.numbers ? 0 : narrow_bytes(&job.narrow);
    }
    /* A band too large for L2 is best shared by several strips, as long as that leaves enough pieces. */
    int64_t spare = job.band_count * strips / (8 * pool_threads(pool));
    job.piece_strips = rows > BAND_ROWS / 3 && band_bytes > 256 * 1024 ? max_int(1, min_int(MAX_STRIPS, spare)) : 1;
    if (job.matrix->scaling.input_order == SHUFFLED) job.piece_strips = 1; /* see prepare_block */
    job.band_pieces = divide_up(strips, job.piece_strips);
    return parallel_for(pool, matmul_piece, &job, job.band_count * job.band_pieces,
                        sizeof(struct matmul_scratch) + scratch);
}
