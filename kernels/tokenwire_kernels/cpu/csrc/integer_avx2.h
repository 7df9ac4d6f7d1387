/* What the two integer units with 256-bit vectors share. */
#define LANES 8
#define INTEGER_ROWS 4
#include "integer_tile.h"

INLINE vec fmadd(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }

INLINE uvec look_up_bytes(const uint8_t table[16], uvec indices) {
    const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (uvec)_mm256_shuffle_epi8(twice, (__m256i)indices);
}
