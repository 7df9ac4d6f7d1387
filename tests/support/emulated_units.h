/* AMX and AVX-VNNI in plain C, from Intel's manual, for processors that lack them. It aborts where one would fault. */
#define _GNU_SOURCE
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define EMULATED_TILES
#include "amx.h"

static _Thread_local struct tile_config config;
static _Thread_local union {
    float sums[16];
    int32_t integers[16];
    uint16_t halves[32];
    uint8_t bytes[64];
} tile_rows[8][16];

static inline void fault_unless(int condition) {
    if (!condition) abort();
}

static inline void write_config(const struct tile_config *wanted) {
    fault_unless(wanted->palette == 1);
    for (int i = 0; i < 15; i++) fault_unless(!wanted->reserved[i]);
    for (int t = 0; t < 16; t++) {
        fault_unless(wanted->rows[t] <= (t < 8 ? 16 : 0) && wanted->row_bytes[t] <= 64);
        fault_unless(!wanted->rows[t] == !wanted->row_bytes[t]);
    }
    config = *wanted;
    memset(tile_rows, 0, sizeof tile_rows);
}

static inline void move_tile(int t, char *memory, int64_t stride, int store) {
    fault_unless(config.rows[t] && config.row_bytes[t] % 4 == 0);
    for (int r = 0; r < config.rows[t]; r++, memory += stride)
        memcpy(store ? memory : (char *)&tile_rows[t][r], store ? (char *)&tile_rows[t][r] : memory,
               config.row_bytes[t]);
}

static inline float widen(uint16_t half) {
    return (union {
               uint32_t bits;
               float x;
           }){(uint32_t)half << 16}
        .x;
}

static inline void add_tile_product(int c, int a, int b, int integers) {
    fault_unless(config.rows[c] && config.rows[c] == config.rows[a] && config.row_bytes[c] == config.row_bytes[b]);
    fault_unless(config.row_bytes[a] == 4 * config.rows[b] && a != b && a != c && b != c);
    for (int m = 0; m < config.rows[c]; m++) {
        for (int n = 0; n < config.row_bytes[c] / 4; n++) {
            float parts[2] = {0};
            for (int k = 0; k < config.rows[b]; k++) {
                for (int i = 0; integers && i < 4; i++)
                    tile_rows[c][m].integers[n] +=
                        (int8_t)tile_rows[a][m].bytes[4 * k + i] * tile_rows[b][k].bytes[4 * n + i];
                for (int i = 0; !integers && i < 2; i++)
                    parts[i] += widen(tile_rows[a][m].halves[2 * k + i]) * widen(tile_rows[b][k].halves[2 * n + i]);
            }
            if (!integers) tile_rows[c][m].sums[n] += parts[0] + parts[1];
        }
    }
}

#define READ_TILE_CONFIG(to) ((to) = config)
#define WRITE_TILE_CONFIG(from) write_config(&(from))
#define ZERO_TILE(t) (fault_unless(config.rows[t]), memset(tile_rows[t], 0, sizeof tile_rows[t]))
#define LOAD_TILE(t, from, stride) move_tile(t, (char *)(from), stride, 0)
#define STORE_TILE(t, to, stride) move_tile(t, (char *)(to), stride, 1)
#define ADD_BFLOAT16_PRODUCT(c, a, b) add_tile_product(c, a, b, 0)
#define ADD_INT8_PRODUCT(c, a, b) add_tile_product(c, a, b, 1)

static __attribute__((noinline, unused, target("avx2"))) __m256i add_byte_products(__m256i sums, __m256i a, __m256i b) {
    __v8si result = (__v8si)sums;
    for (int i = 0; i < 32; i++) result[i / 4] += ((__v32qu)a)[i] * ((__v32qs)b)[i];
    return (__m256i)result;
}
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 add_byte_products
