/* The ops on stacks of matrices: `route` and `experts` for a mixture, and `linear_by_head`. */

/* The indices of the `top` largest keys, best first. They are distinct even with NaN, which a padding row may hold. */
static void find_largest(const float *keys, int64_t count, int32_t *best, int64_t top) {
    for (int64_t index = 0; index < count; index++) {
        int64_t place = min_int(index, top);
        for (; place > 0 && keys[index] > keys[best[place - 1]]; place--)
            if (place < top) best[place] = best[place - 1];
        if (place < top) best[place] = index;
    }
}

/* Sets the keys outside the best groups to -inf. */
static void keep_best_groups(const struct route_op *op, float *keys, float *merits, int32_t *best) {
    const int64_t size = op->logits.size / op->groups;
    for (int64_t group = 0; group < op->groups; group++) {
        const float *own = keys + group * size;
        int32_t pair[2];
        find_largest(own, size, pair, 2);
        merits[group] = op->bias ? own[pair[0]] + own[pair[1]] : own[pair[0]];
    }
    find_largest(merits, op->groups, best, op->groups);
    for (int64_t rank = op->top_groups; rank < op->groups; rank++)
        for (int64_t i = 0; i < size; i++) keys[best[rank] * size + i] = -INFINITY;
}

static void route_row(const void *job, int64_t row, struct workspace *workspace) {
    const struct route_op *op = job;
    const int64_t count = op->logits.size, top_k = op->top_k;
    const float *logits = op->logits.data + row * op->logits.stride;
    float *scores = workspace->scratch, *keys = scores + count, *merits = keys + count;
    int32_t *chosen = op->chosen + row * top_k, *best_groups = (int32_t *)(merits + op->groups);
    int32_t *taken = memset(best_groups + op->groups, 0, count * sizeof *taken); /* a preset may name an expert twice */

    int32_t highest = 0;
    const bool softmax = op->scoring == BY_SOFTMAX;
    if (softmax) find_largest(logits, count, &highest, 1);
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = load_at(logits, i, count, -INFINITY);
        store_at(scores, i, count,
                 softmax                     ? exp_of(x - logits[highest])
                 : op->scoring == BY_SIGMOID ? activate(x, SIGMOID)
                                             : softplus_of(x));
    }
    for (int64_t expert = 0; op->scoring == BY_SQRT_SOFTPLUS && expert < count; expert++)
        scores[expert] = sqrtf(scores[expert]);
    float divisor = !softmax; /* a softmax's scores are not yet divided by their sum */
    for (int64_t expert = 0; softmax && expert < count; expert++) divisor += scores[expert];
    for (int64_t i = 0; i < count; i += LANES)
        store_at(keys, i, count,
                 op->bias ? load_at(scores, i, count, 0) / divisor + load_at(op->bias, i, count, 0)
                          : load_at(logits, i, count, 0));
    if (op->groups > 1) keep_best_groups(op, keys, merits, best_groups);
    find_largest(keys, count, chosen, top_k);
    for (int64_t rank = 0; op->preset && rank < top_k; rank++) chosen[rank] = op->preset[row * top_k + rank];

    if (op->normalize) {
        for (int64_t rank = 0; rank < top_k; rank++) taken[chosen[rank]]++;
        divisor = 0;
        for (int64_t expert = 0; expert < count; expert++)
            if (taken[expert]) divisor += taken[expert] * scores[expert];
        divisor += 1e-20f;
    }
    for (int64_t rank = 0; rank < top_k; rank++) {
        const float weight = scores[chosen[rank]] / divisor * (float)op->scale;
        op->weights[row * top_k + rank] = op->expert_scales ? weight * op->expert_scales[chosen[rank]] : weight;
    }
}

static failure route(struct pool *pool, const struct route_op *op) {
    for (int64_t i = 0; op->preset && i < op->logits.count * op->top_k; i++)
        if (!(op->preset[i] >= 0 && op->preset[i] < op->logits.size)) return "route: a preset expert does not exist";
    const size_t scratch = (3 * op->logits.size + 2 * op->groups) * sizeof(float);
    return parallel_for(pool, route_row, op, op->logits.count, scratch);
}

/* Each token's `per_token` choices of a matrix. */
struct choices {
    const int32_t *matrices, *adapters;
    int64_t per_token;
    struct grouping sorted;
};

/* One product with a stack. Its rows are the choices, in sorted order. */
static failure stack_matmul(struct pool *pool, const struct choices *c, const struct matrix_with_lora *m, int buffer,
                            struct matmul job, float **out) {
    struct lora lora;
    failure failed;
    job.matrix = &m->base;
    if (c->adapters && m->a.count) {
        int32_t *updates = pool_buffer(pool, LORA_CHOICES_BUFFER, job.out.count * sizeof *updates);
        if (!updates) return OUT_OF_MEMORY;
        for (int64_t i = 0; i < job.out.count; i++) {
            int64_t update = c->adapters[i / c->per_token] * m->base.count + c->matrices[i];
            if (update >= m->a.count) return "a stack of matrices: a row's adapter does not exist";
            updates[c->sorted.entries[i]] = max_int(update, -1);
        }
        if ((failed = lora_shrink(pool, m, updates, &lora, &job))) return failed;
    }
    failed = grouped_matmul(pool, &c->sorted, buffer, &job);
    *out = job.out.data;
    return failed;
}

struct mixture {
    const struct experts_op *op;
    const int32_t *entries;
    const float *results;
};

static void combine_row(const void *job, int64_t row, struct workspace *workspace) {
    (void)workspace;
    const struct mixture *mixture = job;
    const struct experts_op *op = mixture->op;
    const int64_t size = op->out.size, top_k = op->top_k;
    for (int64_t i = 0; i < size; i += LANES) {
        vec sum = {0};
        for (int64_t choice = row * top_k; choice < (row + 1) * top_k; choice++) {
            vec result = load_at(mixture->results + mixture->entries[choice] * size, i, size, 0);
            sum = fmadd(splat(op->weights ? op->weights[choice] : 1), result, sum);
        }
        store_at(op->out.data + row * size, i, size, sum);
    }
}

static failure experts(struct pool *pool, const struct experts_op *op) {
    const int64_t rows = op->out.count, count = rows * op->top_k, stack = op->gate_up.base.count;
    for (int64_t i = 0; i < count; i++)
        if (!in_range(op->chosen[i], stack)) return "experts: a chosen expert does not exist";
    struct choices c = {op->chosen, op->adapters, .per_token = op->top_k};
    failure failed = sort_by_matrix(pool, ORDER_BUFFER, &c.sorted, op->chosen, count, op->top_k, stack);
    if (failed) return failed;

    float *inner, *results;
    struct matmul up = {.x = op->x,
                        .sources = c.sorted.sources,
                        .out = {.count = count, .size = op->down.base.depth},
                        .activation = op->activation};
    if ((failed = stack_matmul(pool, &c, &op->gate_up, INNER_BUFFER, up, &inner))) return failed;
    if (op->up.base.count) {
        up.activation = up_activation(op->activation);
        up.times_out = true;
        if ((failed = stack_matmul(pool, &c, &op->up, INNER_BUFFER, up, &inner))) return failed;
    }
    struct matmul down = {.x = inner, .out = {.count = count, .size = op->out.size}};
    if ((failed = stack_matmul(pool, &c, &op->down, RESULTS_BUFFER, down, &results))) return failed;
    return parallel_for(pool, combine_row, &(struct mixture){op, c.sorted.entries, results}, rows, 0);
}

static failure linear_by_head(struct pool *pool, const struct linear_by_head_op *op) {
    const int64_t count = op->out.count, size = op->out.size, heads = op->stack.base.count;
    int32_t *matrices = pool_buffer(pool, CHOICES_BUFFER, count * sizeof *matrices);
    if (!matrices) return OUT_OF_MEMORY;
    for (int64_t i = 0; i < count; i++) matrices[i] = i % heads;
    struct choices c = {matrices, op->adapters, .per_token = heads};
    failure failed = sort_by_matrix(pool, ORDER_BUFFER, &c.sorted, matrices, count, 1, heads);
    if (failed) return failed;

    float *results;
    struct matmul job = {.x = op->x, .sources = c.sorted.sources, .out = {.count = count, .size = size}};
    if ((failed = stack_matmul(pool, &c, &op->stack, RESULTS_BUFFER, job, &results))) return failed;
    for (int64_t i = 0; i < count; i++)
        memcpy(op->out.data + i * size, results + c.sorted.entries[i] * size, size * sizeof(float));
    return NULL;
}
