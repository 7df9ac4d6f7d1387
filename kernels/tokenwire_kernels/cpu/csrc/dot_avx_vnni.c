/* Integer arithmetic on AVX-VNNI. */
#include "dot.h"
#include "target.h"

#if defined(X86_DOT_UNITS)
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,avxvnni")

#include "integer_avx2.h"

INLINE ivec add_quad_product(enum type type, ivec sum, uvec codes, const int8_t *x, int quad) {
    (void)type;
    return (ivec)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)codes, _mm256_set1_epi32(word_at(x + 4 * quad)));
}

const struct dot_unit avx_vnni = {.multiply_integers = multiply_integers, .int8_zero = 128};

END_TARGET
#endif
