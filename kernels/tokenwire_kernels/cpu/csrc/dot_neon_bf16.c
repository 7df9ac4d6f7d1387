/* bf16 arithmetic on ARM's BF16 instructions. */
#include "dot.h"
#include "target.h"

#if defined(ARM_DOT_UNITS)
BEGIN_ARM_TARGET("bf16", "arch=armv8.2-a+bf16")

#define LANES 4
#define BFLOAT16_ROWS 6
#define BFLOAT16_PANELS 1
#include "bfloat16_tile.h"

/* In assembly, for the reason that dot_neon.c gives. */
INLINE vec add_pair_product(vec sum, vec weights, const uint16_t *x, int pair) {
    __asm__ volatile("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(sum) : "w"(weights), "w"(word_at(x + 2 * pair) + (ivec){0}));
    return sum;
}

const struct dot_unit neon_bf16 = {.multiply_bfloat16 = multiply_bfloat16, .tile_rows = BFLOAT16_ROWS};

END_TARGET
#endif
