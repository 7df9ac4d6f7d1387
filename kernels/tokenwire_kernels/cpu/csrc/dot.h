/* What the inner loops are given, and the dot units: instructions that multiply bf16 numbers or bytes.
 *
 * Each dot_*.c compiles one unit's inner loop. The kernels of any isa_*.c call it through `struct dot_unit`. */
#ifndef DOT_H
#define DOT_H

#include "program.h"

/* Older compilers come with assemblers that lack most of these instructions. */
#if __GNUC__ >= 11 || __clang_major__ >= 14
#if defined(__x86_64__)
#define X86_DOT_UNITS
#elif defined(__aarch64__)
#define ARM_DOT_UNITS
#endif
#endif

/* Memory to fetch into the cache while computing: runs of equal length, read in order. Spreading
 * the fetches evenly over the arithmetic is what lets the two overlap. */
struct prefetcher {
    uintptr_t at, end;
    const char *const *next, *const *last; /* the runs after this one */
    int64_t run_bytes;
    int64_t pace; /* bytes to fetch for every 256 that are read */
};

/* Where to go on when a run has been fetched. After the last, the pace is 0 and the result is `cached`. */
static inline uintptr_t start_next_run(struct prefetcher *prefetch, const void *cached) {
    if (prefetch->next < prefetch->last) {
        prefetch->end = (uintptr_t)*prefetch->next + prefetch->run_bytes;
        return (uintptr_t)*prefetch->next++;
    }
    prefetch->end = UINTPTR_MAX;
    prefetch->pace = 0;
    return (uintptr_t)cached;
}

/* One tile's rows times one or two panels. */
struct product {
    const void *x;         /* [steps][rows][PANEL] of fp32, or of bf16 for a dot unit */
    const char *panels[2]; /* the slab of step s is at panels[p] + offsets[s] */
    const int64_t *offsets;
    const float *scales; /* for int8, [steps * PANEL / GROUP][STRIP] */
    int64_t steps;
    float *y; /* row r of panel p is at y + r * y_row + p * y_panel */
    int64_t y_row, y_panel;
    bool resume; /* add to y rather than start from zero */
    struct prefetcher *prefetch;
    float *widened; /* for int8, if set: gets the weights as a strip of fp32, for other tiles to use */
};

enum {
    RUN_DEPTH = 64, /* a row's quantized inputs lie together in runs of this many: the largest group */
    RUN_STEPS = RUN_DEPTH / PANEL,
    INTEGER_STEPS = 32, /* the most steps in an integer product */
};

/* One row's quantized inputs in one group. */
struct input_group {
    float scale;
    float total;   /* of the inputs as they were rounded */
    int32_t start; /* added to the group's integer sum, which takes the codes' zero point out of it */
};

/* A band's rows times some steps of a strip of integer codes, in the layout of quads.h.
 *
 * For each group in turn, with d as its exact integer sum, and each line rounded once:
 *     factor = scale * input.scale
 *     y += d * factor
 *     y += offset * input.total
 * So every unit gives the same bits. */
struct integer_product {
    enum type type;
    const char *codes;
    const float *scales, *offsets;    /* [groups][STRIP]; there may be no offsets */
    const int8_t *x;                  /* [runs][rows][RUN_DEPTH], and then room for 16 more rows */
    const struct input_group *inputs; /* [groups][rows] */
    int64_t rows, steps, group_steps;
    float *y; /* [rows][STRIP] */
    bool resume;
    uintptr_t fetch; /* where to prefetch as many bytes as the codes take */
};

/* A unit multiplies either bf16 or integers. */
struct dot_unit {
    void (*multiply_bfloat16)(int64_t rows, int panels, const struct product *product);
    int64_t tile_rows; /* the most rows that it takes; no fewer than TILE_ROWS */
    void (*multiply_integers)(const struct integer_product *product);
    int int8_zero; /* the number that it multiplies by for an int8 code of 0 */
};

/* As in arithmetic.py. Of each kind, the faster come first. */
enum unit { NO_UNIT, AMX_BF16, AVX512_BF16, NEON_BF16, AMX_INT8, AVX512_VNNI, AVX_VNNI, AVX2_INT8, NEON_DOT, UNITS };

extern const struct dot_unit *const DOT_UNITS[UNITS];
extern const struct dot_unit amx_bf16, avx512_bf16, neon_bf16, amx_int8, avx512_vnni, avx_vnni, avx2_int8, neon_dot;

/* Whether the processor has it, and the system lets this process use it. */
bool can_use_unit(enum unit unit);

#endif
