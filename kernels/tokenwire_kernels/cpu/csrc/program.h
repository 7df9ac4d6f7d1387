/* A program is a list of ops, each a header and one of these structs; program.py writes them.
 *
 * Every field takes eight bytes, so there is no padding. Python has checked the shapes. Indices that
 * come from tensors change between replays, so the ops check those themselves. */
#ifndef PROGRAM_H
#define PROGRAM_H

#include <assert.h>
#include <float.h>
#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "pool.h"

static_assert(sizeof(void *) == 8, "the CPU kernels need a 64-bit machine");
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the CPU kernels need a little-endian machine");

enum {
    PANEL = 16,        /* columns in a panel, and the depth of a slab: see panels.h */
    STRIP = 2 * PANEL, /* columns that a matrix keeps together */
    GROUP = 64,        /* int8 weights that share a scale, as in quantize.py */
};

/* FLOAT8 is E4M3 and FLOAT4 is E2M1. Only scale tables have the last two types. */
enum type { FLOAT32, BFLOAT16, FLOAT16, INT8, FLOAT8, FLOAT4, UINT4, UINT5, UINT6, UINT8, E8M0 };
enum scoring { BY_SOFTMAX, BY_SIGMOID, BY_SQRT_SOFTPLUS };
/* CLAMPED is the two halves of gpt-oss's gated activation, and LIMITED those of DeepSeek V4's. */
enum activation {
    IDENTITY,
    SILU,
    GELU_TANH,
    RELU_SQUARED,
    SIGMOID,
    CLAMPED_GATE,
    CLAMPED_UP,
    GELU,
    LIMITED_GATE,
    LIMITED_UP
};
// clang-format off
enum kind {
    PACK, EMBED, GATHER, NORM, LINEAR, EXPERTS, ROPE, ATTENTION, ADJUST, MASK, LOG_SOFTMAX, SAMPLE,
    NORM_GROUPS, MULTIPLY_ADD, ROTATE, LINEAR_BY_HEAD, ROUTE,
    CACHE_LATENTS, SELECT_TOKENS, LATENT_ATTENTION, CAUSAL_CONV, RECURRENCE, COMPRESS, STREAM_WEIGHTS,
};
// clang-format on

struct header {
    int64_t kind, size;
};

struct table {
    const char *data; /* NULL for none */
    int64_t type;
};

/* How a matrix's inputs lie among its groups. With activation order, a group's inputs are not neighbours. */
enum input_order {
    SORTED,
    SHUFFLED, /* `groups` is not sorted, and each matrix of a stack has its own */
    PERMUTED, /* the columns were sorted for an integer unit: `groups` is followed by each matrix's input for each */
};

/* How a quantized matrix's codes become weights: see weight.py and quantized.h. */
struct scaling {
    const int32_t *groups; /* each input's group, padded to whole steps; NULL if the matrix has no tables */
    int64_t input_order;
    int64_t group_count, super_count, groups_per_super;
    double zero_point; /* where there is no table of them */
    struct table scales, super_scales, minimums, super_minimums, zero_points;
};

struct matrix {
    char *data;
    float *scale;                               /* of int8 that `pack` made from floats */
    const float *bias;                          /* [count][columns] */
    int64_t type, columns, depth, gated, count; /* `count` matrices of [columns, depth], or 0 for none */
    int64_t unit;                               /* of dot.h, or 0 for fp32 arithmetic */
    int64_t input_group;                        /* for an integer unit, the inputs that share a scale */
    struct scaling scaling;
};

/* For a stack of experts, `a` and `b` are [adapters][experts]. */
struct matrix_with_lora {
    struct matrix base, a, b;
};

struct norm {
    const float *weight, *bias; /* no weight, no norm */
    int64_t center;
    double eps;
};

/* Rows of fp32, `stride` floats apart. */
struct rows {
    float *data;
    int64_t count, size, stride;
};

/* A view of fp32, [count][groups][size], with its strides in floats. `step` is 1, or 0 if a group is one number. */
struct view {
    float *data; /* NULL for none */
    int64_t count, groups, size, row_stride, group_stride, step;
};

struct pack_op {
    struct matrix matrix;
    const char *source;
    int64_t type, matrix_stride, column_stride, depth_stride; /* of the source, in elements; codes are bytes */
};

struct embed_op {
    struct rows out;
    struct matrix table;
    const int32_t *ids;
    double scale;
};

struct gather_op {
    struct rows out, x;
    const int32_t *rows;
};

struct norm_op {
    struct rows out;
    struct norm norm;
    const float *x;
    float *residual;
};

struct norm_groups_op {
    struct view out, x, weight;
    double eps;
};

struct multiply_add_op {
    struct view out, x, gate, addend;
    int64_t activation;
};

struct rotate_op {
    struct view x;
    struct rows table;
    const int32_t *positions;
    int64_t interleaved;
};

struct linear_op {
    struct rows out;
    struct matrix_with_lora matrix;
    const float *x;
    const int32_t *adapters;
    int64_t activation;
    int64_t times_out; /* multiply by what `out` holds: a gate, computed by the op before */
    double soft_cap;
};

struct linear_by_head_op {
    struct rows out; /* a row for each token and head */
    struct matrix_with_lora stack;
    const float *x;
    const int32_t *adapters;
};

struct route_op {
    struct rows logits;
    int32_t *chosen;
    float *weights;
    const float *bias, *expert_scales, *preset;
    int64_t top_k, scoring, normalize, groups, top_groups;
    double scale;
};

struct experts_op {
    struct rows out;
    struct matrix_with_lora gate_up, up, down; /* if there is an `up`, `gate_up` is only the gate */
    const float *x, *weights;                  /* with no weights, each is 1 */
    const int32_t *chosen, *adapters;
    int64_t top_k, activation;
};

/* What `rope_and_cache` and `attention` have in common. */
struct attention_layer {
    struct rows qkv;
    char *keys, *values;
    int64_t type, slots, block_size;
    int64_t heads, kv_heads, head_dim;
    double k_scale, v_scale; /* used only if the type is FLOAT8 */
};

struct rope_op {
    struct attention_layer layer;
    struct norm q_norm, k_norm;
    struct rows table;
    const int32_t *positions, *slots;
    int64_t interleaved;
};

struct attention_op {
    struct attention_layer layer;
    float *out;
    const int32_t *query_starts, *context_lens, *table_rows, *block_table;
    int64_t sequences, table_height, table_width, window;
    double scale, soft_cap;
    const float *sinks;
    int64_t chunked;
    const int32_t *visible_ends; /* NULL if attention is causal */
    const float *position_bias;  /* [heads][2 * bias_reach], or NULL */
    int64_t bias_reach;
    int64_t unit; /* of dot.h, for a bf16 cache; or 0 */
};

struct latent_cache {
    char *rows; /* NULL for none */
    int64_t type, slots, width, block_size, rate, stride;
};

struct paged_batch {
    const int32_t *query_starts, *context_lens, *table_rows, *block_table;
    int64_t sequences, table_height, table_width;
};

struct cache_latents_op {
    struct latent_cache cache;
    struct view x;
    const int32_t *slots, *positions;
};

struct select_tokens_op {
    struct latent_cache cache;
    struct paged_batch batch;
    struct view queries, weights;
    int32_t *selected;
    int64_t top_k;
};

struct latent_attention_op {
    struct latent_cache cache, recent;
    struct paged_batch batch;
    struct view out, queries, rope_queries;
    const int32_t *selected; /* NULL if a token sees every position up to its own */
    const float *sinks;
    const int32_t *recent_rows; /* each sequence's row of the block table, for `recent` */
    int64_t top_k, window;
    double scale;
};

struct recurrent_batch {
    float *states;
    const int32_t *query_starts, *sources, *targets;
    int64_t slots, sequences;
};

struct causal_conv_op {
    struct recurrent_batch batch;
    struct view out, x;
    const float *weight, *bias;
};

struct recurrence_op {
    struct recurrent_batch batch;
    struct view out, queries, keys, values, gates;
    const float *a_log, *dt_bias, *skip; /* with no `skip`, it is Gated DeltaNet */
    double dt_min, dt_max;
};

struct compress_op {
    struct recurrent_batch batch;
    struct view out, x;
    struct rows bias;
    const int32_t *positions;
};

struct stream_weights_op {
    struct rows x;
    const float *scales, *bias;
    int64_t streams, rounds;
    double eps;
};

struct adjust_op {
    struct rows logits;
    const int32_t *rows, *ids;
    const float *penalty, *offset;
    int64_t count;
};

struct mask_op {
    struct rows logits;
    const int32_t *rows;
    const uint32_t *bitmask;
    int64_t count, words;
};

struct log_softmax_op {
    struct rows logits;
    float *out;
};

struct sample_op {
    struct rows logits;
    int32_t *tokens;
    const float *temperature;
    const int32_t *top_k;
    const float *top_p, *min_p;
    const uint64_t *keys;
};

/* An op returns NULL, or OUT_OF_MEMORY, or a sentence on which index was out of range. */
typedef const char *failure;
extern const char OUT_OF_MEMORY[];

/* Each isa_*.c defines one of these from the same source. */
typedef failure run_fn(struct pool *pool, const char *program, size_t size);
run_fn run_avx512, run_avx2, run_neon, run_portable;

#endif
