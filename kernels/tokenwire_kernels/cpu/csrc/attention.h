/* `attention`: cuts a batch into tasks, and takes each through its chunks. Prefill and decode are the same.
 *
 * A task is some queries of one sequence that read the same KV head, token after token and within a
 * token head after head. A task that is a large part of the whole is split by chunk, so that one long
 * context can use every thread; its partials are then merged in a second pass. */

enum { TASK_ROWS = 48 };
enum { TASKS_BUFFER, PIECES_BUFFER, SPLIT_BUFFER, PARTIALS_BUFFER };

struct task {
    const int32_t *blocks;
    int64_t head, first_row, rows;
    int64_t token, position; /* in the batch and in the sequence, of the sequence's first token in this step */
    int64_t first_chunk, chunks;
    int64_t partials; /* if split, where its [chunks][rows] start; otherwise -1 */
};

struct attention_piece {
    const struct task *task;
    int64_t first_chunk, chunks;
};

struct attention {
    const struct attention_op *op;
    int64_t group; /* query heads for each KV head */
    struct attention_piece *pieces;
    int64_t piece_count;
    const struct task **split;
    void *partials;
};

INLINE int64_t position_of(const struct attention *job, const struct task *task, int64_t row) {
    return task->position + (uint32_t)(task->first_row + row) / (uint32_t)job->group;
}

INLINE int64_t first_seen(const struct attention_op *op, int64_t position) {
    return op->window ? most(0, position + 1 - op->window) : 0;
}

/* Where a row's head lies in a tensor whose tokens are `stride` floats apart. */
INLINE int64_t head_offset(const struct attention *job, const struct task *task, int64_t row, int64_t stride) {
    uint32_t index = task->first_row + row, group = job->group;
    return (task->token + index / group) * stride + (task->head * group + index % group) * job->op->layer.head_dim;
}

INLINE int64_t slot_of(const struct layer *layer, const struct task *task, int64_t position) {
    int shift = __builtin_ctzll(layer->block_size);
    return ((int64_t)task->blocks[position >> shift] << shift) + (position & (layer->block_size - 1));
}

/* The part of chunk number `index` that any of a task's rows sees. */
INLINE struct span span_of(const struct attention *job, const struct task *task, int64_t index) {
    int64_t first = first_seen(job->op, position_of(job, task, 0)), end = position_of(job, task, task->rows - 1) + 1;
    return (struct span){most(0, first - index * CHUNK), least(CHUNK, end - index * CHUNK)};
}

/* Blocks smaller than a page are gathered into whole pages in `spare`. */
static void find_chunk(const struct attention *job, const struct task *task, int64_t index, struct chunk *chunk, char *spare) {
    const struct layer *layer = &job->op->layer;
    const struct span span = span_of(job, task, index);
    const bool in_place = layer->block_size >= PANEL;
    char *keys = in_place ? layer->keys : spare, *values = in_place ? layer->values : spare + CHUNK_PAGES * page_bytes(layer);
    chunk->keys = keys;
    chunk->values = values;
    for (int page = span.first / PANEL; page * PANEL < span.end; page++) {
        chunk->pages[page] = in_place ? page_offset(layer, slot_of(layer, task, index * CHUNK + page * PANEL), task->head)
                                      : page * page_bytes(layer);
    }
    for (int position = span.first; !in_place && position < span.end; position++) {
        int64_t page = chunk->pages[position / PANEL];
        WITH_FLOAT_TYPE(layer->type, copy_token, layer, slot_of(layer, task, index * CHUNK + position), task->head,
                        keys + page, values + page, position % PANEL);
    }
}

/* Lists the pages of a chunk's keys or values, to be fetched ahead. */
static const char **list_pages(const struct attention *job, const struct task *task, int64_t index, const char *base,
                               const char **pages) {
    const struct layer *layer = &job->op->layer;
    const struct span span = span_of(job, task, index);
    for (int page = span.first / PANEL; layer->block_size >= PANEL && page * PANEL < span.end; page++)
        *pages++ = base + page_offset(layer, slot_of(layer, task, index * CHUNK + page * PANEL), task->head);
    return pages;
}

/* A thread's scratch. */
struct attention_desk {
    float *scores, *queries;
    void *merged, *latest; /* partials of the task's rows, and of a tile's */
    int64_t *offsets;
    char *spare;
    size_t bytes;
};

INLINE struct attention_desk lay_out_desk(const struct layer *layer, uintptr_t start) {
    uintptr_t queries = start + CHUNK * TILE_ROWS * sizeof(float);
    uintptr_t merged = queries + TASK_ROWS * layer->head_dim * sizeof(float);
    uintptr_t latest = merged + TASK_ROWS * partial_bytes(layer), spare = latest + TILE_ROWS * partial_bytes(layer);
    uintptr_t offsets = spare + (layer->block_size < PANEL ? 2 * CHUNK_PAGES * page_bytes(layer) : 0);
    return (struct attention_desk){(float *)start, (float *)queries, (void *)merged, (void *)latest, (int64_t *)offsets,
                                   (char *)spare, offsets + layer->head_dim / PANEL * sizeof(int64_t) - start};
}

static void attention_piece(const void *argument, int64_t number, struct desk *desk) {
    const struct attention *job = argument;
    const struct attention_op *op = job->op;
    const struct layer *layer = &op->layer;
    const struct attention_piece *piece = &job->pieces[number];
    const struct task *task = piece->task;
    const struct attention_desk d = lay_out_desk(layer, (uintptr_t)desk->scratch);
    const int64_t size = layer->head_dim, tiles = divide_up(task->rows, TILE_ROWS);
    const int64_t end_chunk = piece->first_chunk + piece->chunks;
    const float scale = op->scale;

    int64_t positions[TASK_ROWS];
    for (int64_t step = 0; step < size / PANEL; step++) d.offsets[step] = step * slab_bytes(layer->type);
    for (int64_t t = 0; t < tiles; t++) {
        int64_t first = cut(task->rows, tiles, t), rows = cut(task->rows, tiles, t + 1) - first;
        for (int64_t r = 0; r < rows; r++) {
            const float *query = layer->qkv.data + head_offset(job, task, first + r, layer->qkv.stride);
            for (int64_t i = 0; i < size; i += LANES)
                store(d.queries + first * size + (i / PANEL * rows + r) * PANEL + i % PANEL, load(query + i) * scale);
            positions[first + r] = position_of(job, task, first + r);
            clear_partial(partial_at(layer, d.merged, first + r), size);
        }
    }

    for (int64_t index = piece->first_chunk; index < end_chunk; index++) {
        struct chunk chunk;
        find_chunk(job, task, index, &chunk, d.spare);
        /* Fetch half a chunk ahead: its values while at its keys, and the next keys while at its values. */
        const char *pages[2 * CHUNK_PAGES], **last = list_pages(job, task, index, layer->values, pages);
        if (index + 1 < end_chunk) {
            last = list_pages(job, task, index + 1, layer->keys, last);
        } else if (number + 1 < job->piece_count) {
            last = list_pages(job, piece[1].task, piece[1].first_chunk, layer->keys, last);
        }
        chunk.ahead = (struct lookahead){.next = pages, .last = last, .run_bytes = page_bytes(layer), .pace = divide_up(256, tiles)};

        for (int64_t t = 0; t < tiles; t++) {
            int64_t first = cut(task->rows, tiles, t), start = index * CHUNK;
            struct queries q = {d.queries + first * size, d.offsets, .rows = cut(task->rows, tiles, t + 1) - first};
            for (int64_t r = 0; r < q.rows; r++) {
                q.spans[r].first = most(0, least(CHUNK, first_seen(op, positions[first + r]) - start));
                q.spans[r].end = most(0, least(CHUNK, positions[first + r] + 1 - start));
            }
            if (task->partials >= 0) {
                int64_t at = task->partials + (index - task->first_chunk) * task->rows + first;
                attend_chunk(op, &chunk, &q, d.scores, partial_at(layer, job->partials, at));
                continue;
            }
            attend_chunk(op, &chunk, &q, d.scores, d.latest);
            for (int64_t r = 0; r < q.rows; r++) merge(partial_at(layer, d.merged, first + r), partial_at(layer, d.latest, r), size);
        }
    }
    for (int64_t r = 0; task->partials < 0 && r < task->rows; r++)
        write_result(op->out + head_offset(job, task, r, layer->heads * size), partial_at(layer, d.merged, r), size);
}

static void merge_task(const void *argument, int64_t number, struct desk *desk) {
    const struct attention *job = argument;
    const struct layer *layer = &job->op->layer;
    const struct task *task = job->split[number];
    const int64_t size = layer->head_dim;
    for (int64_t r = 0; r < task->rows; r++) {
        clear_partial(desk->scratch, size);
        for (int64_t chunk = 0; chunk < task->chunks; chunk++)
            merge(desk->scratch, partial_at(layer, job->partials, task->partials + chunk * task->rows + r), size);
        write_result(job->op->out + head_offset(job, task, r, layer->heads * size), desk->scratch, size);
    }
}

static failure check_sequence(const struct attention_op *op, int64_t s) {
    const int64_t start = op->query_starts[s], end = op->query_starts[s + 1], length = op->context_lens[s];
    const int64_t block_size = op->layer.block_size, blocks = op->layer.slots / block_size;
    if (start < 0 || end < start || end > op->layer.qkv.count) return "attention: query_starts do not fit the tokens";
    if (start == end) return NULL;
    if (length < end - start) return "attention: a context is shorter than its queries";
    if (!within(op->table_rows[s], op->table_height) || length > op->table_width * block_size)
        return "attention: a context is outside the block table";
    const int32_t *row = op->block_table + op->table_rows[s] * op->table_width;
    for (int64_t i = first_seen(op, length - (end - start)) / block_size; i * block_size < length; i++)
        if (!within(row[i], blocks)) return "attention: a block is outside the cache";
    return NULL;
}

/* Head by head, so that a thread finds a prefix that sequences share still in its cache. */
static int64_t list_tasks(const struct attention *job, struct task *tasks) {
    const struct attention_op *op = job->op;
    struct task *task = tasks;
    for (int64_t head = 0; head < op->layer.kv_heads; head++) {
        for (int64_t s = 0; s < op->sequences; s++) {
            int64_t token = op->query_starts[s], tokens = op->query_starts[s + 1] - token, rows = tokens * job->group;
            for (int64_t row = 0; row < rows; row += TASK_ROWS, task++) {
                *task = (struct task){op->block_table + op->table_rows[s] * op->table_width, head, row,
                                      least(TASK_ROWS, rows - row), token, op->context_lens[s] - tokens, .partials = -1};
                task->first_chunk = first_seen(op, position_of(job, task, 0)) / CHUNK;
                task->chunks = position_of(job, task, task->rows - 1) / CHUNK + 1 - task->first_chunk;
            }
        }
    }
    return task - tasks;
}

static failure attention(struct pool *pool, const struct attention_op *op) {
    const struct layer *layer = &op->layer;
    for (int64_t s = 0; s < op->sequences; s++) {
        failure failed = check_sequence(op, s);
        if (failed) return failed;
    }
    struct attention job = {op, .group = layer->heads / layer->kv_heads};
    int64_t count = layer->kv_heads * (op->sequences + layer->qkv.count * job.group / TASK_ROWS);
    struct task *tasks = pool_buffer(pool, TASKS_BUFFER, count * sizeof *tasks);
    if (!tasks) return OUT_OF_MEMORY;
    count = list_tasks(&job, tasks);

    int64_t work = 0, partials = 0, pieces = 0, split = 0, threads = pool_threads(pool);
    for (struct task *task = tasks; task < tasks + count; task++) work += task->chunks * task->rows;
    for (struct task *task = tasks; task < tasks + count; task++) {
        if (threads > 1 && task->chunks > 1 && task->chunks * task->rows > work / (4 * threads)) {
            task->partials = partials;
            partials += task->chunks * task->rows;
        }
        pieces += task->partials < 0 ? 1 : task->chunks;
    }
    job.pieces = pool_buffer(pool, PIECES_BUFFER, pieces * sizeof *job.pieces);
    job.split = pool_buffer(pool, SPLIT_BUFFER, count * sizeof *job.split);
    job.partials = pool_buffer(pool, PARTIALS_BUFFER, partials * partial_bytes(layer));
    if (!job.pieces || !job.split || !job.partials) return OUT_OF_MEMORY;
    for (struct task *task = tasks; task < tasks + count; task++) {
        int64_t chunks = task->partials < 0 ? task->chunks : 1;
        for (int64_t chunk = 0; chunk < task->chunks; chunk += chunks)
            job.pieces[job.piece_count++] = (struct attention_piece){task, task->first_chunk + chunk, chunks};
        if (task->partials >= 0) job.split[split++] = task;
    }
    failure failed = share_out(pool, attention_piece, &job, pieces, lay_out_desk(layer, 0).bytes);
    return failed ? failed : share_out(pool, merge_task, &job, split, partial_bytes(layer));
}
