/* The ops with recurrent state: `causal_conv`, `recurrence` and `compress`. All go token by token, in prefill too, so a
 * result never depends on where a step ends. A piece of work is some columns of one sequence's state. */

enum { CONV_TAPS = 4, CONV_CHANNELS = 1024, MAX_STATE_VECTORS = 4 };

static failure check_states(const struct recurrent_batch *batch, int64_t tokens) {
    for (int64_t s = 0; s < batch->sequences; s++) {
        const int64_t start = batch->query_starts[s], end = batch->query_starts[s + 1];
        if (start < 0 || end < start || end > tokens) return "recurrent state: query_starts do not fit the tokens";
        if (batch->sources[s] >= batch->slots) return "recurrent state: a source slot does not exist";
    }
    for (int64_t token = 0; token < tokens; token++)
        if (batch->targets[token] >= batch->slots) return "recurrent state: a target slot does not exist";
    return NULL;
}

static void conv_piece(const void *job, int64_t piece, struct workspace *workspace) {
    const struct causal_conv_op *op = job;
    const struct recurrent_batch *batch = &op->batch;
    const int64_t channels = op->out.size, blocks = divide_up(channels, CONV_CHANNELS), s = piece / blocks;
    const int64_t first = piece % blocks * CONV_CHANNELS, size = min_int(CONV_CHANNELS, channels - first);
    const int64_t slot_size = (CONV_TAPS - 1) * channels;
    float(*history)[CONV_CHANNELS] = memset(workspace->scratch, 0, (CONV_TAPS - 1) * sizeof *history);
    for (int tap = 0; batch->sources[s] >= 0 && tap < CONV_TAPS - 1; tap++)
        memcpy(history[tap], batch->states + batch->sources[s] * slot_size + tap * channels + first,
               size * sizeof(float));

    for (int64_t token = batch->query_starts[s]; token < batch->query_starts[s + 1]; token++) {
        const float *x = group_at(&op->x, token, 0) + first;
        float *out = group_at(&op->out, token, 0) + first;
        for (int64_t i = 0; i < size; i += LANES) {
            vec sum = op->bias ? load_at(op->bias + first, i, size, 0) : splat(0);
            FOR_UNROLLED (int tap = 0; tap < CONV_TAPS; tap++) {
                vec input = tap < CONV_TAPS - 1 ? load(history[tap] + i) : load_at(x, i, size, 0);
                sum = fmadd(load_at(op->weight + tap * channels + first, i, size, 0), input, sum);
                if (tap > 0) store(history[tap - 1] + i, input);
            }
            store_at(out, i, size, activate(sum, SILU));
        }
        for (int tap = 0; batch->targets[token] >= 0 && tap < CONV_TAPS - 1; tap++)
            memcpy(batch->states + batch->targets[token] * slot_size + tap * channels + first, history[tap],
                   size * sizeof(float));
    }
}

static failure causal_conv(struct pool *pool, const struct causal_conv_op *op) {
    failure failed = check_states(&op->batch, op->out.count);
    const int64_t pieces = op->batch.sequences * divide_up(op->out.size, CONV_CHANNELS);
    return failed ? failed
                  : parallel_for(pool, conv_piece, op, pieces, (CONV_TAPS - 1) * CONV_CHANNELS * sizeof(float));
}

/* A head's state is [strips][key_dim][the strip's columns]. A strip stays in L1 while a prompt goes through it. */
INLINE int strip_vectors(const struct recurrence_op *op) {
    return op->out.size % (MAX_STATE_VECTORS * LANES) ? 1 : MAX_STATE_VECTORS;
}

INLINE void scan_strip(int vectors, const struct recurrence_op *op, int64_t piece, float *scratch) {
    const struct recurrent_batch *batch = &op->batch;
    const int64_t heads = op->out.groups, depth = op->keys.size, width = vectors * LANES, strips = op->out.size / width;
    const int64_t s = piece / (heads * strips), head = piece / strips % heads, first = piece % strips * width;
    const int64_t key_head = head / (heads / op->keys.groups), slot_size = heads * depth * op->out.size;
    const float rate = exp_of(min_vec(splat(88), splat(op->a_log[head])))[0];
    float *states = batch->states + piece % (heads * strips) * depth * width;
    const float *from = batch->sources[s] >= 0 ? states + batch->sources[s] * slot_size
                                               : memset(scratch, 0, depth * width * sizeof(float));

    for (int64_t token = batch->query_starts[s]; token < batch->query_starts[s + 1]; token++) {
        const float *query = group_at(&op->queries, token, key_head), *key = group_at(&op->keys, token, key_head),
                    *value = group_at(&op->values, token, head) + first, *gates = group_at(&op->gates, token, 0);
        const vec dt =
            min_vec(splat(op->dt_max), max_vec(splat(op->dt_min), softplus_of(splat(gates[head] + op->dt_bias[head]))));
        const vec decay = exp_of(-rate * dt);
        vec update[MAX_STATE_VECTORS], sums[MAX_STATE_VECTORS] = {0};
        if (op->skip) {
            FOR_UNROLLED (int v = 0; v < vectors; v++) update[v] = load(value + v * LANES) * dt;
        } else {
            /* The key's length is divided out of the sum and of the update, and not out of the key itself. */
            const float unit = 1 / sqrtf(sum_of_squares(key, depth) + 1e-6f);
            const vec strength = times_sigmoid(splat(unit), splat(gates[heads + head]));
            vec recalled[MAX_STATE_VECTORS] = {0};
            for (int64_t k = 0; k < depth; k++) {
                FOR_UNROLLED (int v = 0; v < vectors; v++)
                    recalled[v] = fmadd(splat(key[k]), load(from + k * width + v * LANES), recalled[v]);
            }
            FOR_UNROLLED (int v = 0; v < vectors; v++)
                update[v] = (load(value + v * LANES) - recalled[v] * (decay * unit)) * strength;
        }
        float *to = batch->targets[token] >= 0 ? states + batch->targets[token] * slot_size : scratch;
        for (int64_t k = 0; k < depth; k++) {
            const vec key_k = splat(key[k]), query_k = splat(query[k]);
            FOR_UNROLLED (int v = 0; v < vectors; v++) {
                vec state = fmadd(key_k, update[v], load(from + k * width + v * LANES) * decay);
                store(to + k * width + v * LANES, state);
                sums[v] = fmadd(query_k, state, sums[v]);
            }
        }
        from = to;
        float *out = group_at(&op->out, token, head) + first;
        const float factor = op->skip ? op->skip[head] : 1 / sqrtf((sum_of_squares(query, depth) + 1e-6f) * depth);
        FOR_UNROLLED (int v = 0; v < vectors; v++)
            store(out + v * LANES,
                  op->skip ? fmadd(splat(factor), load(value + v * LANES), sums[v]) : sums[v] * factor);
    }
}

static void recurrence_piece(const void *job, int64_t piece, struct workspace *workspace) {
    if (strip_vectors(job) == 1) {
        scan_strip(1, job, piece, workspace->scratch);
    } else {
        scan_strip(MAX_STATE_VECTORS, job, piece, workspace->scratch);
    }
}

static failure recurrence(struct pool *pool, const struct recurrence_op *op) {
    failure failed = check_states(&op->batch, op->out.count);
    const int64_t width = strip_vectors(op) * LANES,
                  pieces = op->batch.sequences * op->out.groups * op->out.size / width;
    return failed ? failed : parallel_for(pool, recurrence_piece, op, pieces, op->keys.size * width * sizeof(float));
}

/* An online softmax of LANES channels. */
struct run {
    vec highest, total, values;
};

INLINE struct run with_token(struct run run, const float *x, const float *bias, int64_t width, int64_t at,
                             int64_t size) {
    vec score = load_at(x + width, at, size, 0) + load_at(bias, at, size, 0), highest = max_vec(run.highest, score);
    vec kept = exp_of(run.highest - highest), weight = exp_of(score - highest);
    return (struct run){highest, fmadd(run.total, kept, weight),
                        fmadd(run.values, kept, weight * load_at(x, at, size, 0))};
}

static void compress_piece(const void *job, int64_t piece, struct workspace *workspace) {
    (void)workspace;
    const struct compress_op *op = job;
    const struct recurrent_batch *batch = &op->batch;
    const int64_t size = op->out.size, width = op->bias.size, panels = divide_up(size, PANEL), s = piece / panels;
    const struct run empty = {splat(-1e30f), splat(0), splat(0)};
    for (int64_t at = piece % panels * PANEL; at < (piece % panels + 1) * PANEL; at += LANES) {
        struct run runs[2] = {empty, empty}; /* this one, and the next */
        for (int i = 0; batch->sources[s] >= 0 && i < 2; i++) {
            const float *from = batch->states + (batch->sources[s] * 2 + i) * 3 * size;
            runs[i] = (struct run){load_at(from, at, size, 0), load_at(from + size, at, size, 0),
                                   load_at(from + 2 * size, at, size, 0)};
        }
        for (int64_t token = batch->query_starts[s]; token < batch->query_starts[s + 1]; token++) {
            const int64_t place = (uint32_t)op->positions[token] % op->bias.count;
            const float *x = group_at(&op->x, token, 0), *bias = op->bias.data + place * op->bias.stride;
            if (place == 0) runs[0] = runs[1], runs[1] = empty;
            runs[0] = with_token(runs[0], x + width - size, bias + width - size, width, at, size);
            if (width > size) runs[1] = with_token(runs[1], x, bias, width, at, size);
            store_at(group_at(&op->out, token, 0), at, size, runs[0].values / runs[0].total);
            for (int i = 0; batch->targets[token] >= 0 && i < 2; i++) {
                float *to = batch->states + (batch->targets[token] * 2 + i) * 3 * size;
                store_at(to, at, size, runs[i].highest);
                store_at(to + size, at, size, runs[i].total);
                store_at(to + 2 * size, at, size, runs[i].values);
            }
        }
    }
}

static failure compress(struct pool *pool, const struct compress_op *op) {
    failure failed = check_states(&op->batch, op->out.count);
    return failed ? failed
                  : parallel_for(pool, compress_piece, op, op->batch.sequences * divide_up(op->out.size, PANEL), 0);
}
