/* Vectors of LANES 32-bit numbers, and what the compiler can do with them on any processor. */

#define INLINE static inline __attribute__((always_inline))
#if defined(__clang__)
#define FOR_UNROLLED(...) _Pragma("clang loop unroll(full)") for (__VA_ARGS__)
#define FOR_ROLLED(...) _Pragma("clang loop unroll(disable)") for (__VA_ARGS__)
#else
#define FOR_UNROLLED(...) _Pragma("GCC unroll 16") for (__VA_ARGS__)
#define FOR_ROLLED(...) _Pragma("GCC unroll 1") for (__VA_ARGS__)
#endif

enum { PARTS = PANEL / LANES }; /* vectors across a panel */

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));
typedef float unaligned_vec __attribute__((vector_size(LANES * 4), aligned(1), may_alias));

INLINE int64_t min_int(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max_int(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }
INLINE bool in_range(int64_t index, int64_t size) { return index >= 0 && index < size; }

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE int32_t word_at(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return word;
}

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec load(const void *from) { return *(const unaligned_vec *)from; }
INLINE void store(void *to, vec x) { *(unaligned_vec *)to = x; }
INLINE vec to_float(ivec x) { return __builtin_convertvector(x, vec); }
INLINE vec absolute(vec x) { return (vec)((uvec)x & 0x7FFFFFFF); }
INLINE vec blend(ivec where, vec yes, vec no) { return (vec)((where & (ivec)yes) | (~where & (ivec)no)); }

INLINE ivec lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ivec)load(numbers);
}

/* x[at] onwards, with `fill` in the lanes past x[size - 1]. */
INLINE vec load_at(const float *x, int64_t at, int64_t size, float fill) {
    if (__builtin_expect(at + LANES <= size, 1)) return load(x + at);
    float lanes[LANES];
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = at + lane < size ? x[at + lane] : fill;
    return load(lanes);
}

INLINE void store_at(float *x, int64_t at, int64_t size, vec value) {
    if (__builtin_expect(at + LANES <= size, 1)) {
        store(x + at, value);
    } else if (at < size) {
        float lanes[LANES];
        store(lanes, value);
        memcpy(x + at, lanes, (size - at) * sizeof(float));
    }
}

/* The sum of PANEL partial sums. */
INLINE float reduce_sum(const vec parts[PARTS]) {
    float sums[PANEL];
    memcpy(sums, parts, sizeof sums);
    FOR_UNROLLED (int i = 0; i < 8; i++) sums[i] += sums[i + 8];
    FOR_UNROLLED (int i = 0; i < 4; i++) sums[i] += sums[i + 4];
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

/* Where part `index` starts when `size` things are cut into `parts` nearly equal ones. */
INLINE int64_t split_point(int64_t size, int64_t parts, int64_t index) {
    return (uint32_t)(size * index) / (uint32_t)parts;
}
