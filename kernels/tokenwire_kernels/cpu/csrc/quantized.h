/* Matrices of codes with the scale tables of weight.py: one inner loop for every quantized format.
 *
 * The tables are first reduced to an fp32 scale and offset for each group, so that a weight is
 * code * scale + offset. Up to FUSED_ROWS rows multiply the weights straight from registers; raising it
 * (to 4 at most) costs build time. More rows get a block of weights as fp32, for tile.h. Both ways add
 * the same terms in the same order, and so agree bit for bit.
 *
 * A table is [strips][groups][STRIP], in the type that the checkpoint gave it. */

enum { TABLE_PREFETCH_BYTES = 1024 };

struct affine {
    float scale[STRIP], offset[STRIP];
};

typedef struct {
    vec v[2 * PARTS];
} strip_vec;

INLINE vec load_table_lanes(enum type type, const char *from) {
    if (type == FLOAT32) return load(from);
    if (type == FLOAT16) return load_float16(from);
    if (type == FLOAT8) return load_float8(from) * FLOAT8_UNIT;
    if (type == INT8) return load_int8(from);
    if (type == BFLOAT16) return (vec)(load_uint16(from) << 16);
    uvec bytes = load_uint8(from);
    return type == UINT8 ? to_float((ivec)bytes) : (vec)(bytes << 23);
}

/* One group's entries, or `missing` in every lane if the matrix has no such table. */
INLINE strip_vec load_table(const struct table *table, int64_t index, float missing) {
    strip_vec result;
#define CASE(type)                                                                                                     \
    case type: {                                                                                                       \
        const char *from = table->data + index * STRIP * element_bytes(type);                                          \
        __builtin_prefetch((const void *)((uintptr_t)from + TABLE_PREFETCH_BYTES), 0, 2);                              \
        for (int v = 0; v < 2 * PARTS; v++)                                                                            \
            result.v[v] = load_table_lanes(type, from + v * LANES * element_bytes(type));                              \
        return result;                                                                                                 \
    }
    if (table->data) {
        switch (table->type) {
            CASE(FLOAT32) CASE(BFLOAT16) CASE(FLOAT16) CASE(INT8) CASE(FLOAT8) CASE(UINT8) CASE(E8M0)
        }
    }
#undef CASE
    FOR_UNROLLED (int v = 0; v < 2 * PARTS; v++) result.v[v] = splat(missing);
    return result;
}

/* Works out the scales and offsets of a strip's groups from `group` up to `end`. */
static void reduce_tables(const struct matrix *m, int64_t strip, uint32_t group, uint32_t end, struct affine *out) {
    const struct scaling s = m->scaling;
    const float unit = m->type == FLOAT8 ? FLOAT8_UNIT : 1, zero_point = s.zero_point;
    for (uint32_t super = group / (uint32_t)s.groups_per_super; group < end; super++) {
        strip_vec super_scale = load_table(&s.super_scales, strip * s.super_count + super, 1);
        strip_vec super_minimum = load_table(&s.super_minimums, strip * s.super_count + super, 1);
        for (; group < min_int(end, (super + 1) * s.groups_per_super); group++, out++) {
            const int64_t index = strip * s.group_count + group;
            strip_vec scale = load_table(&s.scales, index, 1), minimum = load_table(&s.minimums, index, 0);
            strip_vec zero = load_table(&s.zero_points, index, zero_point);
            FOR_UNROLLED (int v = 0; v < 2 * PARTS; v++) {
                vec product = scale.v[v] * super_scale.v[v];
                store(out->scale + v * LANES, product * unit);
                store(out->offset + v * LANES, minimum.v[v] * super_minimum.v[v] - zero.v[v] * product);
            }
        }
    }
}

/* The numbers that the low bits of each lane stand for. The higher bits may hold anything. */
INLINE vec decode(enum type type, uvec bits) {
#if LANES == 16
    const vec fp4 = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    if (code_bits(type) == 4)
        return _mm512_permutexvar_ps((__m512i)bits, type == FLOAT4 ? fp4 : to_float(lane_numbers()));
#endif
    if (type != FLOAT4) return to_float((ivec)(bits & ((1 << code_bits(type)) - 1)));
#if LANES == 8
    vec magnitude = _mm256_permutevar8x32_ps((vec){0, 0.5f, 1, 1.5f, 2, 3, 4, 6}, (__m256i)bits);
#else
    vec normal = (vec)(((bits & 7) << 22) + (126 << 23)); /* right from 1 up; 0 and 0.5 come out as 0.5 and 0.75 */
    vec magnitude = min_vec(normal, normal + normal - 1);
#endif
    return (vec)((uvec)magnitude | (bits & 8) << 28);
}

/* LANES codes at depth k of one step, as fp32 and not yet scaled. */
INLINE vec load_codes(enum type type, const char *step, int k, int panel, int part) {
    if (code_bits(type) == 8) return load_slab(type, step + panel * slab_bytes(type), k, part);
    const int bit = stream_bit(type, k, panel), shift = bit % 32;
    const uint32_t *words = (const uint32_t *)step + bit / 32 * PANEL + part * LANES;
    uvec bits = (uvec)load(words) >> shift;
    if (shift + code_bits(type) > 32) bits |= (uvec)load(words + PANEL) << (32 - shift);
    return decode(type, bits);
}

/* Some steps of one strip. */
struct quantized_block {
    const char *codes;
    const int32_t *groups;       /* by depth */
    const struct affine *affine; /* by group, from `first_group` on */
    int64_t first_group, steps;
    uintptr_t fetch; /* where to prefetch as many bytes as the codes take */
};

/* With 0 `rows`, writes the weights to `out` as a strip of fp32. Otherwise adds x times the weights to
 * `out`, which is then [rows][STRIP]. The first two arguments must be constants. */
INLINE void quantized_tile(enum type type, int rows, const struct quantized_block *b, const float *x, float *out) {
    if (rows > FUSED_ROWS) return;
    const int64_t steps = b->steps, fetch_stride = step_bytes(type) / PARTS;
    uintptr_t fetch = b->fetch;
    FOR_ROLLED (int part = 0; part < PARTS; part++) {
        const uintptr_t group_zero = (uintptr_t)(b->affine->scale + part * LANES) - b->first_group * sizeof *b->affine;
        const char *codes = b->codes;
        const int32_t *groups = b->groups;
        const float *inputs = x;
        float *to = out + part * LANES;
        vec sums[FUSED_ROWS][2];
        FOR_UNROLLED (int i = 0; i < 2 * rows; i++) sums[i / 2][i % 2] = load(to + i * PANEL);
        for (int64_t step = 0; step < steps;
             step++, codes += step_bytes(type), groups += PANEL, fetch += fetch_stride) {
            FOR_UNROLLED (int line = 0; line < fetch_stride; line += 64)
                __builtin_prefetch((const void *)(fetch + line), 0, 2);
            FOR_UNROLLED (int k = 0; k < PANEL; k++) {
                const float *scale = (const float *)(group_zero + groups[k] * sizeof *b->affine);
                HIDE_FROM_OPTIMIZER(scale);
                FOR_UNROLLED (int panel = 0; panel < 2; panel++) {
                    vec weights = fmadd(load_codes(type, codes, k, panel, part), load(scale + panel * PANEL),
                                        load(scale + STRIP + panel * PANEL));
                    if (!rows) store(to + (panel * PANEL + k) * PANEL, weights);
                    FOR_UNROLLED (int r = 0; r < rows; r++)
                        sums[r][panel] = add_product(sums[r][panel], splat(inputs[r * PANEL + k]), weights);
                }
            }
            if (rows) inputs += rows * PANEL;
            if (!rows) to += STRIP * PANEL;
        }
        FOR_UNROLLED (int i = 0; i < 2 * rows; i++) store(to + i * PANEL, sums[i / 2][i % 2]);
    }
}

/* A function for each type and number of rows, as in tile.h. */
typedef void quantized_tile_fn(const struct quantized_block *b, const float *x, float *out);
#define EACH_FUSED_COUNT(f, type) f(type, 0) f(type, 1) f(type, 2) f(type, 3) f(type, 4)
#define EACH_QUANTIZED_SHAPE(f)                                                                                        \
    EACH_FUSED_COUNT(f, INT8)                                                                                          \
    EACH_FUSED_COUNT(f, FLOAT8)                                                                                        \
    EACH_FUSED_COUNT(f, FLOAT4) EACH_FUSED_COUNT(f, UINT4) EACH_FUSED_COUNT(f, UINT5) EACH_FUSED_COUNT(f, UINT6)
#define DEFINE_QUANTIZED(type, rows)                                                                                   \
    static void quantized_##type##_##rows(const struct quantized_block *b, const float *x, float *out) {               \
        quantized_tile(type, rows, b, x, out);                                                                         \
    }
#define LIST_QUANTIZED(type, rows) [type][rows] = quantized_##type##_##rows,
EACH_QUANTIZED_SHAPE(DEFINE_QUANTIZED)
static quantized_tile_fn *const QUANTIZED_TILES[][5] = {EACH_QUANTIZED_SHAPE(LIST_QUANTIZED)};

INLINE bool is_fused(int64_t rows) { return rows <= FUSED_ROWS; }
INLINE size_t affine_bytes(const struct matrix *m) { return m->scaling.group_count * sizeof(struct affine); }

/* Fills `affine` for a block. If the inputs' groups are shuffled, a strip's first block fills it for
 * the whole strip, so its other blocks must follow with the same `affine`. */
INLINE struct quantized_block prepare_block(const struct matrix *m, int64_t strip, int64_t step, int64_t steps,
                                            struct affine *affine, uintptr_t fetch) {
    const struct scaling *s = &m->scaling;
    const int32_t *groups = s->groups + step * PANEL;
    if (s->input_order == SHUFFLED) {
        groups += (uint32_t)strip / (uint32_t)strips_of(m) * steps_of(m) * PANEL;
        if (step == 0) reduce_tables(m, strip, 0, s->group_count, affine);
    } else {
        reduce_tables(m, strip, groups[0], groups[steps * PANEL - 1] + 1, affine);
    }
    return (struct quantized_block){weights_at(m, strip, step),  groups, affine,
                                    s->input_order == SHUFFLED ? 0 : groups[0], steps,  fetch};
}
