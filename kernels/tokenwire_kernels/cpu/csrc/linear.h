/* `linear` with its LoRA updates, and the grouping of rows by matrix that experts.h uses too. */

enum { ORDER_BUFFER, BANDS_BUFFER, CHOICES_BUFFER, INNER_BUFFER, RESULTS_BUFFER };
enum { LORA_ORDER_BUFFER = RESULTS_BUFFER + 1, LORA_BANDS_BUFFER, LORA_CHOICES_BUFFER, SHRUNK_BUFFER };

/* Choices of a matrix from a stack, sorted by matrix so that each is read once. */
struct grouping {
    int32_t *entries; /* by choice: its place in the sorted order */
    int32_t *sources; /* by place: the row that made the choice */
    struct band *bands;
    int64_t band_count;
};

/* A counting sort of `per_row` choices for each row, without the negative ones. It uses `buffer` and `buffer + 1`. */
static failure sort_by_matrix(struct pool *pool, int buffer, struct grouping *g, const int32_t *choices, int64_t count,
                              int64_t per_row, int64_t matrices) {
    g->entries = pool_buffer(pool, buffer, (2 * count + matrices) * sizeof(int32_t));
    g->bands = pool_buffer(pool, buffer + 1, (count / BAND_ROWS + matrices) * sizeof(struct band));
    if (!g->entries || !g->bands) return OUT_OF_MEMORY;
    g->sources = g->entries + count;
    g->band_count = 0;
    int32_t *next = g->sources + count;
    memset(next, 0, matrices * sizeof *next);
    for (int64_t i = 0; i < count; i++)
        if (choices[i] >= 0) next[choices[i]]++;
    for (int64_t matrix = 0, first = 0; matrix < matrices; matrix++) {
        int64_t rows = next[matrix];
        g->band_count += cut_bands(g->bands + g->band_count, first, rows, matrix);
        next[matrix] = first;
        first += rows;
    }
    for (int64_t i = 0; i < count; i++) {
        if (choices[i] < 0) continue;
        g->entries[i] = next[choices[i]]++;
        g->sources[g->entries[i]] = i / per_row;
    }
    return NULL;
}

/* out = x[sources] times each one's matrix, with `out` in one of the pool's buffers. */
static failure grouped_matmul(struct pool *pool, const struct grouping *g, int buffer, struct matmul *job) {
    job->out.stride = job->out.size;
    job->out.data = pool_buffer(pool, buffer, job->out.count * job->out.size * sizeof(float));
    job->bands = g->bands;
    job->band_count = g->band_count;
    return job->out.data ? matmul(pool, *job) : OUT_OF_MEMORY;
}

/* LoRA's first half: computes a[choices[row]] @ x for each row into `lora`, and attaches that to `job`. */
static failure lora_shrink(struct pool *pool, const struct matrix_with_lora *m, const int32_t *choices,
                           struct lora *lora, struct matmul *job) {
    const int64_t rows = job->out.count;
    struct grouping g;
    failure failed = sort_by_matrix(pool, LORA_ORDER_BUFFER, &g, choices, rows, 1, m->a.count);
    if (failed || !g.band_count) return failed;
    for (int64_t row = 0; job->sources && row < rows; row++)
        if (choices[row] >= 0) g.sources[g.entries[row]] = job->sources[row];
    struct matmul shrunk = {&m->a, job->x, g.sources, .out = {.count = rows, .size = steps_of(&m->b) * PANEL}};
    failed = grouped_matmul(pool, &g, SHRUNK_BUFFER, &shrunk);
    *lora = (struct lora){&m->b, shrunk.out.data, choices, g.entries};
    job->lora = lora;
    return failed;
}

static failure linear(struct pool *pool, const struct linear_op *op) {
    int64_t rows = op->out.count;
    struct matmul job = {&op->matrix.base,         op->x,
                         .out = op->out,           .activation = op->activation,
                         .soft_cap = op->soft_cap, .times_out = op->times_out};
    struct lora lora;
    if (op->adapters) {
        for (int64_t row = 0; row < rows; row++)
            if (op->adapters[row] >= op->matrix.a.count) return "linear: a row's adapter does not exist";
        failure failed = lora_shrink(pool, &op->matrix, op->adapters, &lora, &job);
        if (failed) return failed;
    }
    struct band *bands = pool_buffer(pool, BANDS_BUFFER, divide_up(rows, BAND_ROWS) * sizeof *bands);
    if (!bands) return OUT_OF_MEMORY;
    job.bands = bands;
    job.band_count = cut_bands(bands, 0, rows, 0);
    return matmul(pool, job);
}
