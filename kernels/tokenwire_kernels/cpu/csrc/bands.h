/* A product's rows are cut into bands. This file puts a band's inputs in the order and the type that the
 * inner loops read. How a row is rounded depends on that row alone. */

enum {
    BAND_ROWS = 96,      /* enough arithmetic on each weight to hide the time to fetch it */
    PIECE_FLOATS = 8192, /* handing work to another thread costs about as much as going through this many floats */
    NARROW_BUFFER = POOL_BUFFERS - 1,
};

struct band {
    int64_t first, rows, matrix;
};

/* Cuts `rows` rows from `first` on into bands of nearly equal size, and returns how many. */
static int64_t cut_bands(struct band *bands, int64_t first, int64_t rows, int64_t matrix) {
    int64_t count = divide_up(rows, BAND_ROWS);
    for (int64_t index = 0; index < count; index++) {
        int64_t size = min_int(rows, round_up(divide_up(rows, count - index), TILE_ROWS));
        bands[index] = (struct band){first, size, matrix};
        first += size;
        rows -= size;
    }
    return count;
}

/* A product's inputs, rounded for its matrix's dot unit. Each band has a range of both arrays. */
struct narrow_inputs {
    const struct matrix *matrix;
    const float *x;
    const int32_t *sources; /* the row of x for each row of the bands; NULL if they are the same */
    const struct band *bands;
    int64_t band_count;
    int64_t rows, piece_rows, row_bytes, row_groups;
    char *numbers; /* NULL until they have been given memory */
    struct input_group *groups;
};

/* To [tiles][steps][the tile's rows][PANEL], with zeros past the depth. */
static void round_row(const struct narrow_inputs *job, const struct band *band, int64_t row, const float *x) {
    const int64_t depth = job->matrix->depth, tiles = divide_up(band->rows, DOT_UNITS[job->matrix->unit]->tile_rows);
    const int64_t tile = divide_up((row + 1) * tiles, band->rows) - 1, first = split_point(band->rows, tiles, tile);
    const int64_t stride = (split_point(band->rows, tiles, tile + 1) - first) * PANEL;
    uint16_t *to = (uint16_t *)(job->numbers + (band->first + first) * job->row_bytes) + (row - first) * PANEL;
    for (int64_t k = 0; k < depth; k += PANEL, to += stride) {
        FOR_UNROLLED (int i = 0; i < PANEL; i += LANES) store_bfloat16(to + i, load_at(x, k + i, depth, 0));
    }
}

/* To the `x` and `inputs` of `struct integer_product`. `size`, that of a group, must be a constant. */
INLINE void quantize_row(int size, const struct narrow_inputs *job, const struct band *band, int64_t row,
                         const float *x) {
    const struct matrix *m = job->matrix;
    const int64_t depth = m->depth, rows = band->rows;
    const int32_t zero = integer_zero(m, DOT_UNITS[m->unit]->int8_zero);
    const int32_t *inputs = inputs_of(m, band->matrix);
    char *codes = job->numbers + band->first * job->row_bytes + row * RUN_DEPTH;
    struct input_group *group = job->groups + band->first * job->row_groups + row;
    for (uint64_t k = 0; k < (uint64_t)depth; k += size, group += rows) {
        vec values[RUN_DEPTH / LANES], top = {0};
        float gathered[RUN_DEPTH];
        const int64_t count = depth - k;
        for (int64_t i = 0; inputs && i < min_int(size, count); i++) gathered[i] = x[inputs[k + i]];
        const float *from = inputs ? gathered : x + k;
        FOR_UNROLLED (int i = 0; i < size / LANES; i++) {
            values[i] = load_at(from, i * LANES, count, 0);
            top = max_vec(min_vec(absolute(values[i]), splat(INFINITY)), top); /* NaN gives an infinite scale */
        }
        const float largest = reduce_max(max_vec(top, splat(0x1p-100f))), inverse = 127 / largest;
        ivec sums = {0};
        FOR_UNROLLED (int i = 0; i < size / LANES; i++) {
            const ivec rounded = (ivec)fmadd(values[i], splat(inverse), splat(ROUNDER)) << 24 >> 24;
            store_int8(codes + k / RUN_DEPTH * rows * RUN_DEPTH + k % RUN_DEPTH + i * LANES, rounded);
            sums += rounded;
        }
        const int32_t sum = reduce_integers(sums);
        const float scale = largest * (1.0f / 127);
        *group = (struct input_group){scale, scale * sum, -zero * sum};
    }
}

static void narrow_piece(const void *argument, int64_t piece, struct workspace *workspace) {
    (void)workspace;
    const struct narrow_inputs *job = argument;
    const struct band *band = job->bands;
    for (int64_t row = piece * job->piece_rows; row < min_int((piece + 1) * job->piece_rows, job->rows); row++) {
        while (row >= band->first + band->rows) band++;
        const float *x = job->x + (job->sources ? job->sources[row] : row) * job->matrix->depth;
        switch (job->matrix->input_group) {
        case 0: round_row(job, band, row - band->first, x); break;
        case 16: quantize_row(16, job, band, row - band->first, x); break;
        case 32: quantize_row(32, job, band, row - band->first, x); break;
        default: quantize_row(RUN_DEPTH, job, band, row - band->first, x);
        }
    }
}

/* Fills in the sizes. */
static void plan_narrowing(struct narrow_inputs *job) {
    const struct matrix *m = job->matrix;
    const struct band *last = &job->bands[job->band_count - 1];
    job->rows = last->first + last->rows;
    job->piece_rows = divide_up(2 * PIECE_FLOATS, m->depth);
    job->row_bytes = m->input_group ? round_up(m->depth, RUN_DEPTH) : 2 * round_up(m->depth, PANEL);
    job->row_groups = m->input_group ? divide_up(m->depth, m->input_group) : 0;
}

INLINE int64_t number_bytes(const struct narrow_inputs *job) { return job->rows * job->row_bytes + 16 * RUN_DEPTH; }

INLINE int64_t narrow_bytes(const struct narrow_inputs *job) {
    return number_bytes(job) + job->rows * job->row_groups * sizeof *job->groups;
}

INLINE void give_memory(struct narrow_inputs *job, char *memory) {
    job->numbers = memory;
    job->groups = (struct input_group *)(memory + number_bytes(job));
}

/* Many rows are rounded once for all threads. A few are left for each thread to round, which is quicker than
 * reading them from another core's cache. */
static failure narrow_if_many(struct pool *pool, struct narrow_inputs *job) {
    if (job->rows <= job->piece_rows) return NULL;
    char *memory = pool_buffer(pool, NARROW_BUFFER, narrow_bytes(job));
    if (!memory) return OUT_OF_MEMORY;
    give_memory(job, memory);
    return parallel_for(pool, narrow_piece, job, divide_up(job->rows, job->piece_rows), 0);
}
