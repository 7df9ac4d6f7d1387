/* The one layout of weights, keys and values, and the ops that write and read a weight in it.
 *
 * Whatever is multiplied is cut into slabs of PANEL columns (outputs) by PANEL of depth (the index
 * that is summed over), with the columns innermost. A vector then holds one term of each of several
 * sums, so no sum ever crosses lanes. In bf16, depths k and k + 1 share a 32-bit word, which makes
 * widening either of them a single instruction. A panel is the slabs of PANEL columns.
 *
 * A matrix is [strips][depth / PANEL][2][slab], padded with zeros, in the order that it is read. A
 * gated matrix has a gate panel and the matching up panel in each strip. The scales of an int8
 * matrix are [strips][depth / GROUP][STRIP]. */

INLINE int64_t element_bytes(enum type type) { return type == FLOAT32 ? 4 : type == INT8 ? 1 : 2; }
INLINE int64_t slab_bytes(enum type type) { return PANEL * PANEL * element_bytes(type); }

/* In elements, from the start of a slab. */
INLINE int slab_index(enum type type, int k, int column) {
    return type == BFLOAT16 ? (k & ~1) * PANEL + 2 * column + (k & 1) : k * PANEL + column;
}

/* LANES columns at depth k, as fp32 and not yet scaled. */
INLINE vec load_slab(enum type type, const char *slab, int k, int part) {
    const char *from = slab + slab_index(type, type == BFLOAT16 ? k & ~1 : k, part * LANES) * element_bytes(type);
    switch (type) {
    case FLOAT32: return load(from);
    case BFLOAT16: return (vec)(k & 1 ? (uvec)load(from) & 0xFFFF0000 : (uvec)load(from) << 16);
    case FLOAT16: return load_float16(from);
    default: return load_int8(from);
    }
}

/* Calls an INLINE function with `type` as a constant first argument, so that it is compiled once for each. */
#define WITH_FLOAT_TYPE(type, function, ...)                                                                           \
    ((type) == BFLOAT16  ? function(BFLOAT16, __VA_ARGS__)                                                             \
     : (type) == FLOAT16 ? function(FLOAT16, __VA_ARGS__)                                                              \
                         : function(FLOAT32, __VA_ARGS__))

INLINE int64_t outputs_of(const struct matrix *m) { return m->gated ? m->columns / 2 : m->columns; }
INLINE int64_t strips_of(const struct matrix *m) { return divide_up(outputs_of(m), m->gated ? PANEL : STRIP); }
INLINE int64_t steps_of(const struct matrix *m) { return divide_up(m->depth, PANEL); }

/* In a stack, `strip` counts on through the matrices. A step is PANEL of depth. */
INLINE char *weights_at(const struct matrix *m, int64_t strip, int64_t step) {
    return m->data + (strip * steps_of(m) + step) * 2 * slab_bytes(m->type);
}

INLINE float *scales_at(const struct matrix *m, int64_t strip, int64_t step) {
    return m->scale ? m->scale + (strip * divide_up(m->depth, GROUP) + step * PANEL / GROUP) * STRIP : NULL;
}

INLINE void copy_slab(enum type type, char *slab, const char *from, const struct pack_op *op, int64_t columns,
                      int64_t depth) {
    const int64_t size = element_bytes(type), across = op->column_stride * size, down = op->depth_stride * size;
    if (columns < PANEL || depth < PANEL) memset(slab, 0, slab_bytes(type));
    for (int column = 0; column < min_int(columns, PANEL); column++, from += across) {
        FOR_UNROLLED (int k = 0; k < PANEL; k++) {
            if (k < depth) memcpy(slab + slab_index(type, k, column) * size, from + k * down, size);
        }
    }
}

/* Lays out some steps of a strip in the source's own type. */
static void copy_steps(const struct pack_op *op, int64_t strip, int64_t first, int64_t steps, char *to) {
    const struct matrix *m = &op->matrix;
    int64_t index = strip / strips_of(m), place = strip % strips_of(m);
    for (int64_t step = first; step < first + steps; step++) {
        for (int panel = 0; panel < 2; panel++, to += slab_bytes(op->type)) {
            int64_t output = m->gated ? place * PANEL : place * STRIP + panel * PANEL;
            int64_t column = output + (m->gated ? panel * outputs_of(m) : 0);
            int64_t at = index * op->matrix_stride + column * op->column_stride + step * PANEL * op->depth_stride;
            WITH_FLOAT_TYPE(op->type, copy_slab, to, op->source + at * element_bytes(op->type), op,
                            outputs_of(m) - output, m->depth - step * PANEL);
        }
    }
}

/* The same arithmetic as quantize.py, on one group of a strip. */
INLINE void quantize_group(enum type type, const char *from, int64_t steps, int8_t *to, float *scales) {
    typedef int8_t bytes __attribute__((vector_size(LANES)));
    for (int column = 0; column < STRIP; column += LANES) {
        int panel = column / PANEL, part = column % PANEL / LANES;
        vec weights[GROUP], top = {0}, poison = {0};
        for (int k = 0; k < steps * PANEL; k++) {
            weights[k] = load_slab(type, from + (k / PANEL * 2 + panel) * slab_bytes(type), k % PANEL, part);
            top = max_vec(absolute(weights[k]), top);
            poison += weights[k] * 0; /* a NaN weight must not turn into a plausible one */
        }
        vec scale = max_vec(top / 127, splat(FLT_MIN)) + poison;
        store(scales + column, scale);
        for (int k = 0; k < steps * PANEL; k++) {
            bytes values = __builtin_convertvector((ivec)(weights[k] / scale + ROUNDER), bytes);
            memcpy(to + (k / PANEL * 2 + panel) * slab_bytes(INT8) + slab_index(INT8, k % PANEL, part * LANES), &values,
                   LANES);
        }
    }
}

static void pack_strip(const void *job, int64_t strip, struct workspace *workspace) {
    const struct pack_op *op = job;
    const struct matrix *m = &op->matrix;
    if (m->type != INT8) {
        copy_steps(op, strip, 0, steps_of(m), weights_at(m, strip, 0));
        return;
    }
    for (int64_t step = 0; step < steps_of(m); step += GROUP / PANEL) {
        int64_t steps = min_int(GROUP / PANEL, steps_of(m) - step);
        copy_steps(op, strip, step, steps, workspace->scratch);
        WITH_FLOAT_TYPE(op->type, quantize_group, workspace->scratch, steps, (int8_t *)weights_at(m, strip, step),
                        scales_at(m, strip, step));
    }
}

INLINE failure parallel_for(struct pool *pool, piece_fn *run, const void *job, int64_t pieces, size_t scratch_bytes) {
    return pool_run(pool, run, job, pieces, scratch_bytes) ? NULL : OUT_OF_MEMORY;
}

static failure pack(struct pool *pool, const struct pack_op *op) {
    return parallel_for(pool, pack_strip, op, op->matrix.count * strips_of(&op->matrix), GROUP * STRIP * sizeof(float));
}

static void embed_row(const void *job, int64_t row, struct workspace *workspace) {
    (void)workspace;
    const struct embed_op *op = job;
    const struct matrix *m = &op->table;
    int64_t strip = op->ids[row] / STRIP, column = op->ids[row] % STRIP;
    float *out = op->out.data + row * op->out.stride, scale = op->scale;
    for (int64_t k = 0; k < m->depth; k++) {
        const char *slab = weights_at(m, strip, k / PANEL) + column / PANEL * slab_bytes(m->type);
        float weight = load_slab(m->type, slab, k % PANEL, column % PANEL / LANES)[column % LANES];
        out[k] = (m->scale ? weight * scales_at(m, strip, k / PANEL)[column] : weight) * scale;
    }
}

static failure embed(struct pool *pool, const struct embed_op *op) {
    for (int64_t row = 0; row < op->out.count; row++)
        if (!in_range(op->ids[row], op->table.columns)) return "embed: an id is outside the table";
    return parallel_for(pool, embed_row, op, op->out.count, 0);
}
