/* Integer arithmetic on ARM's dot product. */
#include "dot.h"
#include "target.h"

#if defined(ARM_DOT_UNITS)
#include <arm_neon.h>

BEGIN_ARM_TARGET("dotprod", "arch=armv8.2-a+dotprod")

#define LANES 4
#define INTEGER_ROWS 5
#include "integer_tile.h"

INLINE vec fmadd(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }

INLINE uvec look_up_bytes(const uint8_t table[16], uvec indices) {
    return (uvec)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

/* In assembly, because some compilers offer the intrinsic only to a whole build for such processors. */
INLINE ivec add_quad_product(enum type type, ivec sum, uvec codes, const int8_t *x, int quad) {
    if (type == INT8) codes ^= in_each_byte(0x80);
#define CASE(lane)                                                                                                     \
    case lane: __asm__("sdot %0.4s, %1.16b, %2.4b[" #lane "]" : "+w"(sum) : "w"(codes), "w"(load(x))); break;
    switch (quad) { CASE(0) CASE(1) CASE(2) CASE(3) }
    return sum;
}

const struct dot_unit neon_dot = {.multiply_integers = multiply_integers, .int8_zero = 0};

END_TARGET
#endif
