/* The latent cache, which is one plain row for each token, and `latent_attention`.
 *
 * Every head reads the same rows. So a vector's lanes are heads, a cached number is broadcast, and no sum or maximum
 * crosses lanes. A token's positions are cut into spans, each with a softmax of its own, and those are merged in
 * order. So its result is the same whether one thread takes them all or several share them. */

enum {
    LATENT_CHUNK = 32, /* rows that are widened to fp32 at a time */
    LATENT_SPAN = 512,
    LATENT_TILE = TILE_ROWS >= 8   ? 8
                  : TILE_ROWS >= 4 ? 4
                                   : 2,
};

INLINE char *latent_at(const struct latent_cache *cache, int64_t slot) {
    return cache->rows + (slot >> __builtin_ctzll(cache->stride)) * cache->width * element_bytes(cache->type);
}

INLINE void write_latent(enum type type, char *to, const float *x, int64_t size) {
    for (int64_t i = 0; i < size; i++) store_as(type, to + i * element_bytes(type), x[i], 1);
}

static void cache_latents_piece(const void *job, int64_t piece, struct workspace *workspace) {
    (void)workspace;
    const struct cache_latents_op *op = job;
    FOR_GROUPS_OF_PIECE (&op->x, piece) {
        if (op->slots[row] < 0 || ((int64_t)op->positions[row] + 1) % op->cache.rate) continue;
        char *to = latent_at(&op->cache, op->slots[row]);
        WITH_SLAB_TYPE(op->cache.type, write_latent, to, group_at(&op->x, row, group), op->x.size);
    }
}

static failure cache_latents(struct pool *pool, const struct cache_latents_op *op) {
    for (int64_t row = 0; row < op->x.count; row++)
        if (op->slots[row] >= op->cache.slots) return "cache_latents: a slot is outside the cache";
    return parallel_for(pool, cache_latents_piece, op, view_pieces(&op->x), 0);
}

/* The rows that a token sees: the last `recent` tokens up to its own, and then entries. A padding token sees none. */
struct latent_context {
    const int32_t *blocks, *selected; /* with no selection, the entries are the first ones */
    const struct latent_cache *recent_cache;
    const int32_t *recent_blocks;
    int64_t length, recent, count; /* `length` is its position + 1, and `count` all that it sees */
};

static failure list_contexts(const struct paged_batch *batch, const struct latent_cache *cache, int64_t tokens,
                             struct latent_context *contexts) {
    memset(contexts, 0, tokens * sizeof *contexts);
    for (int64_t s = 0; s < batch->sequences; s++) {
        const int64_t start = batch->query_starts[s], end = batch->query_starts[s + 1], length = batch->context_lens[s];
        if (start < 0 || end < start || end > tokens) return "a latent cache: query_starts do not fit the tokens";
        if (start == end) continue;
        if (length < end - start) return "a latent cache: a context is shorter than its queries";
        if (!in_range(batch->table_rows[s], batch->table_height) || length > batch->table_width * cache->block_size)
            return "a latent cache: a context is outside the block table";
        const int32_t *blocks = batch->block_table + batch->table_rows[s] * batch->table_width;
        for (int64_t i = 0; cache->rows && i * cache->block_size < length; i++)
            if (!in_range(blocks[i], cache->slots / cache->block_size)) return "a latent cache: a block is outside it";
        for (int64_t token = start, seen = length - (end - 1 - start); token < end; token++, seen++)
            contexts[token] =
                (struct latent_context){blocks, .length = seen, .count = cache->rows ? seen / cache->rate : 0};
    }
    return NULL;
}

/* After `list_contexts`. The blocks behind a window may have been freed, so those are not looked at. */
static failure list_recent_blocks(const struct latent_attention_op *op, struct latent_context *contexts) {
    const struct paged_batch *batch = &op->batch;
    const int64_t size = op->recent.block_size;
    for (int64_t s = 0; s < batch->sequences; s++) {
        const int64_t start = batch->query_starts[s], end = batch->query_starts[s + 1];
        if (start == end) continue;
        if (!in_range(op->recent_rows[s], batch->table_height)) return "recent tokens: a row is outside the table";
        const int32_t *blocks = batch->block_table + op->recent_rows[s] * batch->table_width;
        for (int64_t i = max_int(contexts[start].length - op->window, 0) / size; i * size < batch->context_lens[s]; i++)
            if (!in_range(blocks[i], op->recent.slots / size)) return "recent tokens: a block is outside the cache";
        for (int64_t token = start; token < end; token++) contexts[token].recent_blocks = blocks;
    }
    return NULL;
}

INLINE const char *context_row(const struct latent_cache *cache, const struct latent_context *context, int64_t index) {
    int64_t position = context->length - context->recent + index;
    const int32_t *blocks = context->blocks;
    if (index < context->recent) {
        cache = context->recent_cache;
        blocks = context->recent_blocks;
    } else {
        const int64_t entry = context->selected ? context->selected[index - context->recent] : index - context->recent;
        position = (entry + 1) * cache->rate - 1;
    }
    const int64_t block = blocks[position >> __builtin_ctzll(cache->block_size)];
    return latent_at(cache, block * cache->block_size + (position & (cache->block_size - 1)));
}

INLINE void widen_latent(enum type type, float *to, const char *from, const char *later, int64_t size) {
    for (int64_t i = 0; i < size; i += LANES) {
        const int64_t at = i * element_bytes(type);
        __builtin_prefetch(later + at, 0, 2);
        store(to + i, type == FLOAT32    ? load(from + at)
                      : type == BFLOAT16 ? (vec)(load_uint16(from + at) << 16)
                      : type == FLOAT16  ? load_float16(from + at)
                                         : load_float8(from + at) * FLOAT8_UNIT);
    }
}

/* Copies `count` rows from `first` on to [LATENT_CHUNK][width], with zeros up to a whole tile. */
static void widen_chunk(const struct latent_cache *cache, const struct latent_context *context, int64_t first,
                        int64_t count, float *rows) {
    for (int64_t r = 0; r < count; r++) {
        const char *later = context_row(cache, context, min_int(first + r + LATENT_CHUNK, context->count - 1));
        WITH_SLAB_TYPE(cache->type, widen_latent, rows + r * cache->width, context_row(cache, context, first + r),
                       later, cache->width);
    }
    memset(rows + count * cache->width, 0, (round_up(count, LATENT_TILE) - count) * cache->width * sizeof(float));
}

/* Copies PANEL heads of a token, from `first` on, to [size][PANEL]. Heads that do not exist are zeros. */
static void heads_to_lanes(float *to, const struct view *view, int64_t token, int64_t first, float scale) {
    for (int64_t lane = 0; lane < PANEL; lane++) {
        const float *from = first + lane < view->groups ? group_at(view, token, first + lane) : NULL;
        for (int64_t i = 0; i < view->size; i++) to[i * PANEL + lane] = from ? from[i] * scale : 0;
    }
}

/* y[r] = y[r] * kept + the sum over k of a[r * row_stride + k * depth_stride] * b[k], for LATENT_TILE rows. A row of
 * `y` or `b` is PANEL heads. Without `kept`, the sums start from zero. */
INLINE void latent_tile(float *y, const vec *kept, const float *a, int64_t row_stride, int64_t depth_stride,
                        const float *b, int64_t depth) {
    vec sums[LATENT_TILE][PARTS];
    FOR_UNROLLED (int r = 0; r < LATENT_TILE; r++) {
        FOR_UNROLLED (int part = 0; part < PARTS; part++)
            sums[r][part] = kept ? load(y + r * PANEL + part * LANES) * kept[part] : splat(0);
    }
    for (int64_t k = 0; k < depth; k++, a += depth_stride, b += PANEL) {
        FOR_UNROLLED (int r = 0; r < LATENT_TILE; r++) {
            FOR_UNROLLED (int part = 0; part < PARTS; part++)
                sums[r][part] = fmadd(splat(a[r * row_stride]), load(b + part * LANES), sums[r][part]);
        }
    }
    FOR_UNROLLED (int r = 0; r < LATENT_TILE; r++) {
        FOR_UNROLLED (int part = 0; part < PARTS; part++) store(y + r * PANEL + part * LANES, sums[r][part]);
    }
}

/* scores[r] = rows[r] . queries, for each of PANEL heads. */
static void score_chunk(float *scores, const float *rows, int64_t count, const float *queries, int64_t width) {
    for (int64_t r = 0; r < count; r += LATENT_TILE)
        latent_tile(scores + r * PANEL, NULL, rows + r * width, width, 1, queries, width);
}

/* An online softmax of PANEL heads. */
struct latent_state {
    vec max_scores[PARTS], totals[PARTS];
    float values[]; /* [value dims][PANEL] */
};

struct latent_plan {
    const struct latent_attention_op *op;
    const struct latent_context *contexts;
    int64_t panels, state_bytes;
    int64_t spans; /* of the longest context if threads share each token's, and otherwise 1 */
    char *states;  /* if they do: [tokens][panels][spans] */
};

static void clear_latent_state(const struct latent_plan *plan, struct latent_state *state) {
    memset(state, 0, plan->state_bytes);
    FOR_UNROLLED (int part = 0; part < PARTS; part++) state->max_scores[part] = splat(-FLT_MAX);
}

static void merge_latent_states(struct latent_state *into, const struct latent_state *next, int64_t size) {
    for (int part = 0; part < PARTS; part++) {
        vec highest = max_vec(into->max_scores[part], next->max_scores[part]);
        vec old = exp_of(into->max_scores[part] - highest), new = exp_of(next->max_scores[part] - highest);
        into->max_scores[part] = highest;
        into->totals[part] = fmadd(into->totals[part], old, next->totals[part] * new);
        for (int64_t at = part * LANES; at < size * PANEL; at += PANEL)
            store(into->values + at, fmadd(load(into->values + at), old, load(next->values + at) * new));
    }
}

static void attend_span(const struct latent_plan *plan, const struct latent_context *context, int64_t span,
                        const float *queries, float *rows, struct latent_state *state) {
    const int64_t width = plan->op->cache.width, end = min_int((span + 1) * LATENT_SPAN, context->count);
    float scores[LATENT_CHUNK * PANEL];
    clear_latent_state(plan, state);
    for (int64_t first = span * LATENT_SPAN; first < end; first += LATENT_CHUNK) {
        const int64_t count = min_int(LATENT_CHUNK, end - first);
        widen_chunk(&plan->op->cache, context, first, count, rows);
        score_chunk(scores, rows, count, queries, width);
        vec kept[PARTS];
        for (int part = 0; part < PARTS; part++) {
            float *own = scores + part * LANES;
            vec highest = state->max_scores[part];
            for (int64_t r = 0; r < count; r++) highest = max_vec(highest, load(own + r * PANEL));
            kept[part] = exp_of(state->max_scores[part] - highest);
            state->max_scores[part] = highest;
            state->totals[part] *= kept[part];
            for (int64_t r = 0; r < count; r++) {
                vec weights = exp_of(load(own + r * PANEL) - highest);
                store(own + r * PANEL, weights);
                state->totals[part] += weights;
            }
        }
        for (int64_t i = 0; i < plan->op->out.size; i += LATENT_TILE)
            latent_tile(state->values + i * PANEL, kept, rows + i, 1, width, scores, count);
    }
}

static void write_latent_result(const struct latent_attention_op *op, int64_t token, int64_t first,
                                const struct latent_state *state) {
    const struct view *out = &op->out;
    for (int64_t lane = 0; lane < min_int(PANEL, out->groups - first); lane++) {
        float total = state->totals[lane / LANES][lane % LANES],
              highest = state->max_scores[lane / LANES][lane % LANES];
        if (op->sinks) total += exp_of(min_vec(splat(88), splat(op->sinks[first + lane] - highest)))[0];
        const float factor = 1 / total;
        float *to = group_at(out, token, first + lane);
        for (int64_t i = 0; i < out->size; i++) to[i] = state->values[i * PANEL + lane] * factor;
    }
}

static void latent_piece(const void *job, int64_t piece, struct workspace *workspace) {
    const struct latent_plan *plan = job;
    const struct latent_attention_op *op = plan->op;
    const int64_t task = piece / plan->spans, token = task / plan->panels, first = task % plan->panels * PANEL;
    const struct latent_context *context = &plan->contexts[token];
    if (piece % plan->spans * LATENT_SPAN >= context->count) return;
    char *scratch = workspace->scratch;
    struct latent_state *merged = (void *)scratch, *latest = (void *)(scratch + plan->state_bytes);
    float *queries = (float *)(scratch + 2 * plan->state_bytes), *rows = queries + op->cache.width * PANEL;
    if (workspace->scratch_tag != task) {
        heads_to_lanes(queries, &op->queries, token, first, op->scale);
        heads_to_lanes(queries + op->queries.size * PANEL, &op->rope_queries, token, first, op->scale);
    }
    workspace->scratch_tag = task;
    if (plan->states) {
        attend_span(plan, context, piece % plan->spans, queries, rows,
                    (void *)(plan->states + piece * plan->state_bytes));
        return;
    }
    clear_latent_state(plan, merged);
    for (int64_t span = 0; span * LATENT_SPAN < context->count; span++) {
        attend_span(plan, context, span, queries, rows, latest);
        merge_latent_states(merged, latest, op->out.size);
    }
    write_latent_result(op, token, first, merged);
}

static void merge_latent_task(const void *job, int64_t task, struct workspace *workspace) {
    const struct latent_plan *plan = job;
    const int64_t token = task / plan->panels, count = plan->contexts[token].count;
    clear_latent_state(plan, workspace->scratch);
    for (int64_t span = 0; span * LATENT_SPAN < count; span++) {
        const void *state = plan->states + (task * plan->spans + span) * plan->state_bytes;
        merge_latent_states(workspace->scratch, state, plan->op->out.size);
    }
    if (count) write_latent_result(plan->op, token, task % plan->panels * PANEL, workspace->scratch);
}

static failure latent_attention(struct pool *pool, const struct latent_attention_op *op) {
    const int64_t tokens = op->out.count;
    struct latent_context *contexts = pool_buffer(pool, TOKENS_BUFFER, tokens * sizeof *contexts);
    failure failed = contexts ? list_contexts(&op->batch, &op->cache, tokens, contexts) : OUT_OF_MEMORY;
    if (!failed && op->window) failed = list_recent_blocks(op, contexts);
    if (failed) return failed;
    int64_t longest = 0;
    for (int64_t token = 0; token < tokens; token++) {
        struct latent_context *context = &contexts[token];
        if (op->selected) {
            const int64_t visible = context->count;
            context->selected = op->selected + token * op->top_k;
            context->count = min_int(visible, op->top_k);
            for (int64_t i = 0; i < context->count; i++)
                if (!in_range(context->selected[i], visible))
                    return "latent_attention: a selected position is not visible";
        }
        context->recent_cache = &op->recent;
        context->count += context->recent = min_int(op->window, context->length);
        longest = max_int(longest, context->count);
    }

    const int64_t state_bytes = sizeof(struct latent_state) + op->out.size * PANEL * sizeof(float);
    struct latent_plan plan = {op, contexts, divide_up(op->out.groups, PANEL), state_bytes, .spans = 1};
    const int64_t tasks = tokens * plan.panels;
    if (pool_threads(pool) > 1 && tasks < 4 * pool_threads(pool) && longest > LATENT_SPAN) {
        plan.spans = divide_up(longest, LATENT_SPAN);
        if (!(plan.states = pool_buffer(pool, STATES_BUFFER, tasks * plan.spans * state_bytes))) return OUT_OF_MEMORY;
    }
    const size_t scratch = 2 * state_bytes + (PANEL + LATENT_CHUNK) * op->cache.width * sizeof(float);
    failed = parallel_for(pool, latent_piece, &plan, tasks * plan.spans, scratch);
    return failed || !plan.states ? failed : parallel_for(pool, merge_latent_task, &plan, tasks, state_bytes);
}
