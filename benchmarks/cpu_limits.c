/* What one core can read and multiply at best. cpu_kernels.py compiles this for the machine that it runs on. */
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

float multiply_add(size_t flops, float factor) {
    vec sums[CHAINS], a = factor + (vec){0};
    for (int chain = 0; chain < CHAINS; chain++) sums[chain] = a + (float)chain;
    for (size_t round = 0; round < flops / (2 * CHAINS * BYTES / 4); round++) {
#pragma GCC unroll 12
        for (int chain = 0; chain < CHAINS; chain++) sums[chain] = sums[chain] * a + a;
    }
#pragma GCC unroll 12
    for (int chain = 0; chain < CHAINS; chain++) a += sums[chain];
    float result = 0;
    for (int lane = 0; lane < BYTES / 4; lane++) result += a[lane];
    return result;
}
