/* The ops that change or summarise logits: `adjust`, `mask` and `log_softmax`. */

static failure adjust(struct pool *pool, const struct adjust_op *op) {
    (void)pool;
    for (int64_t i = 0; i < op->count; i++) {
        if (!in_range(op->rows[i], op->logits.count) || !in_range(op->ids[i], op->logits.size))
            return "adjust: a row or an id is outside the logits";
        float *logit = op->logits.data + op->rows[i] * op->logits.stride + op->ids[i];
        *logit = (*logit > 0 ? *logit / op->penalty[i] : *logit * op->penalty[i]) + op->offset[i];
    }
    return NULL;
}

static void mask_row(const void *job, int64_t index, struct workspace *workspace) {
    (void)workspace;
    const struct mask_op *op = job;
    const int64_t size = op->logits.size;
    const uint32_t *words = op->bitmask + index * op->words;
    const uvec bits = ((uvec){0} + 1) << (uvec)lane_numbers();
    float *logits = op->logits.data + op->rows[index] * op->logits.stride;
    for (uint64_t i = 0; i < (uint64_t)size; i += LANES) {
        if (words[i / 32] == UINT32_MAX) continue; /* most words, inside a string: their logits stay unread */
        ivec banned = (bits & words[i / 32] >> i % 32) == 0;
        store_at(logits, i, size, blend(banned, splat(-INFINITY), load_at(logits, i, size, 0)));
    }
}

static failure mask(struct pool *pool, const struct mask_op *op) {
    for (int64_t i = 0; i < op->count; i++)
        if (!in_range(op->rows[i], op->logits.count)) return "mask: a row is outside the logits";
    return parallel_for(pool, mask_row, op, op->count, 0);
}

/* The largest logit, or NaN if there is one. */
static float top_logit(const float *logits, int64_t size) {
    vec tops[4] = {splat(-INFINITY), splat(-INFINITY), splat(-INFINITY), splat(-INFINITY)};
    ivec broken = {0};
    for (int64_t i = 0; i < size; i += 4 * LANES) {
        FOR_UNROLLED (int j = 0; j < 4; j++) {
            vec x = load_at(logits, i + j * LANES, size, -INFINITY);
            tops[j] = max_vec(x, tops[j]);
            broken |= x != x;
        }
    }
    if (any_at_least(splat(-1), to_float(broken))) return NAN;
    return reduce_max(max_vec(max_vec(tops[0], tops[1]), max_vec(tops[2], tops[3])));
}

static void log_softmax_row(const void *job, int64_t row, struct workspace *workspace) {
    (void)workspace;
    const struct log_softmax_op *op = job;
    const int64_t size = op->logits.size;
    const float *logits = op->logits.data + row * op->logits.stride, top = top_logit(logits, size);
    double sum = 0; /* a block at a time: added to a sum near 1, a small term would be lost in fp32 */
    for (int64_t block = 0; block < size; block += 16 * PANEL) {
        vec sums[PARTS] = {0};
        for (int64_t i = block; i < min_int(size, block + 16 * PANEL); i += PANEL) {
            FOR_UNROLLED (int part = 0; part < PARTS; part++)
                sums[part] += exp_of(load_at(logits, i + part * LANES, size, -INFINITY) - top);
        }
        sum += reduce_sum(sums);
    }
    vec shift = isfinite(top) ? log_of(splat(sum)) : splat(NAN);
    float *out = op->out + row * size;
    for (int64_t i = 0; i < size; i += LANES) store_at(out, i, size, load_at(logits, i, size, 0) - top - shift);
}

static failure log_softmax(struct pool *pool, const struct log_softmax_op *op) {
    return parallel_for(pool, log_softmax_row, op, op->logits.count, 0);
}
