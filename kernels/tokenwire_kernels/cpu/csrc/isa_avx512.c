/* The kernels for AVX-512. vector.h says what an instruction set must define. */
#include "dot.h"
#include "target.h"

#if defined(__x86_64__)
#include <immintrin.h>

BEGIN_TARGET("avx512f,avx512dq,avx2,fma,f16c")

#define RUN run_avx512
#define LANES 16
#define ACCUMULATORS 24
#define FUSED_ROWS 4
#include "vector.h"

INLINE vec fmadd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec max_vec(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec min_vec(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE float reduce_max(vec x) { return _mm512_reduce_max_ps(x); }
INLINE int32_t reduce_integers(ivec x) { return _mm512_reduce_add_epi32((__m512i)x); }
INLINE bool any_at_least(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
INLINE vec load_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE vec load_int8(const void *from) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from))); }
INLINE uvec load_uint8(const void *from) { return (uvec)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
INLINE uvec load_uint16(const void *from) { return (uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE uint16_t to_float16(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE void store_int8(void *to, ivec x) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)x)); }
INLINE void store_uint16(void *to, uvec x) { _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)x)); }

INLINE vec load_float8(const void *from) {
    __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(from)), 7);
    return _mm512_cvtph_ps(shifted & _mm256_set1_epi16(~0x4000));
}

#include "interpreter.h"

END_TARGET
#endif
