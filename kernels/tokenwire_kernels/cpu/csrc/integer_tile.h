/* The inner loop of integer arithmetic: `struct integer_product` says what it computes.
 *
 * A dot_*.c defines LANES, INTEGER_ROWS (up to 6) and the functions declared here. */
#include "lanes.h"
#include "sizes.h"
#include "quads.h"

INLINE vec fmadd(vec a, vec b, vec c);
INLINE uvec look_up_bytes(const uint8_t table[16], uvec indices);
/* Adds to each lane the product of its quad of codes with one quad of a row's PANEL inputs. */
INLINE ivec add_quad_product(enum type type, ivec sum, uvec codes, const int8_t *x, int quad);

INLINE uvec load_factors(enum type type, const char *step, int quad, int panel, int part) {
    uvec codes = load_quads(type, step, quad, panel, part);
    return type == FLOAT4 ? look_up_bytes(FLOAT4_INTEGERS, codes) : codes;
}

/* Prefetches `pace` bytes for each step that is multiplied. */
struct fetch_ahead {
    uintptr_t at, goal;
    int64_t pace;
};

INLINE void fetch_for_step(struct fetch_ahead *fetch) {
    fetch->goal += fetch->pace;
    FOR_ROLLED (; fetch->at < fetch->goal; fetch->at += 64) __builtin_prefetch((const void *)fetch->at, 0, 2);
}

/* LANES columns of each panel. Its first two arguments must be constants. */
INLINE void integer_tile(enum type type, int rows, const struct integer_product *p, int64_t first_row, int part,
                         struct fetch_ahead *shared_fetch) {
    if (rows > INTEGER_ROWS) return;
    float *y = p->y + first_row * STRIP + part * LANES;
    vec sums[INTEGER_ROWS][2];
    FOR_UNROLLED (int i = 0; i < 2 * rows; i++) sums[i / 2][i % 2] = p->resume ? load(y + i * PANEL) : splat(0);

    struct fetch_ahead fetch = *shared_fetch;
    const char *codes = p->codes;
    const struct input_group *inputs = p->inputs + first_row;
    for (uint64_t step = 0, at = part * LANES; step < (uint64_t)p->steps; at += STRIP, inputs += p->rows) {
        const int8_t *x = p->x + (step / RUN_STEPS * p->rows + first_row) * RUN_DEPTH + step % RUN_STEPS * PANEL;
        const uint64_t end = min_int(step + p->group_steps, p->steps);
        ivec dots[INTEGER_ROWS][2];
        FOR_UNROLLED (int r = 0; r < rows; r++) dots[r][0] = dots[r][1] = inputs[r].start + (ivec){0};
        do {
            fetch_for_step(&fetch);
            FOR_UNROLLED (int quad = 0; quad < QUADS; quad++) {
                const uvec left = load_factors(type, codes, quad, 0, part);
                const uvec right = load_factors(type, codes, quad, 1, part);
                FOR_UNROLLED (int r = 0; r < rows; r++) {
                    dots[r][0] = add_quad_product(type, dots[r][0], left, x + r * RUN_DEPTH, quad);
                    dots[r][1] = add_quad_product(type, dots[r][1], right, x + r * RUN_DEPTH, quad);
                }
            }
            codes += step_bytes(type);
            x += PANEL;
        } while (++step < end);

        FOR_UNROLLED (int i = 0; i < 2 * rows; i++) {
            vec factor = load(p->scales + at + i % 2 * PANEL) * inputs[i / 2].scale;
            sums[i / 2][i % 2] = fmadd(to_float(dots[i / 2][i % 2]), factor, sums[i / 2][i % 2]);
        }
        if (!p->offsets) continue;
        FOR_UNROLLED (int i = 0; i < 2 * rows; i++) {
            vec offset = load(p->offsets + at + i % 2 * PANEL);
            sums[i / 2][i % 2] = fmadd(offset, splat(inputs[i / 2].total), sums[i / 2][i % 2]);
        }
    }
    *shared_fetch = fetch;
    FOR_UNROLLED (int i = 0; i < 2 * rows; i++) store(y + i * PANEL, sums[i / 2][i % 2]);
}

/* A function for each type and number of rows, so that both are constants in it. */
typedef void integer_tile_fn(const struct integer_product *p, int64_t first_row, int part, struct fetch_ahead *fetch);
#define EACH_HEIGHT(f, type) f(type, 1) f(type, 2) f(type, 3) f(type, 4) f(type, 5) f(type, 6)
#define EACH_SHAPE(f)                                                                                                  \
    EACH_HEIGHT(f, INT8) EACH_HEIGHT(f, FLOAT4) EACH_HEIGHT(f, UINT4) EACH_HEIGHT(f, UINT5) EACH_HEIGHT(f, UINT6)
#define DEFINE(type, rows)                                                                                             \
    static void tile_##type##_##rows(const struct integer_product *p, int64_t row, int part, struct fetch_ahead *f) {  \
        integer_tile(type, rows, p, row, part, f);                                                                     \
    }
#define LIST(type, rows) [type][rows - 1] = tile_##type##_##rows,
EACH_SHAPE(DEFINE)
static integer_tile_fn *const INTEGER_TILES[][6] = {EACH_SHAPE(LIST)};

static void multiply_integers(const struct integer_product *p) {
    const int64_t tiles = divide_up(p->rows, INTEGER_ROWS);
    struct fetch_ahead fetch = {p->fetch, p->fetch, divide_up(step_bytes(p->type), tiles * PARTS)};
    for (int64_t t = 0, row = 0; t < tiles; t++) {
        const int64_t height = split_point(p->rows, tiles, t + 1) - row;
        for (int part = 0; part < PARTS; part++) INTEGER_TILES[p->type][height - 1](p, row, part, &fetch);
        row += height;
    }
}
