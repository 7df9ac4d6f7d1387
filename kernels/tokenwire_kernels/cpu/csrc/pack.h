/* `pack`, which writes a weight in the layout of panels.h, and `embed`, which reads rows back. */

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
            WITH_SLAB_TYPE(element_bytes(op->type) == 1 ? FLOAT8 : op->type, copy_slab, to,
                           op->source + at * element_bytes(op->type), op, outputs_of(m) - output,
                           m->depth - step * PANEL);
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

/* Turns one step of byte-sized codes into streams of bits. */
static void pack_bits(enum type type, const char *slabs, uint32_t *words) {
    memset(words, 0, step_bytes(type));
    for (int k = 0; k < PANEL; k++) {
        for (int column = 0; column < STRIP; column += LANES) {
            const int panel = column / PANEL, bit = stream_bit(type, k, panel), shift = bit % 32;
            uvec codes = load_uint8(slabs + panel * slab_bytes(UINT8) + slab_index(UINT8, k, column % PANEL));
            uint32_t *at = words + bit / 32 * PANEL + column % PANEL;
            store(at, (vec)((uvec)load(at) | codes << shift));
            if (shift + code_bits(type) > 32) store(at + PANEL, (vec)(codes >> (32 - shift)));
        }
    }
}

struct pack_scratch {
    char source[GROUP * STRIP * sizeof(float)];
    int8_t codes[GROUP * STRIP];
};

static void pack_strip(const void *job, int64_t strip, struct workspace *workspace) {
    const struct pack_op *op = job;
    const struct matrix *m = &op->matrix;
    struct pack_scratch *scratch = workspace->scratch;
    if (m->scale) {
        for (int64_t step = 0; step < steps_of(m); step += GROUP / PANEL) {
            const int64_t steps = min_int(GROUP / PANEL, steps_of(m) - step);
            int8_t *codes = m->input_group ? scratch->codes : (int8_t *)weights_at(m, strip, step);
            copy_steps(op, strip, step, steps, scratch->source);
            WITH_FLOAT_TYPE(op->type, quantize_group, scratch->source, steps, codes, scales_at(m, strip, step));
            for (int64_t i = 0; m->input_group && i < steps; i++)
                pack_quads(INT8, (char *)codes + i * step_bytes(INT8), (uint32_t *)weights_at(m, strip, step + i));
        }
    } else if (m->input_group || code_bits(m->type) < 8) {
        for (int64_t step = 0; step < steps_of(m); step++) {
            copy_steps(op, strip, step, 1, scratch->source);
            (m->input_group ? pack_quads : pack_bits)(m->type, scratch->source, (uint32_t *)weights_at(m, strip, step));
        }
    } else {
        copy_steps(op, strip, 0, steps_of(m), weights_at(m, strip, 0));
    }
}

static failure pack(struct pool *pool, const struct pack_op *op) {
    return parallel_for(pool, pack_strip, op, op->matrix.count * strips_of(&op->matrix), sizeof(struct pack_scratch));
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

enum { EMBED_STEPS = 8 };

struct embed_scratch {
    float weights[EMBED_STEPS][2][PANEL][PANEL];
    struct affine affine[];
};

/* Dequantizes the row's whole strip, so that a table tied to the head gives the head's very weights. */
static void embed_quantized_row(const void *job, int64_t row, struct workspace *workspace) {
    const struct embed_op *op = job;
    const struct matrix *m = &op->table;
    const int64_t strip = op->ids[row] / STRIP, column = op->ids[row] % STRIP;
    struct embed_scratch *scratch = workspace->scratch;
    float *out = op->out.data + row * op->out.stride, scale = op->scale;
    for (int64_t step = 0; step < steps_of(m); step += EMBED_STEPS) {
        const int64_t steps = min_int(EMBED_STEPS, steps_of(m) - step), first = step * PANEL;
        const uintptr_t next = (uintptr_t)weights_at(m, strip, step + steps);
        struct quantized_block block = prepare_block(m, strip, step, steps, scratch->affine, next);
        QUANTIZED_TILES[m->type][0](&block, NULL, (float *)scratch->weights);
        for (int k = 0; k < min_int(steps * PANEL, m->depth - first); k++)
            out[first + k] = scratch->weights[k / PANEL][column / PANEL][k % PANEL][column % PANEL] * scale;
    }
}

static void embed_integer_row(const void *job, int64_t row, struct workspace *workspace) {
    const struct embed_op *op = job;
    float *out = op->out.data + row * op->out.stride, scale = op->scale;
    read_integer_row(&op->table, op->ids[row], workspace->scratch, out);
    for (int64_t k = 0; k < op->table.depth; k++) out[k] *= scale;
}

static failure embed(struct pool *pool, const struct embed_op *op) {
    for (int64_t row = 0; row < op->out.count; row++)
        if (!in_range(op->ids[row], op->table.columns)) return "embed: an id is outside the table";
    if (op->table.input_group)
        return parallel_for(pool, embed_integer_row, op, op->out.count, sizeof(struct integer_scales));
    if (!op->table.scaling.groups) return parallel_for(pool, embed_row, op, op->out.count, 0);
    return parallel_for(pool, embed_quantized_row, op, op->out.count,
                        sizeof(struct embed_scratch) + affine_bytes(&op->table));
}
