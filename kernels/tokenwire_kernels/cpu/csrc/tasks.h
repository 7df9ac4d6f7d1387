/* Checks a batch for `attention`, and cuts it into pieces of work. Prefill and decode are the same here.
 *
 * For one KV head, the queries are numbered as rows: token after token, and within a token head after
 * head. A task is a range of rows, of one sequence or of neighbours that start with the same blocks.
 * A task that is a large part of the whole is split by chunk, so that one long context can use every
 * thread; its softmax states are then merged in a second pass. None of this changes a result. */

enum { TASK_ROWS = 48 };
enum { TOKENS_BUFFER, TASKS_BUFFER, PIECES_BUFFER, SPLIT_BUFFER, STATES_BUFFER };

struct token {
    const int32_t *blocks;
    int32_t sequence;
    struct span visible; /* positions in its sequence */
    int32_t position;
};

struct task {
    int64_t head, first_row, rows;
    int64_t first_chunk, end_chunk;
    int64_t states; /* if split, where its [chunks][rows] start; otherwise -1 */
};

struct attention_piece {
    const struct task *task;
    int64_t first_chunk, end_chunk;
};

struct attention_plan {
    const struct attention_op *op;
    uint32_t group; /* query heads for each KV head */
    struct token *tokens;
    struct attention_piece *pieces;
    const struct task **split;
    int64_t piece_count, split_count;
    void *states;
};

INLINE const struct token *token_of(const struct attention_plan *plan, uint32_t row) {
    return &plan->tokens[row / plan->group];
}

INLINE struct span span_in(const struct token *token, int64_t chunk) {
    return (struct span){max_int(0, min_int(CHUNK, token->visible.first - chunk * CHUNK)),
                         max_int(0, min_int(CHUNK, token->visible.end - chunk * CHUNK))};
}

/* Whether a token and the one after it can go through a chunk in one tile. */
static bool share_chunk(const struct attention_plan *plan, const struct token *a, const struct token *b,
                        int64_t chunk) {
    if (a->sequence == b->sequence) return true;
    struct span first = span_in(a, chunk), second = span_in(b, chunk);
    if (first.end - first.first < CHUNK || second.end - second.first < CHUNK) return false;
    int shift = __builtin_ctzll(plan->op->layer.block_size);
    int64_t block = chunk * CHUNK >> shift;
    return !memcmp(a->blocks + block, b->blocks + block, max_int(1, CHUNK >> shift) * sizeof *a->blocks);
}

static failure list_tokens(const struct attention_op *op, int64_t s, struct token *tokens) {
    const int64_t start = op->query_starts[s], end = op->query_starts[s + 1], length = op->context_lens[s];
    const int64_t block_size = op->layer.block_size, blocks = op->layer.slots / block_size;
    if (start < 0 || end < start || end > op->layer.qkv.count) return "attention: query_starts do not fit the tokens";
    if (start == end) return NULL;
    if (length < end - start) return "attention: a context is shorter than its queries";
    if (!in_range(op->table_rows[s], op->table_height) || length > op->table_width * block_size)
        return "attention: a context is outside the block table";
    if (op->position_bias && length + PANEL > op->bias_reach) return "attention: the position bias is too short";
    const int32_t *row = op->block_table + op->table_rows[s] * op->table_width;
    for (int64_t token = start; token < end; token++) {
        int64_t seen = length - (end - 1 - token);
        int64_t reach = op->chunked ? (seen - 1) % op->window + 1 : op->window ? op->window : seen;
        int64_t limit = op->visible_ends ? op->visible_ends[token] : seen;
        if (op->window) limit = min_int(limit, seen - 1 + reach);
        if (limit < seen || limit > length || (token > start && limit < tokens[token - 1].visible.end))
            return "attention: visible_ends do not fit the context";
        tokens[token] = (struct token){row, s, {max_int(0, seen - reach), limit}, seen - 1};
    }
    for (int64_t i = tokens[start].visible.first / block_size; i * block_size < length; i++)
        if (!in_range(row[i], blocks)) return "attention: a block is outside the cache";
    return NULL;
}

/* Head by head, so that a thread finds the keys and values of its last task still in its cache. */
static int64_t list_tasks(const struct attention_plan *plan, struct task *tasks) {
    const struct attention_op *op = plan->op;
    int64_t count = 0;
    for (int64_t s = 0; s < op->sequences; s++) {
        const int64_t start = op->query_starts[s] * (int64_t)plan->group,
                      end = op->query_starts[s + 1] * (int64_t)plan->group;
        for (int64_t row = start; row < end; row += TASK_ROWS) {
            const int64_t rows = min_int(TASK_ROWS, end - row);
            const struct token *token = token_of(plan, row);
            int64_t first = token->visible.first / CHUNK,
                    last = divide_up(token_of(plan, row + rows - 1)->visible.end, CHUNK);
            struct task *previous = count ? &tasks[count - 1] : NULL;
            if (previous && previous->rows + rows <= TASK_ROWS &&
                share_chunk(plan, token - 1, token, divide_up(token->visible.first, CHUNK))) {
                previous->rows += rows;
                previous->first_chunk = min_int(previous->first_chunk, first);
                previous->end_chunk = max_int(previous->end_chunk, last);
            } else {
                tasks[count++] = (struct task){0, row, rows, first, last, -1};
            }
        }
    }
    for (int64_t index = count; index < count * op->layer.kv_heads; index++) {
        tasks[index] = tasks[index - count];
        tasks[index].head++;
    }
    return count * op->layer.kv_heads;
}

INLINE int64_t work_of(const struct task *task) { return (task->end_chunk - task->first_chunk) * task->rows; }

static failure make_plan(struct pool *pool, const struct attention_op *op, struct attention_plan *plan) {
    const struct attention_layer *layer = &op->layer;
    *plan = (struct attention_plan){op, .group = layer->heads / layer->kv_heads};
    int64_t count = layer->kv_heads * (op->sequences + layer->qkv.count * plan->group / TASK_ROWS);
    struct task *tasks = pool_buffer(pool, TASKS_BUFFER, count * sizeof *tasks);
    plan->tokens = pool_buffer(pool, TOKENS_BUFFER, layer->qkv.count * sizeof *plan->tokens);
    if (!tasks || !plan->tokens) return OUT_OF_MEMORY;
    for (int64_t s = 0; s < op->sequences; s++) {
        failure failed = list_tokens(op, s, plan->tokens);
        if (failed) return failed;
    }
    count = list_tasks(plan, tasks);

    int64_t work = 0, states = 0, pieces = 0, threads = pool_threads(pool);
    for (struct task *task = tasks; task < tasks + count; task++) work += work_of(task);
    for (struct task *task = tasks; task < tasks + count; task++) {
        if (threads > 1 && work_of(task) > max_int(task->rows, work / (4 * threads))) {
            task->states = states;
            states += work_of(task);
        }
        pieces += task->states < 0 ? 1 : task->end_chunk - task->first_chunk;
    }
    plan->pieces = pool_buffer(pool, PIECES_BUFFER, pieces * sizeof *plan->pieces);
    plan->split = pool_buffer(pool, SPLIT_BUFFER, count * sizeof *plan->split);
    plan->states = pool_buffer(pool, STATES_BUFFER, states * state_bytes(layer));
    if (!plan->pieces || !plan->split || !plan->states) return OUT_OF_MEMORY;
    for (struct task *task = tasks; task < tasks + count; task++) {
        int64_t chunks = task->states < 0 ? task->end_chunk - task->first_chunk : 1;
        for (int64_t chunk = task->first_chunk; chunk < task->end_chunk; chunk += chunks)
            plan->pieces[plan->piece_count++] = (struct attention_piece){task, chunk, chunk + chunks};
        if (task->states >= 0) plan->split[plan->split_count++] = task;
    }
    return NULL;
}
