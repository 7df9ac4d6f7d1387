/* The ops made of matrix products: `linear` and `experts`, with their LoRA updates. */

enum { ORDER_BUFFER, BANDS_BUFFER, CHOICES_BUFFER, SHARES_BUFFER, INNER_BUFFER, RESULTS_BUFFER };
enum { LORA_ORDER_BUFFER = RESULTS_BUFFER + 1, LORA_BANDS_BUFFER, LORA_CHOICES_BUFFER, LOW_BUFFER };

/* Choices of a matrix from a stack, sorted by matrix so that each is read once. */
struct grouping {
    int32_t *entries; /* by choice: its place in the sorted order */
    int32_t *sources; /* by place: the row that made the choice */
    struct band *bands;
    int64_t band_count;
};

/* Each row makes `per_row` choices in turn. A negative choice is left out. It takes `buffer` and the next. */
static failure group(struct pool *pool, int buffer, struct grouping *g, const int32_t *choices, int64_t count,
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

/* Gives `job` its LoRA updates, one choice for each of its rows, by computing their first half into `lora`. */
static failure shrink(struct pool *pool, const struct adapted *m, const int32_t *choices, struct lora *lora,
                      struct matmul *job) {
    const int64_t rows = job->out.count;
    struct grouping g;
    failure failed = group(pool, LORA_ORDER_BUFFER, &g, choices, rows, 1, m->a.count);
    if (failed || !g.band_count) return failed;
    for (int64_t row = 0; job->sources && row < rows; row++)
        if (choices[row] >= 0) g.sources[g.entries[row]] = job->sources[row];
    struct matmul low = {&m->a, job->x, g.sources, .out = {.count = rows, .size = steps_of(&m->b) * PANEL}};
    failed = grouped_matmul(pool, &g, LOW_BUFFER, &low);
    *lora = (struct lora){&m->b, low.out.data, choices, g.entries};
    job->lora = lora;
    return failed;
}

static failure linear(struct pool *pool, const struct linear_op *op) {
    int64_t rows = op->out.count;
    struct matmul job = {&op->matrix.base, op->x, .out = op->out, .activation = op->activation,
                         .soft_cap = op->soft_cap};
    struct lora lora;
    if (op->adapters) {
        for (int64_t row = 0; row < rows; row++)
            if (op->adapters[row] >= op->matrix.a.count) return "linear: a row's adapter does not exist";
        failure failed = shrink(pool, &op->matrix, op->adapters, &lora, &job);
        if (failed) return failed;
    }
    struct band *bands = pool_buffer(pool, BANDS_BUFFER, divide_up(rows, BAND_ROWS) * sizeof *bands);
    if (!bands) return OUT_OF_MEMORY;
    job.bands = bands;
    job.band_count = cut_bands(bands, 0, rows, 0);
    return matmul(pool, job);
}

struct mixture {
    const struct experts_op *op;
    int32_t *choices; /* [rows][top_k] */
    float *shares;    /* [rows][top_k] */
    const int32_t *entries;
    const float *results;
};

static void route_row(const void *job, int64_t row, struct desk *desk) {
    const struct mixture *mixture = job;
    const int64_t count = mixture->op->gate_up.base.count, top_k = mixture->op->top_k;
    const float *logits = mixture->op->router + row * count;
    int32_t *choices = mixture->choices + row * top_k;
    float *shares = mixture->shares + row * top_k, *weights = desk->scratch;
    bool *taken = memset(weights + count, 0, count);
    for (int64_t rank = 0; rank < top_k; rank++) { /* sound for NaN too, which a padding row may hold */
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
        if (taken[expert] || !mixture->op->normalize) sum += weights[expert];
    for (int64_t rank = 0; rank < top_k; rank++) shares[rank] = weights[choices[rank]] / sum;
}

static void mix_row(const void *job, int64_t row, struct desk *desk) {
    (void)desk;
    const struct mixture *mixture = job;
    const int64_t size = mixture->op->out.size, top_k = mixture->op->top_k;
    for (int64_t i = 0; i < size; i += LANES) {
        vec sum = {0};
        for (int64_t choice = row * top_k; choice < (row + 1) * top_k; choice++) {
            vec result = load_at(mixture->results + mixture->entries[choice] * size, i, size, 0);
            sum = madd(splat(mixture->shares[choice]), result, sum);
        }
        store_at(mixture->op->out.data + row * size, i, size, sum);
    }
}

/* One of the mixture's two products. Its rows are the choices, in the order of `g`. */
static failure expert_matmul(struct pool *pool, const struct mixture *mixture, const struct grouping *g,
                             const struct adapted *m, int buffer, struct matmul job, float **out) {
    const struct experts_op *op = mixture->op;
    struct lora lora;
    failure failed;
    job.matrix = &m->base;
    if (op->adapters && m->a.count) {
        int32_t *updates = pool_buffer(pool, LORA_CHOICES_BUFFER, job.out.count * sizeof *updates);
        if (!updates) return OUT_OF_MEMORY;
        for (int64_t i = 0; i < job.out.count; i++) {
            int64_t update = op->adapters[i / op->top_k] * m->base.count + mixture->choices[i];
            if (update >= m->a.count) return "experts: a row's adapter does not exist";
            updates[g->entries[i]] = most(update, -1);
        }
        if ((failed = shrink(pool, m, updates, &lora, &job))) return failed;
    }
    failed = grouped_matmul(pool, g, buffer, &job);
    *out = job.out.data;
    return failed;
}

static failure experts(struct pool *pool, const struct experts_op *op) {
    const int64_t rows = op->out.count, count = rows * op->top_k, stack = op->gate_up.base.count;
    struct mixture mixture = {op, .choices = pool_buffer(pool, CHOICES_BUFFER, count * sizeof(int32_t)),
                              .shares = pool_buffer(pool, SHARES_BUFFER, count * sizeof(float))};
    if (!mixture.choices || !mixture.shares) return OUT_OF_MEMORY;
    struct grouping g;
    failure failed = share_out(pool, route_row, &mixture, rows, stack * (sizeof(float) + sizeof(bool)));
    if (failed || (failed = group(pool, ORDER_BUFFER, &g, mixture.choices, count, op->top_k, stack))) return failed;

    float *inner, *results;
    struct matmul up = {.x = op->x,
                        .sources = g.sources,
                        .out = {.count = count, .size = op->down.base.depth},
                        .activation = op->activation};
    if ((failed = expert_matmul(pool, &mixture, &g, &op->gate_up, INNER_BUFFER, up, &inner))) return failed;
    struct matmul down = {.x = inner, .out = {.count = count, .size = op->out.size}};
    if ((failed = expert_matmul(pool, &mixture, &g, &op->down, RESULTS_BUFFER, down, &results))) return failed;
    mixture.entries = g.entries;
    mixture.results = results;
    return share_out(pool, mix_row, &mixture, rows, 0);
}
