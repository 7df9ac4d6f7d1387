/* The ops made of matrix products: `linear` and `experts`, with their LoRA updates. */

enum { ORDER_BUFFER, BANDS_BUFFER, CHOICES_BUFFER, TOPK_WEIGHTS_BUFFER, INNER_BUFFER, RESULTS_BUFFER };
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

struct moe {
    const struct experts_op *op;
    int32_t *choices;    /* [rows][top_k] */
    float *topk_weights; /* [rows][top_k] */
    const int32_t *entries;
    const float *results;
};

static void route_row(const void *job, int64_t row, struct workspace *workspace) {
    const struct moe *moe = job;
    const int64_t count = moe->op->gate_up.base.count, top_k = moe->op->top_k;
    const float *logits = moe->op->router + row * count;
    int32_t *choices = moe->choices + row * top_k;
    float *topk_weights = moe->topk_weights + row * top_k, *weights = workspace->scratch;
    bool *taken = memset(weights + count, 0, count);
    for (int64_t rank = 0; rank < top_k; rank++) { /* safe with NaN, which a padding row may hold */
        int64_t best = -1;
        for (int64_t expert = 0; expert < count; expert++)
            if (!taken[expert] && (best < 0 || logits[expert] > logits[best])) best = expert;
        taken[best] = true;
        choices[rank] = best;
    }
    for (int64_t i = 0; i < count; i += LANES)
        store_at(weights, i, count, exp_of(load_at(logits, i, count, -INFINITY) - logits[choices[0]]));
    float sum = 0;
    for (int64_t expert = 0; expert < count; expert++)
        if (taken[expert] || !moe->op->normalize) sum += weights[expert];
    for (int64_t rank = 0; rank < top_k; rank++) topk_weights[rank] = weights[choices[rank]] / sum;
}

static void combine_row(const void *job, int64_t row, struct workspace *workspace) {
    (void)workspace;
    const struct moe *moe = job;
    const int64_t size = moe->op->out.size, top_k = moe->op->top_k;
    for (int64_t i = 0; i < size; i += LANES) {
        vec sum = {0};
        for (int64_t choice = row * top_k; choice < (row + 1) * top_k; choice++) {
            vec result = load_at(moe->results + moe->entries[choice] * size, i, size, 0);
            sum = fmadd(splat(moe->topk_weights[choice]), result, sum);
        }
        store_at(moe->op->out.data + row * size, i, size, sum);
    }
}

/* One of the mixture's products. Its rows are the choices, in the order of `g`. */
static failure expert_matmul(struct pool *pool, const struct moe *moe, const struct grouping *g,
                             const struct matrix_with_lora *m, int buffer, struct matmul job, float **out) {
    const struct experts_op *op = moe->op;
    struct lora lora;
    failure failed;
    job.matrix = &m->base;
    if (op->adapters && m->a.count) {
        int32_t *updates = pool_buffer(pool, LORA_CHOICES_BUFFER, job.out.count * sizeof *updates);
        if (!updates) return OUT_OF_MEMORY;
        for (int64_t i = 0; i < job.out.count; i++) {
            int64_t update = op->adapters[i / op->top_k] * m->base.count + moe->choices[i];
            if (update >= m->a.count) return "experts: a row's adapter does not exist";
            updates[g->entries[i]] = max_int(update, -1);
        }
        if ((failed = lora_shrink(pool, m, updates, &lora, &job))) return failed;
    }
    failed = grouped_matmul(pool, g, buffer, &job);
    *out = job.out.data;
    return failed;
}

static failure experts(struct pool *pool, const struct experts_op *op) {
    const int64_t rows = op->out.count, count = rows * op->top_k, stack = op->gate_up.base.count;
    struct moe moe = {op, .choices = pool_buffer(pool, CHOICES_BUFFER, count * sizeof(int32_t)),
                      .topk_weights = pool_buffer(pool, TOPK_WEIGHTS_BUFFER, count * sizeof(float))};
    if (!moe.choices || !moe.topk_weights) return OUT_OF_MEMORY;
    struct grouping g;
    failure failed = parallel_for(pool, route_row, &moe, rows, stack * (sizeof(float) + sizeof(bool)));
    if (failed || (failed = sort_by_matrix(pool, ORDER_BUFFER, &g, moe.choices, count, op->top_k, stack)))
        return failed;

    float *inner, *results;
    struct matmul up = {.x = op->x,
                        .sources = g.sources,
                        .out = {.count = count, .size = op->down.base.depth},
                        .activation = op->activation};
    if ((failed = expert_matmul(pool, &moe, &g, &op->gate_up, INNER_BUFFER, up, &inner))) return failed;
    if (op->up.base.count) {
        up.activation = IDENTITY;
        up.times_out = true;
        if ((failed = expert_matmul(pool, &moe, &g, &op->up, INNER_BUFFER, up, &inner))) return failed;
    }
    struct matmul down = {.x = inner, .out = {.count = count, .size = op->out.size}};
    if ((failed = expert_matmul(pool, &moe, &g, &op->down, RESULTS_BUFFER, down, &results))) return failed;
    moe.entries = g.entries;
    moe.results = results;
    return parallel_for(pool, combine_row, &moe, rows, 0);
}
