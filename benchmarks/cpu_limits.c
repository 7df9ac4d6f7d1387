/* What one core can read and multiply at best. cpu_limits.py compiles this for the machine that it runs on. */
#include <stddef.h>

typedef float vec __attribute__((vector_size(BYTES)));
enum { CHAINS = 12, LINE = 64 / BYTES };

float read_all(const vec *data, size_t bytes) {
    vec sums[4] = {0};
    for (const vec *end = data + bytes / BYTES; data < end; data += 4 * LINE) {
#pragma GCC unroll 4
        for (int line = 0; line < 4; line++) {
            __builtin_prefetch(data + (128 + line) * LINE, 0, 2);
            sums[line] += data[line * LINE];
        }
    }
    return (sums[0] + sums[1] + sums[2] + sums[3])[0];
}

#define REPEAT(name, instruction)                                                                                      \
    void name(size_t rounds) {                                                                                         \
        vec sums[CHAINS] = {0}, a = {0};                                                                               \
        while (rounds--) {                                                                                             \
            _Pragma("GCC unroll 12") for (int chain = 0; chain < CHAINS; chain++) instruction;                         \
        }                                                                                                              \
    }

/* Each round is CHAINS independent instructions on whole vectors. */
#if defined(__x86_64__)
#define ADD(mnemonic) __asm__ volatile(mnemonic " %1, %1, %0" : "+v"(sums[chain]) : "v"(a))
REPEAT(float32, ADD("vfmadd231ps"))
#if BYTES == 64
REPEAT(avx512_bf16, ADD("vdpbf16ps"))
REPEAT(avx512_vnni, ADD("vpdpbusd"))
#else
REPEAT(avx_vnni, ADD("%{vex%} vpdpbusd"))
REPEAT(avx2_int8, __asm__ volatile("vpmaddubsw %1, %1, %%ymm15; vpmaddwd %1, %%ymm15, %%ymm15; vpaddd %%ymm15, %0, %0"
                                   : "+x"(sums[chain]) : "x"(a) : "xmm15"))
#endif
#else
#define ADD(instruction) __asm__ volatile(instruction : "+w"(sums[chain]) : "w"(a))
REPEAT(float32, ADD("fmla %0.4s, %1.4s, %1.4s"))
REPEAT(neon_bf16, ADD(".arch armv8.2-a+bf16\n\tbfdot %0.4s, %1.8h, %1.8h"))
REPEAT(neon_dot, ADD(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %1.16b"))
#endif
