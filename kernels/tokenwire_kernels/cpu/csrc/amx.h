/* Intel's tile instructions. In assembly, because GCC 12's intrinsics do not say which memory they read. */
#ifndef AMX_H
#define AMX_H

#include <stdint.h>

struct tile_config {
    _Alignas(64) uint8_t palette;
    uint8_t reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
};

#if !defined(EMULATED_TILES) /* the tests define the same macros in plain C */
#define TILE(number) "%%tmm" #number
#define READ_TILE_CONFIG(config) __asm__ volatile("sttilecfg %0" : "=m"(config))
#define WRITE_TILE_CONFIG(config) __asm__ volatile("ldtilecfg %0" ::"m"(config))
#define ZERO_TILE(tile) __asm__ volatile("tilezero " TILE(tile)::)
#define LOAD_TILE(tile, from, stride)                                                                                  \
    __asm__ volatile("tileloadd (%0,%1,1), " TILE(tile)::"r"(from), "r"((int64_t)(stride)) : "memory")
#define STORE_TILE(tile, to, stride)                                                                                   \
    __asm__ volatile("tilestored " TILE(tile) ", (%0,%1,1)" ::"r"(to), "r"((int64_t)(stride)) : "memory")
#define ADD_BFLOAT16_PRODUCT(sums, x, weights) __asm__ volatile("tdpbf16ps " TILE(weights) "," TILE(x) "," TILE(sums)::)
/* `x` is signed, and `codes` are not. */
#define ADD_INT8_PRODUCT(sums, x, codes) __asm__ volatile("tdpbsud " TILE(codes) "," TILE(x) "," TILE(sums)::)
#endif

#endif
