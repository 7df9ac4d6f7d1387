/* The ops that go through whole rows once or twice: `norm` and `gather`. */

INLINE int64_t rows_per_piece(const struct rows *rows) { return max_int(1, PIECE_FLOATS / rows->size); }

/* `out` may be `x`. */
static void normalize(float *out, const float *x, int64_t size, const struct norm *norm) {
    float mean = 0;
    if (norm->center) {
        vec sums[PARTS] = {0};
        for (int64_t i = 0; i < size; i += PANEL) {
            FOR_UNROLLED (int part = 0; part < PARTS; part++) sums[part] += load_at(x, i + part * LANES, size, 0);
        }
        mean = reduce_sum(sums) / size;
    }
    vec squares[PARTS] = {0};
    for (int64_t i = 0; i < size; i += PANEL) {
        FOR_UNROLLED (int part = 0; part < PARTS; part++) {
            vec centered = load_at(x, i + part * LANES, size, mean) - mean;
            squares[part] = fmadd(centered, centered, squares[part]);
        }
    }
    const float factor = 1 / sqrtf(reduce_sum(squares) / size + (float)norm->eps), *weight = norm->weight,
                *bias = norm->bias;
    for (int64_t i = 0; i < size; i += LANES) {
        vec value = (load_at(x, i, size, 0) - mean) * factor * load_at(weight, i, size, 0);
        store_at(out, i, size, bias ? value + load_at(bias, i, size, 0) : value);
    }
}

static void norm_piece(const void *job, int64_t piece, struct workspace *workspace) {
    (void)workspace;
    const struct norm_op *op = job;
    const int64_t size = op->out.size, rows = rows_per_piece(&op->out);
    for (int64_t row = piece * rows; row < min_int((piece + 1) * rows, op->out.count); row++) {
        const float *x = op->x + row * size;
        if (op->residual) {
            float *residual = op->residual + row * size;
            for (int64_t i = 0; i < size; i += LANES)
                store_at(residual, i, size, load_at(residual, i, size, 0) + load_at(x, i, size, 0));
            x = residual;
        }
        normalize(op->out.data + row * size, x, size, &op->norm);
    }
}

static failure norm(struct pool *pool, const struct norm_op *op) {
    return parallel_for(pool, norm_piece, op, divide_up(op->out.count, rows_per_piece(&op->out)), 0);
}

static failure gather(struct pool *pool, const struct gather_op *op) {
    (void)pool;
    for (int64_t row = 0; row < op->out.count; row++) {
        if (!in_range(op->rows[row], op->x.count)) return "gather: a row does not exist";
        memmove(op->out.data + row * op->out.stride, op->x.data + op->rows[row] * op->x.stride,
                op->x.size * sizeof(float));
    }
    return NULL;
}
