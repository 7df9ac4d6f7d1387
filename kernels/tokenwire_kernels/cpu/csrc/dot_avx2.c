/* Integer arithmetic on plain AVX2. */
#include "dot.h"
#include "target.h"

#if defined(X86_DOT_UNITS)
#include <immintrin.h>

BEGIN_TARGET("avx2,fma")

#include "integer_avx2.h"

/* Pairs of products are first added in 16 bits, where 255 * 127 * 2 would not fit. So an int8 code is made
 * signed, and its sign moves to the input. */
INLINE ivec add_quad_product(enum type type, ivec sum, uvec codes, const int8_t *x, int quad) {
    __m256i factors = (__m256i)codes, inputs = _mm256_set1_epi32(word_at(x + 4 * quad));
    if (type == INT8) {
        factors = (__m256i)(codes ^ in_each_byte(0x80));
        inputs = _mm256_sign_epi8(inputs, factors);
        factors = _mm256_abs_epi8(factors);
    }
    const __m256i products = _mm256_madd_epi16(_mm256_maddubs_epi16(factors, inputs), _mm256_set1_epi16(1));
    /* In assembly, or GCC would reorder the integer sums and keep all of a step's products alive. */
    __asm__ volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(products));
    return sum;
}

const struct dot_unit avx2_int8 = {.multiply_integers = multiply_integers, .int8_zero = 0};

END_TARGET
#endif
