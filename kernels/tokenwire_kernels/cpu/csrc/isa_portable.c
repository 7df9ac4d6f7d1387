/* The kernels for any other processor, in the compiler's generic vectors.
 *
 * It may have no fused multiply-add, so this path rounds twice and its last bits differ from the others'. */
#include "dot.h"

#define RUN run_portable
#define LANES 4
#define ACCUMULATORS 12
#define FUSED_ROWS 1
#include "vector.h"

INLINE vec fmadd(vec a, vec b, vec c) { return a * b + c; }
INLINE vec max_vec(vec a, vec b) { return blend(a > b, a, b); }
INLINE vec min_vec(vec a, vec b) { return blend(a < b, a, b); }
INLINE int32_t reduce_integers(ivec x) { return x[0] + x[1] + x[2] + x[3]; }

INLINE bool any_at_least(vec a, vec b) {
    ivec found = a >= b;
    return found[0] | found[1] | found[2] | found[3];
}

INLINE uvec load_uint8(const void *from) {
    const uint8_t *bytes = from;
    return (uvec){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE uvec load_uint16(const void *from) {
    const uint16_t *halves = from;
    return (uvec){halves[0], halves[1], halves[2], halves[3]};
}

INLINE vec load_float8(const void *from) {
    uvec bits = load_uint8(from);
    vec normal = (vec)(((bits & 0x7F) << 20) + ((127 - 15) << 23)); /* too large if the exponent's field is 0 */
    return (vec)((uvec)min_vec(normal, normal + normal - 0x1p-14f) | (bits & 0x80) << 24);
}

INLINE vec load_float16(const void *from) {
    uvec bits = load_uint16(from), magnitude = bits & 0x7FFF;
    vec normal = (vec)((magnitude << 13) + ((127 - 15) << 23));
    vec x = blend((ivec)magnitude < 0x400, to_float((ivec)magnitude) * 0x1p-24f, normal);
    x = blend((ivec)magnitude >= 0x7C00, (vec)((uvec)x | 0x7F800000), x);
    return (vec)((uvec)x | (bits & 0x8000) << 16);
}

INLINE vec load_int8(const void *from) {
    const int8_t *bytes = from;
    return to_float((ivec){bytes[0], bytes[1], bytes[2], bytes[3]});
}

INLINE uint16_t to_float16(float x) {
    uint16_t sign = bits_of(x) >> 16 & 0x8000;
    x = fabsf(x);
    if (!(x < 65520.0f)) return sign | (isnan(x) ? 0x7E00 : 0x7C00);
    if (x < 0x1p-14f) return sign | (bits_of(x + 0.5f) & 0x7FF); /* the sum's last place is 2^-24, as is a half's */
    uint32_t bits = bits_of(x) - ((127 - 15) << 23);
    return sign | (bits + 0xFFF + (bits >> 13 & 1)) >> 13;
}

INLINE void store_int8(void *to, ivec x) { memcpy(to, (int8_t[]){x[0], x[1], x[2], x[3]}, LANES); }
INLINE void store_uint16(void *to, uvec x) { memcpy(to, (uint16_t[]){x[0], x[1], x[2], x[3]}, 2 * LANES); }

INLINE float reduce_max(vec x) {
    x = max_vec(x, (vec){x[2], x[3]});
    return x[0] > x[1] ? x[0] : x[1];
}

#include "interpreter.h"
