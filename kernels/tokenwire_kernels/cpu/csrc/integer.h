/* Matrices for integer arithmetic: their scales in fp32, and packing and reading their codes. */

/* Turns one step of byte-sized codes into the layout of quads.h. */
static void pack_quads(enum type type, const char *slabs, uint32_t *words) {
    memset(words, 0, step_bytes(type));
    for (int quad = 0; quad < QUADS; quad++) {
        for (int column = 0; column < STRIP; column += LANES) {
            const int panel = column / PANEL;
            const struct place low = low_bits_place(type, quad, panel), high = high_bits_place(type, quad, panel);
            const char *from = slabs + panel * slab_bytes(UINT8) + slab_index(UINT8, 4 * quad, column % PANEL);
            uvec codes = {0};
            FOR_UNROLLED (int k = 0; k < 4; k++) codes |= load_uint8(from + k * PANEL) << 8 * k;
            const uvec low_bits = type == INT8 ? codes ^ in_each_byte(0x80) : codes & in_each_byte(15);
            uint32_t *at = words + low.row * PANEL + column % PANEL;
            store(at, (vec)((uvec)load(at) | low_bits << low.shift));
            if (type != UINT5 && type != UINT6) continue;
            at = words + high.row * PANEL + column % PANEL;
            store(at, (vec)((uvec)load(at) | (codes >> 4 & in_each_byte(3)) << high.shift));
        }
    }
}

/* The integer that stands for a weight of 0, where an int8 code of 0 is `int8_zero`. */
INLINE int32_t integer_zero(const struct matrix *m, int int8_zero) {
    const int32_t zero_point = m->scaling.zero_point;
    return m->type == FLOAT4 ? FLOAT4_ZERO + 2 * zero_point : m->type == INT8 ? int8_zero + zero_point : zero_point;
}

/* The input that each column of one matrix of a stack takes. NULL if they are in order. */
INLINE const int32_t *inputs_of(const struct matrix *m, int64_t matrix) {
    return m->scaling.input_order == PERMUTED ? m->scaling.groups + (1 + matrix) * steps_of(m) * PANEL : NULL;
}

/* A weight is (integer - integer_zero) * scale + offset. These are for each group of inputs in some steps. */
struct integer_scales {
    float scales[INTEGER_STEPS][STRIP], offsets[INTEGER_STEPS][STRIP];
};

/* Sets the product's scales and offsets for its steps of a strip from `step` on. They may lie in `spare`. */
static void find_integer_scales(const struct matrix *m, int64_t strip, int64_t step, struct integer_scales *spare,
                                struct integer_product *product) {
    const struct scaling s = m->scaling;
    if (m->scale) {
        product->scales = scales_at(m, strip, step);
        for (int64_t line = 0; line < product->steps * PANEL / GROUP * STRIP * 4; line += 64)
            __builtin_prefetch((const void *)((uintptr_t)product->scales + 2 * TABLE_PREFETCH_BYTES + line), 0, 2);
        return;
    }
    const bool has_offsets = s.minimums.data || s.zero_points.data;
    const float unit = m->type == FLOAT4 ? 0.5f : 1;
    product->scales = spare->scales[0];
    product->offsets = has_offsets ? spare->offsets[0] : NULL;
    strip_vec super_scale, super_minimum;
    int64_t super_end = 0;
    for (int64_t i = 0, k = step * PANEL; k < (step + product->steps) * PANEL; i++, k += m->input_group) {
        const int64_t group = s.groups[k], index = strip * s.group_count + group;
        if (group >= super_end) {
            const int64_t super = (uint32_t)group / (uint32_t)s.groups_per_super;
            super_scale = load_table(&s.super_scales, strip * s.super_count + super, 1);
            super_minimum = load_table(&s.super_minimums, strip * s.super_count + super, 1);
            super_end = (super + 1) * s.groups_per_super;
        }
        strip_vec scale = load_table(&s.scales, index, 1);
        FOR_UNROLLED (int v = 0; v < 2 * PARTS; v++) {
            scale.v[v] *= super_scale.v[v];
            store(spare->scales[i] + v * LANES, scale.v[v] * unit);
        }
        if (!has_offsets) continue;
        const strip_vec minimum = load_table(&s.minimums, index, 0), zero = load_table(&s.zero_points, index, 0);
        FOR_UNROLLED (int v = 0; v < 2 * PARTS; v++)
            store(spare->offsets[i] + v * LANES, minimum.v[v] * super_minimum.v[v] - zero.v[v] * scale.v[v]);
    }
}

/* One output's weights, in fp32. */
static void read_integer_row(const struct matrix *m, int64_t row, struct integer_scales *spare, float *out) {
    const int64_t strip = row / STRIP, column = row % STRIP;
    const int32_t zero = integer_zero(m, 128), *inputs = inputs_of(m, 0);
    for (int64_t step = 0; step < steps_of(m); step += INTEGER_STEPS) {
        struct integer_product block = {.steps = min_int(INTEGER_STEPS, steps_of(m) - step)};
        find_integer_scales(m, strip, step, spare, &block);
        for (uint32_t k = 0; k < min_int(block.steps * PANEL, m->depth - step * PANEL); k++) {
            const char *codes = weights_at(m, strip, step + k / PANEL);
            const uvec quads = load_quads(m->type, codes, k % PANEL / 4, column / PANEL, column % PANEL / LANES);
            const uint8_t code = quads[column % LANES] >> k % 4 * 8;
            const int64_t at = k / (uint32_t)m->input_group * STRIP + column;
            const float weight = ((m->type == FLOAT4 ? FLOAT4_INTEGERS[code] : code) - zero) * block.scales[at];
            out[inputs ? inputs[step * PANEL + k] : step * PANEL + k] =
                block.offsets ? weight + block.offsets[at] : weight;
        }
    }
}
