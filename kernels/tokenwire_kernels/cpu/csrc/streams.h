/* `stream_weights`. A row is only a few dozen numbers, so a vector's lanes are rows. */

enum { MAX_STREAMS = 8 }; /* as in ops.py */

/* Divides each of n lines of an n x n matrix by its sum plus eps. A line's numbers are `step` apart. */
INLINE void balance(vec *matrix, int64_t n, int64_t line_step, int64_t step, float eps) {
    for (vec *line = matrix; line < matrix + n * line_step; line += line_step) {
        vec sum = {0};
        for (int64_t i = 0; i < n; i++) sum += line[i * step];
        for (int64_t i = 0; i < n; i++) line[i * step] /= sum + eps;
    }
}

static void stream_weights_piece(const void *job, int64_t piece, struct workspace *workspace) {
    (void)workspace;
    const struct stream_weights_op *op = job;
    const int64_t n = op->streams, size = op->x.size, rows = min_int(LANES, op->x.count - piece * LANES);
    const float eps = op->eps;
    float *x = op->x.data + piece * LANES * op->x.stride;
    vec values[MAX_STREAMS * (2 + MAX_STREAMS)] = {0}, *mix = values + 2 * n;
    for (int64_t i = 0; i < size; i++) {
        for (int64_t row = 0; row < rows; row++) values[i][row] = x[row * op->x.stride + i];
        vec logits = values[i] * op->scales[min_int(i / n, 2)] + op->bias[i];
        values[i] = i < n ? activate(logits, SIGMOID) + eps : i < 2 * n ? 2 * activate(logits, SIGMOID) : logits;
    }
    if (size > n) {
        for (vec *line = mix; line < mix + n * n; line += n) {
            vec highest = line[0];
            for (int64_t i = 1; i < n; i++) highest = max_vec(highest, line[i]);
            for (int64_t i = 0; i < n; i++) line[i] = exp_of(line[i] - highest);
        }
        balance(mix, n, n, 1, 0);
        for (int64_t i = 0; i < n * n; i++) mix[i] += eps;
        for (int64_t round = 0; round < op->rounds; round++) {
            if (round) balance(mix, n, n, 1, eps);
            balance(mix, n, 1, n, eps);
        }
    }
    for (int64_t i = 0; i < size; i++)
        for (int64_t row = 0; row < rows; row++) x[row * op->x.stride + i] = values[i][row];
}

static failure stream_weights(struct pool *pool, const struct stream_weights_op *op) {
    return parallel_for(pool, stream_weights_piece, op, divide_up(op->x.count, LANES), 0);
}
