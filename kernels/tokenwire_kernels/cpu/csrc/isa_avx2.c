/* The kernels for AVX2. vector.h says what an instruction set must define. */
#include "dot.h"
#include "target.h"

#if defined(__x86_64__)
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c")

#define RUN run_avx2
#define LANES 8
#define ACCUMULATORS 12
#define FUSED_ROWS 2
#include "vector.h"

INLINE vec fmadd(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec max_vec(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec min_vec(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE bool any_at_least(vec a, vec b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)); }
INLINE vec load_float16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE vec load_int8(const void *from) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from))); }
INLINE uvec load_uint8(const void *from) { return (uvec)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
INLINE uvec load_uint16(const void *from) { return (uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE uint16_t to_float16(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

INLINE vec load_float8(const void *from) {
    return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(from)), 7) & _mm_set1_epi16(~0x4000));
}

INLINE void store_int8(void *to, ivec x) {
    __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64(to, _mm_packs_epi16(halves, halves));
}

INLINE void store_uint16(void *to, uvec x) {
    _mm_storeu_si128(to, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1)));
}

INLINE int32_t reduce_integers(ivec x) {
    x += (ivec)_mm256_permute2x128_si256((__m256i)x, (__m256i)x, 1);
    x += (ivec)_mm256_shuffle_epi32((__m256i)x, 0x4E);
    return x[0] + x[1];
}

INLINE float reduce_max(vec x) {
    x = max_vec(x, _mm256_permute2f128_ps(x, x, 1));
    x = max_vec(x, _mm256_permute_ps(x, 0x4E));
    return x[0] > x[1] ? x[0] : x[1];
}

#include "interpreter.h"

END_TARGET
#endif
