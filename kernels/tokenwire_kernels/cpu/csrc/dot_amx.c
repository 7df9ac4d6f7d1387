/* bf16 and integer arithmetic on AMX. Tiles 0 and 1 hold the sums of two panels, 2 the inputs, and 3 and 4 the weights.
 */
#include "dot.h"
#include "target.h"

#if defined(X86_DOT_UNITS)
#include <immintrin.h>

BEGIN_TARGET("avx512f,avx512bw")

#define LANES 16
#include "amx.h"
#include "lanes.h"
#include "sizes.h"
#include "quads.h"

enum {
    AMX_ROWS = 16,
    FEWEST_INTEGER_ROWS = 12, /* scaling each group's sums costs the same for fewer, so VNNI takes those */
};

/* Loading a configuration is slow, and another library may have changed this thread's. */
INLINE void configure(int rows, int depth_bytes) {
    const struct tile_config wanted = {
        .palette = 1,
        .row_bytes = {64, 64, depth_bytes, 64, 64},
        .rows = {rows, rows, rows, depth_bytes / 4, depth_bytes / 4},
    };
    struct tile_config current;
    READ_TILE_CONFIG(current);
    if (memcmp(&current, &wanted, sizeof wanted)) WRITE_TILE_CONFIG(wanted);
}

/* One row takes these instructions too, since they round in their own way. */
static void multiply_bfloat16(int64_t rows, int panels, const struct product *p) {
    const int64_t y_stride = p->y_row * sizeof(float);
    configure(rows, 2 * PANEL);
    ZERO_TILE(0);
    ZERO_TILE(1);
    if (p->resume) LOAD_TILE(0, p->y, y_stride);
    if (p->resume && panels == 2) LOAD_TILE(1, p->y + p->y_panel, y_stride);
    struct prefetcher *prefetch = p->prefetch;
    for (int64_t step = 0; step < p->steps; step++) {
        if (prefetch->at >= prefetch->end) prefetch->at = start_next_run(prefetch, p->x);
        const int64_t fetched = panels * slab_bytes(BFLOAT16) * prefetch->pace / 256;
        for (int64_t line = 0; line < fetched; line += 64)
            __builtin_prefetch((const void *)(prefetch->at + line), 0, 2);
        prefetch->at += fetched;

        LOAD_TILE(2, (const uint16_t *)p->x + step * rows * PANEL, 2 * PANEL);
        LOAD_TILE(3, p->panels[0] + p->offsets[step], 64);
        ADD_BFLOAT16_PRODUCT(0, 2, 3);
        if (panels == 1) continue;
        LOAD_TILE(4, p->panels[1] + p->offsets[step], 64);
        ADD_BFLOAT16_PRODUCT(1, 2, 4);
    }
    STORE_TILE(0, p->y, y_stride);
    if (panels == 2) STORE_TILE(1, p->y + p->y_panel, y_stride);
}

/* A byte for each code, as [steps][QUADS][2], and zeros up to the end of the last group. */
static void unpack_codes(const struct integer_product *p, uvec *bytes) {
    const __m512i float4 = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)FLOAT4_INTEGERS));
    const int64_t size = step_bytes(p->type);
    for (int64_t step = 0; step < round_up(p->steps, p->group_steps); step++) {
        for (int64_t line = 0; line < size; line += 64)
            __builtin_prefetch((const void *)(p->fetch + step * size + line), 0, 2);
        FOR_UNROLLED (int i = 0; i < 2 * QUADS; i++) {
            uvec codes = step < p->steps ? load_quads(p->type, p->codes + step * size, i / 2, i % 2, 0) : (uvec){0};
            *bytes++ = p->type == FLOAT4 ? (uvec)_mm512_shuffle_epi8(float4, (__m512i)codes) : codes;
        }
    }
}

INLINE void add_group(const struct integer_product *p, int64_t group, int64_t first_row, const ivec dots[][2]) {
    const struct input_group *input = p->inputs + group * p->rows + first_row;
    for (int64_t r = 0; r < min_int(AMX_ROWS, p->rows - first_row); r++, input++) {
        FOR_UNROLLED (int panel = 0; panel < 2; panel++) {
            const int64_t at = group * STRIP + panel * PANEL;
            float *y = p->y + (first_row + r) * STRIP + panel * PANEL;
            const vec factor = load(p->scales + at) * input->scale;
            vec sum = _mm512_fmadd_ps(to_float(dots[r][panel] + input->start), factor, load(y));
            if (p->offsets) sum = _mm512_fmadd_ps(load(p->offsets + at), splat(input->total), sum);
            store(y, sum);
        }
    }
}

static void multiply_integers(const struct integer_product *p) {
    if (p->rows < FEWEST_INTEGER_ROWS) {
        avx512_vnni.multiply_integers(p);
        return;
    }
    uvec bytes[INTEGER_STEPS][QUADS][2];
    ivec dots[2][AMX_ROWS][2]; /* the tiles fill one while the other is scaled */
    const int64_t groups = divide_up(p->steps, p->group_steps);
    configure(AMX_ROWS, p->group_steps * PANEL);
    unpack_codes(p, (uvec *)bytes);
    if (!p->resume) memset(p->y, 0, p->rows * STRIP * sizeof *p->y);
    for (int64_t row = 0; row < p->rows; row += AMX_ROWS) {
        for (int64_t group = 0, step = 0; group < groups; group++, step += p->group_steps) {
            ZERO_TILE(0);
            ZERO_TILE(1);
            LOAD_TILE(2, p->x + (step / RUN_STEPS * p->rows + row) * RUN_DEPTH + step % RUN_STEPS * PANEL, RUN_DEPTH);
            LOAD_TILE(3, &bytes[step][0][0], 128);
            LOAD_TILE(4, &bytes[step][0][1], 128);
            ADD_INT8_PRODUCT(0, 2, 3);
            ADD_INT8_PRODUCT(1, 2, 4);
            if (group) add_group(p, group - 1, row, dots[(group - 1) % 2]);
            STORE_TILE(0, &dots[group % 2][0][0], 128);
            STORE_TILE(1, &dots[group % 2][0][1], 128);
        }
        add_group(p, groups - 1, row, dots[(groups - 1) % 2]);
    }
}

const struct dot_unit amx_bf16 = {.multiply_bfloat16 = multiply_bfloat16, .tile_rows = AMX_ROWS};
const struct dot_unit amx_int8 = {.multiply_integers = multiply_integers, .int8_zero = 128};

END_TARGET
#endif
