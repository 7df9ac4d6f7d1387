/* The inner loop of bf16 arithmetic: tile.h's, with two depths in each instruction.
 *
 * A dot_*.c defines LANES, BFLOAT16_ROWS (up to 12), BFLOAT16_PANELS (the most in a tile) and `add_pair_product`. */
#include "lanes.h"

enum { STREAMING_ROWS = 4 };

/* Adds to each lane the product of its pair of weights with one pair of a row's PANEL inputs. */
INLINE vec add_pair_product(vec sum, vec weights, const uint16_t *x, int pair);

/* Its first two arguments must be constants. */
INLINE void bfloat16_tile(int rows, int panels, const struct product *p, int first_panel) {
    const int width = panels * PARTS;
    const int64_t y_row = p->y_row, y_panel = p->y_panel;
    float *y = p->y + first_panel * y_panel;
    vec sums[BFLOAT16_ROWS][2 * PARTS];
    FOR_UNROLLED (int r = 0; r < rows; r++) {
        FOR_UNROLLED (int v = 0; v < width; v++) sums[r][v] = splat(0);
    }
    if (p->resume) {
        FOR_UNROLLED (int r = 0; r < rows; r++) {
            FOR_UNROLLED (int v = 0; v < width; v++)
                sums[r][v] = load(y + r * y_row + v / PARTS * y_panel + v % PARTS * LANES);
        }
    }

    struct prefetcher *prefetch = p->prefetch;
    uintptr_t fetch = prefetch->at;
    const uint16_t *x = p->x;
    for (int64_t step = 0; step < p->steps; step++, x += rows * PANEL) {
        const char *slabs[] = {p->panels[first_panel] + p->offsets[step], p->panels[1] + p->offsets[step]};
        if (fetch >= prefetch->end) fetch = start_next_run(prefetch, p->x);
        /* A few rows wait for memory. They read slab after slab, since the processor's own prefetcher expects that. */
        const int together = rows <= STREAMING_ROWS ? PARTS : width;
        const int64_t fetch_stride = divide_up(together / PARTS * prefetch->pace, 4);
        FOR_UNROLLED (int first = 0; first < width; first += together) {
            FOR_ROLLED (int pair = 0; pair < PANEL / 2; pair++, fetch += fetch_stride) {
                vec weights[2 * PARTS];
                FOR_UNROLLED (int line = 0; line < together / PARTS; line++)
                    __builtin_prefetch((const void *)(fetch + 64 * line), 0, 2);
                FOR_UNROLLED (int v = first; v < first + together; v++)
                    weights[v] = load(slabs[v / PARTS] + 4 * (pair * PANEL + v % PARTS * LANES));
                FOR_UNROLLED (int r = 0; r < rows; r++) {
                    FOR_UNROLLED (int v = first; v < first + together; v++)
                        sums[r][v] = add_pair_product(sums[r][v], weights[v], x + r * PANEL, pair);
                }
            }
        }
    }
    prefetch->at = fetch;

    FOR_UNROLLED (int r = 0; r < rows; r++) {
        FOR_UNROLLED (int v = 0; v < width; v++)
            store(y + r * y_row + v / PARTS * y_panel + v % PARTS * LANES, sums[r][v]);
    }
}

INLINE void bfloat16_tiles(int rows, int panels, const struct product *p) {
    if (rows > BFLOAT16_ROWS) return;
    if (BFLOAT16_PANELS == 2 && panels == 2) {
        bfloat16_tile(rows, 2, p, 0);
    } else {
        for (int panel = 0; panel < panels; panel++) bfloat16_tile(rows, 1, p, panel);
    }
}

#define EACH_HEIGHT(f) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11) f(12)
#define DEFINE(rows)                                                                                                   \
    static void tiles_##rows(int panels, const struct product *p) { bfloat16_tiles(rows, panels, p); }
#define LIST(rows) tiles_##rows,
EACH_HEIGHT(DEFINE)

static void multiply_bfloat16(int64_t rows, int panels, const struct product *p) {
    static void (*const by_height[])(int, const struct product *) = {EACH_HEIGHT(LIST)};
    by_height[rows - 1](panels, p);
}
