/* What one core can read and multiply at best. cpu_limits.py compiles this for the machine that it runs on. */
#include <stddef.h>

typedef float vec __attribute__((vector_size(BYTES)));
enum { LINE = 64 / BYTES };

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

#define FOUR(add, chain)                                                                                               \
    add(sums[chain]);                                                                                                  \
    add(sums[chain + 1]);                                                                                              \
    add(sums[chain + 2]);                                                                                              \
    add(sums[chain + 3])
#define REPEAT(name)                                                                                                   \
    void name(size_t rounds) {                                                                                         \
        vec sums[12] = {0}, a = {0};                                                                                   \
        while (rounds--) {                                                                                             \
            FOUR(name##_add, 0);                                                                                       \
            FOUR(name##_add, 4);                                                                                       \
            FOUR(name##_add, 8);                                                                                       \
        }                                                                                                              \
    }

/* A round is 12 independent instructions on whole vectors. */
#if defined(__x86_64__)
#define ADD(mnemonic, sum) __asm__ volatile(mnemonic " %1, %1, %0" : "+v"(sum) : "v"(a))
#define float32_add(sum) ADD("vfmadd231ps", sum)
#if BYTES == 64
#define avx512_bf16_add(sum) ADD("vdpbf16ps", sum)
#define avx512_vnni_add(sum) ADD("vpdpbusd", sum)
REPEAT(avx512_bf16)
REPEAT(avx512_vnni)
#elif BYTES == 32
#define avx_vnni_add(sum) ADD("%{vex%} vpdpbusd", sum)
#define avx2_int8_add(sum)                                                                                             \
    __asm__ volatile("vpmaddubsw %1, %1, %%ymm15; vpmaddwd %1, %%ymm15, %%ymm15; vpaddd %%ymm15, %0, %0"               \
                     : "+x"(sum)                                                                                       \
                     : "x"(a)                                                                                          \
                     : "xmm15")
REPEAT(avx_vnni)
REPEAT(avx2_int8)
#endif
#else
#define ADD(instruction, sum) __asm__ volatile(instruction : "+w"(sum) : "w"(a))
#define float32_add(sum) ADD("fmla %0.4s, %1.4s, %1.4s", sum)
#define neon_bf16_add(sum) ADD(".arch armv8.2-a+bf16\n\tbfdot %0.4s, %1.8h, %1.8h", sum)
#define neon_dot_add(sum) ADD(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %1.16b", sum)
REPEAT(neon_bf16)
REPEAT(neon_dot)
#endif
REPEAT(float32)
