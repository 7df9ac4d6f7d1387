/* The vector layer. Each isa_*.c defines RUN (its entry point), LANES, ACCUMULATORS (the registers
 * available for a tile's sums), FUSED_ROWS (see quantized.h) and the functions declared here. It then
 * includes the kernels, which are written once.
 *
 * The compiler fuses nothing (-ffp-contract=off), and a sum across lanes always has PANEL partial
 * sums added in one order. So the bits of a result do not depend on LANES. */
#include "lanes.h"

/* An E4M3 number's bits, moved into an fp16's fields, give its value divided by this. */
static const float FLOAT8_UNIT = 256;

INLINE vec fmadd(vec a, vec b, vec c);  /* a * b + c */
INLINE vec max_vec(vec a, vec b);       /* b if either is NaN */
INLINE vec min_vec(vec a, vec b);       /* likewise */
INLINE float reduce_max(vec x);         /* its largest lane; none may be NaN */
INLINE int32_t reduce_integers(ivec x); /* the sum of its lanes */
INLINE bool any_at_least(vec a, vec b);
INLINE vec load_float16(const void *from);
INLINE vec load_float8(const void *from); /* divided by FLOAT8_UNIT; NaN reads as 480 */
INLINE vec load_int8(const void *from);
INLINE uvec load_uint8(const void *from);
INLINE uvec load_uint16(const void *from);
INLINE uint16_t to_float16(float x);
INLINE void store_int8(void *to, ivec x);   /* each lane must fit */
INLINE void store_uint16(void *to, uvec x); /* likewise */

/* Rounds to nearest, with ties to even. */
INLINE void store_bfloat16(void *to, vec x) {
    const uvec bits = (uvec)x;
    store_uint16(to, (uvec)blend(x == x, (vec)(bits + 0x7FFF + (bits >> 16 & 1)), splat(NAN)) >> 16);
}

INLINE failure parallel_for(struct pool *pool, piece_fn *run, const void *job, int64_t pieces, size_t scratch_bytes) {
    return pool_run(pool, run, job, pieces, scratch_bytes) ? NULL : OUT_OF_MEMORY;
}
