/* The one layout of weights, keys and values.
 *
 * Whatever is multiplied is cut into slabs of PANEL columns (outputs) by PANEL of depth (the index
 * that is summed over), with the columns innermost. A vector then holds one term of each of several
 * sums, so no sum ever crosses lanes. In bf16, depths k and k + 1 share a 32-bit word, which makes
 * widening either of them a single instruction. A panel is the slabs of PANEL columns.
 *
 * A matrix is [strips][depth / PANEL][2][slab], padded with zeros, in the order that it is read. A
 * gated matrix has a gate panel and the matching up panel in each strip. The scales of an int8
 * matrix are [strips][depth / GROUP][STRIP].
 *
 * Codes of fewer than 8 bits replace a step's two slabs with [bits][PANEL] 32-bit words. Each of the PANEL
 * lanes is a stream of bits, which holds that column's codes from both panels, depth after depth.
 * For integer arithmetic, a step takes the same bytes but has the layout of quads.h. */
#include "sizes.h"

INLINE int stream_bit(enum type type, int k, int panel) { return (2 * k + panel) * code_bits(type); }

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
    case FLOAT8: return load_float8(from);
    default: return load_int8(from);
    }
}

/* Calls an INLINE function with `type` as a constant first argument, so that it is compiled once for each. */
#define WITH_FLOAT_TYPE(type, function, ...)                                                                           \
    ((type) == BFLOAT16  ? function(BFLOAT16, __VA_ARGS__)                                                             \
     : (type) == FLOAT16 ? function(FLOAT16, __VA_ARGS__)                                                              \
                         : function(FLOAT32, __VA_ARGS__))

#define WITH_SLAB_TYPE(type, function, ...)                                                                            \
    ((type) == FLOAT8 ? function(FLOAT8, __VA_ARGS__) : WITH_FLOAT_TYPE(type, function, __VA_ARGS__))

INLINE int64_t outputs_of(const struct matrix *m) { return m->gated ? m->columns / 2 : m->columns; }
INLINE int64_t strips_of(const struct matrix *m) { return divide_up(outputs_of(m), m->gated ? PANEL : STRIP); }
INLINE int64_t steps_of(const struct matrix *m) { return divide_up(m->depth, PANEL); }

/* In a stack, `strip` counts on through the matrices. A step is PANEL of depth. */
INLINE char *weights_at(const struct matrix *m, int64_t strip, int64_t step) {
    return m->data + (strip * steps_of(m) + step) * step_bytes(m->type);
}

INLINE float *scales_at(const struct matrix *m, int64_t strip, int64_t step) {
    return m->scale ? m->scale + (strip * divide_up(m->depth, GROUP) + step * PANEL / GROUP) * STRIP : NULL;
}
