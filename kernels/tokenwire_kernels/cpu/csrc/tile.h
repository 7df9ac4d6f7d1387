/* The one inner loop: a few rows of fp32 times one or two panels, with the sums in registers.
 *
 * Each sum takes its terms in order of depth, one multiply-add each, whatever the tile's shape and
 * wherever the depth is cut. This is what makes the matrix products batch-invariant. */

enum { TILE_ROWS = ACCUMULATORS / PARTS < 12 ? ACCUMULATORS / PARTS : 12 };

/* Keeps the compiler from holding loaded values in registers that the sums need. */
#define HIDE_FROM_OPTIMIZER(pointer) __asm__("" : "+r"(pointer))

/* Inline assembly, because with an intrinsic GCC moves a tile's sums from register to register until some spill. */
INLINE vec add_product(vec sum, vec a, vec b) {
#if defined(__x86_64__) && LANES >= 8
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return fmadd(a, b, sum);
#endif
}

/* Adds the terms at depth k (0 or 1), counted from the current pointers. */
INLINE void add_terms(enum type type, int rows, int width, vec sums[][2 * PARTS], const float *x, const char *left,
                      const char *right, const float *scales, float *kept, bool keep, int k) {
    /* Whichever of the two factors has fewer vectors stays in registers. */
    const int rows_by_column = rows < width ? rows : 0;
    vec weights[2 * PARTS];
    FOR_UNROLLED (int v = 0; v < width; v++) {
        weights[v] = load_slab(type, v < PARTS ? left : right, k, v % PARTS);
        if (type == INT8) weights[v] *= load(scales + v * LANES);
        if (keep) store(kept + (v / PARTS * PANEL + k) * PANEL + v % PARTS * LANES, weights[v]);
        FOR_UNROLLED (int r = 0; r < rows_by_column; r++)
            sums[r][v] = add_product(sums[r][v], splat(x[r * PANEL + k]), weights[v]);
    }
    FOR_UNROLLED (int r = rows_by_column; r < rows; r++) {
        vec input = splat(x[r * PANEL + k]);
        FOR_UNROLLED (int v = 0; v < width; v++) sums[r][v] = add_product(sums[r][v], input, weights[v]);
    }
}

/* Its first four arguments must be constants. With `keep` it fills `p->widened`. */
INLINE void tile(enum type type, int rows, int panels, bool keep, const struct product *p, int first_panel) {
    const int width = panels * PARTS, pair_bytes = 2 * PANEL * element_bytes(type);
    const int64_t y_row = p->y_row, y_panel = p->y_panel;
    float *y = p->y + first_panel * y_panel;
    vec sums[TILE_ROWS][2 * PARTS];
    if (p->resume) {
        FOR_UNROLLED (int r = 0; r < rows; r++) {
            FOR_UNROLLED (int v = 0; v < width; v++)
                sums[r][v] = load(y + r * y_row + v / PARTS * y_panel + v % PARTS * LANES);
        }
    } else {
        FOR_UNROLLED (int r = 0; r < rows; r++) {
            FOR_UNROLLED (int v = 0; v < width; v++) sums[r][v] = splat(0);
        }
    }

    struct prefetcher *prefetch = p->prefetch;
    uintptr_t fetch = prefetch->at;
    int64_t fetch_stride = divide_up(panels * pair_bytes * prefetch->pace, 256);
    for (int64_t step = 0; step < p->steps; step++) {
        const float *x = (const float *)p->x + step * rows * PANEL;
        const float *scales = type == INT8 ? p->scales + step / (GROUP / PANEL) * STRIP + first_panel * PANEL : NULL;
        const char *left = p->panels[first_panel] + p->offsets[step], *right = p->panels[1] + p->offsets[step];
        float *kept = keep ? p->widened + (2 * step + first_panel) * PANEL * PANEL : NULL;
        if (fetch >= prefetch->end) {
            fetch = start_next_run(prefetch, p->x);
            if (!prefetch->pace) fetch_stride = 0;
        }
        FOR_ROLLED (const float *end = x + PANEL; x < end; x += 2) {
            FOR_UNROLLED (int line = 0; line < panels * pair_bytes; line += 64)
                __builtin_prefetch((const void *)(fetch + line), 0, 2);
            fetch += fetch_stride;
            FOR_UNROLLED (int k = 0; k < 2; k++) {
                HIDE_FROM_OPTIMIZER(left);
                if (panels > 1) HIDE_FROM_OPTIMIZER(right);
                add_terms(type, rows, width, sums, x, left, right, scales, kept, keep, k);
            }
            if (keep) kept += 2 * PANEL;
            left += pair_bytes;
            right += pair_bytes;
        }
    }
    prefetch->at = fetch;

    FOR_UNROLLED (int r = 0; r < rows; r++) {
        FOR_UNROLLED (int v = 0; v < width; v++)
            store(y + r * y_row + v / PARTS * y_panel + v % PARTS * LANES, sums[r][v]);
    }
}

INLINE void tiles(enum type type, int rows, int panels, const struct product *p) {
    if (rows > TILE_ROWS) return;
    /* A tile that is wider than it is tall keeps its inputs in registers too. */
    const int fit = rows * (2 * PARTS + (rows < 2 * PARTS)) <= ACCUMULATORS ? 2 : 1;
    if (type == INT8 && p->widened) {
        for (int panel = 0; panel < 2; panel += fit) tile(type, rows, fit, true, p, panel);
    } else if (fit == 2 && (panels == 2 || type == INT8)) {
        tile(type, rows, 2, false, p, 0);
    } else {
        for (int panel = 0; panel < panels; panel++) tile(type, rows, 1, false, p, panel);
    }
}

/* A function for each type and number of rows, so that both are constants in it. */
typedef void tiles_fn(int panels, const struct product *p);
#define EACH_ROW_COUNT(f, type)                                                                                        \
    f(type, 1) f(type, 2) f(type, 3) f(type, 4) f(type, 5) f(type, 6) f(type, 7) f(type, 8) f(type, 9) f(type, 10)     \
        f(type, 11) f(type, 12)
#define EACH_SHAPE(f)                                                                                                  \
    EACH_ROW_COUNT(f, FLOAT32)                                                                                         \
    EACH_ROW_COUNT(f, BFLOAT16) EACH_ROW_COUNT(f, FLOAT16) EACH_ROW_COUNT(f, INT8) EACH_ROW_COUNT(f, FLOAT8)
#define DEFINE(type, rows)                                                                                             \
    static void tiles_##type##_##rows(int panels, const struct product *p) { tiles(type, rows, panels, p); }
#define LIST(type, rows) [type][rows - 1] = tiles_##type##_##rows,
EACH_SHAPE(DEFINE)
static tiles_fn *const TILES[][12] = {EACH_SHAPE(LIST)};

/* For 1 to TILE_ROWS rows and 1 or 2 panels; always 2 of int8. */
INLINE void multiply(enum type type, int64_t rows, int panels, const struct product *p) {
    TILES[type][rows - 1](panels, p);
}
