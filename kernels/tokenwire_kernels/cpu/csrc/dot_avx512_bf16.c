/* bf16 arithmetic on AVX-512 BF16. */
#include "dot.h"
#include "target.h"

#if defined(X86_DOT_UNITS)
#include <immintrin.h>

BEGIN_TARGET("avx512f,avx512bf16")

#define LANES 16
#define BFLOAT16_ROWS 12
#define BFLOAT16_PANELS 2
#include "bfloat16_tile.h"

/* Inline assembly, for the reason that tile.h gives. */
INLINE vec add_pair_product(vec sum, vec weights, const uint16_t *x, int pair) {
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(_mm512_set1_epi32(word_at(x + 2 * pair))));
    return sum;
}

const struct dot_unit avx512_bf16 = {.multiply_bfloat16 = multiply_bfloat16, .tile_rows = BFLOAT16_ROWS};

END_TARGET
#endif
