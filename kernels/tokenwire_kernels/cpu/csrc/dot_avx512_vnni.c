/* Integer arithmetic on AVX-512 VNNI. */
#include "dot.h"
#include "target.h"

#if defined(X86_DOT_UNITS)
#include <immintrin.h>

BEGIN_TARGET("avx512f,avx512bw,avx512vnni")

#define LANES 16
#define INTEGER_ROWS 6
#include "integer_tile.h"

INLINE vec fmadd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }

INLINE uvec look_up_bytes(const uint8_t table[16], uvec indices) {
    return (uvec)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)indices);
}

/* Inline assembly, for the reason that tile.h gives. */
INLINE ivec add_quad_product(enum type type, ivec sum, uvec codes, const int8_t *x, int quad) {
    (void)type;
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(_mm512_set1_epi32(word_at(x + 4 * quad))));
    return sum;
}

const struct dot_unit avx512_vnni = {.multiply_integers = multiply_integers, .int8_zero = 128};

END_TARGET
#endif
