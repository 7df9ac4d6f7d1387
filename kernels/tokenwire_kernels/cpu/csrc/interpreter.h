/* Every kernel, in the order that they build on each other, and the loop that runs a program. */

#include "functions.h"
#include "panels.h"
#include "tile.h"
#include "quantized.h"
#include "quads.h"
#include "integer.h"

#include "pack.h"
#include "bands.h"
#include "matmul.h"
#include "linear.h"
#include "experts.h"

#include "norm.h"
#include "cache.h"
#include "chunk.h"
#include "tasks.h"
#include "attention.h"

#include "views.h"
#include "latent.h"
#include "indexer.h"
#include "recurrent.h"
#include "streams.h"

#include "logits.h"
#include "sample.h"

static const char MALFORMED[] = "the CPU kernels' extension does not match its Python side: install tokenwire again";

static failure run_op(struct pool *pool, struct header header, const char *fields) {
#define OP(kind, name)                                                                                                 \
    case kind: {                                                                                                       \
        struct name##_op op;                                                                                           \
        if (header.size != sizeof op) return MALFORMED;                                                                \
        memcpy(&op, fields, sizeof op);                                                                                \
        return name(pool, &op);                                                                                        \
    }
    switch (header.kind) {
        OP(PACK, pack)
        OP(EMBED, embed)
        OP(GATHER, gather)
        OP(NORM, norm)
        OP(LINEAR, linear)
        OP(EXPERTS, experts)
        OP(ROPE, rope)
        OP(ATTENTION, attention)
        OP(ADJUST, adjust)
        OP(MASK, mask)
        OP(LOG_SOFTMAX, log_softmax)
        OP(SAMPLE, sample)
        OP(NORM_GROUPS, norm_groups)
        OP(MULTIPLY_ADD, multiply_add)
        OP(ROTATE, rotate)
        OP(LINEAR_BY_HEAD, linear_by_head)
        OP(ROUTE, route)
        OP(CACHE_LATENTS, cache_latents)
        OP(SELECT_TOKENS, select_tokens)
        OP(LATENT_ATTENTION, latent_attention)
        OP(CAUSAL_CONV, causal_conv)
        OP(RECURRENCE, recurrence)
        OP(COMPRESS, compress)
        OP(STREAM_WEIGHTS, stream_weights)
    }
    return MALFORMED;
}

failure RUN(struct pool *pool, const char *program, size_t size) {
    for (const char *end = program + size; program < end;) {
        struct header header;
        if ((size_t)(end - program) < sizeof header) return MALFORMED;
        memcpy(&header, program, sizeof header);
        program += sizeof header;
        failure failed = in_range(header.size, end - program + 1) ? run_op(pool, header, program) : MALFORMED;
        if (failed) return failed;
        program += header.size;
    }
    return NULL;
}
