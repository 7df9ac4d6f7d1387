/* The ops on views, which go through each group of a row once: `norm_groups`, `multiply_add` and `rotate`. */

INLINE float *group_at(const struct view *view, int64_t row, int64_t group) {
    return view->data + row * view->row_stride + group * view->group_stride;
}

INLINE int64_t view_rows_per_piece(const struct view *view) {
    return max_int(1, PIECE_FLOATS / (view->groups * view->size));
}

INLINE int64_t view_pieces(const struct view *view) { return divide_up(view->count, view_rows_per_piece(view)); }

#define FOR_GROUPS_OF_PIECE(view, piece)                                                                               \
    for (int64_t rows = view_rows_per_piece(view), row = (piece)*rows;                                                 \
         row < min_int(((piece) + 1) * rows, (view)->count); row++)                                                    \
        for (int64_t group = 0; group < (view)->groups; group++)

INLINE float sum_of_squares(const float *x, int64_t size) {
    vec sums[PARTS] = {0};
    for (int64_t i = 0; i < size; i += PANEL) {
        FOR_UNROLLED (int part = 0; part < PARTS; part++) {
            vec value = load_at(x, i + part * LANES, size, 0);
            sums[part] = fmadd(value, value, sums[part]);
        }
    }
    return reduce_sum(sums);
}

static void norm_groups_piece(const void *job, int64_t piece, struct workspace *workspace) {
    (void)workspace;
    const struct norm_groups_op *op = job;
    const int64_t size = op->out.size;
    FOR_GROUPS_OF_PIECE (&op->out, piece) {
        const float *x = group_at(&op->x, row, group),
                    *weight = op->weight.data ? group_at(&op->weight, 0, group) : NULL;
        const float factor = 1 / sqrtf(sum_of_squares(x, size) / size + (float)op->eps);
        float *out = group_at(&op->out, row, group);
        for (int64_t i = 0; i < size; i += LANES) {
            vec value = load_at(x, i, size, 0) * factor;
            store_at(out, i, size, weight ? value * load_at(weight, i, size, 0) : value);
        }
    }
}

static failure norm_groups(struct pool *pool, const struct norm_groups_op *op) {
    return parallel_for(pool, norm_groups_piece, op, view_pieces(&op->out), 0);
}

static void multiply_add_piece(const void *job, int64_t piece, struct workspace *workspace) {
    (void)workspace;
    const struct multiply_add_op *op = job;
    const int64_t size = op->out.size;
    FOR_GROUPS_OF_PIECE (&op->out, piece) {
        const float *x = group_at(&op->x, row, group), *gate = op->gate.data ? group_at(&op->gate, row, group) : NULL,
                    *addend = op->addend.data ? group_at(&op->addend, row, group) : NULL;
        float *out = group_at(&op->out, row, group);
        vec factor = gate ? activate(splat(*gate), op->activation) : splat(1);
        for (int64_t i = 0; i < size; i += LANES) {
            if (gate && op->gate.step) factor = activate(load_at(gate, i, size, 0), op->activation);
            vec value = load_at(x, i, size, 0) * factor;
            store_at(out, i, size, addend ? value + load_at(addend, i, size, 0) : value);
        }
    }
}

static failure multiply_add(struct pool *pool, const struct multiply_add_op *op) {
    return parallel_for(pool, multiply_add_piece, op, view_pieces(&op->out), 0);
}

static void rotate_piece(const void *job, int64_t piece, struct workspace *workspace) {
    (void)workspace;
    const struct rotate_op *op = job;
    FOR_GROUPS_OF_PIECE (&op->x, piece) {
        const float *angles = op->table.data + op->positions[row] * op->table.stride;
        apply_rope(group_at(&op->x, row, group), angles, op->table.size / 2, op->interleaved);
    }
}

static failure rotate(struct pool *pool, const struct rotate_op *op) {
    for (int64_t row = 0; row < op->x.count; row++)
        if (!in_range(op->positions[row], op->table.count)) return "rotate: a position is outside the RoPE table";
    return parallel_for(pool, rotate_piece, op, view_pieces(&op->x), 0);
}
