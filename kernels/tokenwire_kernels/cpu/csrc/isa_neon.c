/* The kernels for 64-bit ARM. vector.h says what an instruction set must define. */
#include "dot.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#define RUN run_neon
#define LANES 4
#define ACCUMULATORS 24
#define FUSED_ROWS 2
#include "vector.h"

INLINE vec fmadd(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
/* Not vmaxq and vminq, which treat NaN in another way. */
INLINE vec max_vec(vec a, vec b) { return blend(a > b, a, b); }
INLINE vec min_vec(vec a, vec b) { return blend(a < b, a, b); }
INLINE float reduce_max(vec x) { return vmaxvq_f32(x); }
INLINE int32_t reduce_integers(ivec x) { return vaddvq_s32(x); }
INLINE bool any_at_least(vec a, vec b) { return vmaxvq_u32(vcgeq_f32(a, b)); }
INLINE vec load_float16(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }

/* Four bytes, each extended to 16 bits with its sign. */
INLINE int16x4_t load_four_bytes(const void *from) {
    return vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(word_at(from)))));
}

INLINE vec load_float8(const void *from) {
    return vcvt_f32_f16(vreinterpret_f16_s16(vbic_s16(vshl_n_s16(load_four_bytes(from), 7), vdup_n_s16(0x4000))));
}

INLINE vec load_int8(const void *from) { return vcvtq_f32_s32(vmovl_s16(load_four_bytes(from))); }
INLINE uvec load_uint8(const void *from) { return (uvec)vmovl_s16(load_four_bytes(from)) & 0xFF; }
INLINE uvec load_uint16(const void *from) { return vmovl_u16(vld1_u16(from)); }
INLINE uint16_t to_float16(float x) { return vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(vdupq_n_f32(x))), 0); }
INLINE void store_uint16(void *to, uvec x) { vst1_u16(to, vmovn_u32(x)); }

INLINE void store_int8(void *to, ivec x) {
    int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(x), vmovn_s32(x)));
    memcpy(to, &bytes, LANES);
}

#include "interpreter.h"
#endif
