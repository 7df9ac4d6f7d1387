/* `select_tokens`: scores a token's positions span by span, as latent.h would, and then keeps the best. */

enum { MAX_INDEX_SCORES = 1 << 22 }; /* held at a time, unless one token has more */

struct index_plan {
    const struct select_tokens_op *op;
    const struct latent_context *contexts;
    int64_t first_token, spans;
    uint32_t *ranks; /* [tokens][spans * LATENT_SPAN]: scores, as integers that sort as they do */
};

INLINE uint32_t rank_of(float score) {
    const uint32_t bits = bits_of(score + 0.0f); /* no -0 */
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

static void score_span(const void *job, int64_t piece, struct workspace *workspace) {
    const struct index_plan *plan = job;
    const struct select_tokens_op *op = plan->op;
    const int64_t token = plan->first_token + piece / plan->spans, start = piece % plan->spans * LATENT_SPAN;
    const struct latent_context *context = &plan->contexts[token];
    if (context->count <= op->top_k || start >= context->count) return;
    const int64_t width = op->cache.width, heads = round_up(op->queries.groups, PANEL);
    float *queries = workspace->scratch, *rows = queries + heads * width, scores[LATENT_CHUNK * PANEL];
    for (int64_t head = 0; workspace->scratch_tag != token && head < heads; head += PANEL)
        heads_to_lanes(queries + head * width, &op->queries, token, head, 1);
    workspace->scratch_tag = token;

    for (int64_t first = start; first < min_int(start + LATENT_SPAN, context->count); first += LATENT_CHUNK) {
        const int64_t count = min_int(LATENT_CHUNK, context->count - first);
        vec sums[LATENT_CHUNK][PARTS] = {0};
        widen_chunk(&op->cache, context, first, count, rows);
        for (int64_t head = 0; head < heads; head += PANEL) {
            score_chunk(scores, rows, count, queries + head * width, width);
            for (int part = 0; part < PARTS; part++) {
                vec weights = load_at(group_at(&op->weights, token, 0), head + part * LANES, op->weights.size, 0);
                for (int64_t r = 0; r < count; r++)
                    sums[r][part] =
                        fmadd(max_vec(load(scores + r * PANEL + part * LANES), splat(0)), weights, sums[r][part]);
            }
        }
        for (int64_t r = 0; r < count; r++)
            plan->ranks[piece * LATENT_SPAN + first - start + r] = rank_of(reduce_sum(sums[r]));
    }
}

static void select_positions(const void *job, int64_t piece, struct workspace *workspace) {
    (void)workspace;
    const struct index_plan *plan = job;
    const int64_t token = plan->first_token + piece, count = plan->contexts[token].count, top_k = plan->op->top_k;
    int32_t *selected = plan->op->selected + token * top_k;
    if (count <= top_k) {
        for (int64_t position = 0; position < count; position++) selected[position] = position;
        return;
    }
    /* Finds the top_k-th rank a byte at a time. `ties` ends as the number of positions to keep with just that rank. */
    const uint32_t *ranks = plan->ranks + piece * plan->spans * LATENT_SPAN;
    uint64_t cutoff = 0;
    int64_t ties = top_k;
    for (int shift = 24; shift >= 0; shift -= 8) {
        int32_t counts[256] = {0}, byte = 255;
        for (int64_t position = 0; position < count; position++)
            counts[ranks[position] >> shift & 255] += (uint64_t)ranks[position] >> (shift + 8) == cutoff;
        for (; counts[byte] < ties; byte--) ties -= counts[byte];
        cutoff = cutoff << 8 | byte;
    }
    for (int64_t position = 0; position < count; position++)
        if (ranks[position] > cutoff || (ranks[position] == cutoff && ties-- > 0)) *selected++ = position;
}

static failure select_tokens(struct pool *pool, const struct select_tokens_op *op) {
    const int64_t tokens = op->queries.count;
    struct latent_context *contexts = pool_buffer(pool, TOKENS_BUFFER, tokens * sizeof *contexts);
    failure failed = contexts ? list_contexts(&op->batch, &op->cache, tokens, contexts) : OUT_OF_MEMORY;
    if (failed) return failed;
    struct index_plan plan = {op, contexts, .spans = 1};
    for (int64_t token = 0; token < tokens; token++)
        plan.spans = max_int(plan.spans, divide_up(contexts[token].count, LATENT_SPAN));
    const int64_t at_once = max_int(1, min_int(tokens, MAX_INDEX_SCORES / (plan.spans * LATENT_SPAN)));
    plan.ranks = pool_buffer(pool, STATES_BUFFER, at_once * plan.spans * LATENT_SPAN * sizeof *plan.ranks);
    if (!plan.ranks) return OUT_OF_MEMORY;
    const size_t scratch = (round_up(op->queries.groups, PANEL) + LATENT_CHUNK) * op->cache.width * sizeof(float);
    for (; !failed && plan.first_token < tokens; plan.first_token += at_once) {
        const int64_t count = min_int(at_once, tokens - plan.first_token);
        failed = parallel_for(pool, score_span, &plan, count * plan.spans, scratch);
        if (!failed) failed = parallel_for(pool, select_positions, &plan, count, 0);
    }
    return failed;
}
