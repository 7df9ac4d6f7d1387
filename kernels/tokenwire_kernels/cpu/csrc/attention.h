/* `attention`: runs each piece of work that tasks.h planned, chunk by chunk. */

/* Rows of a task that read the same keys in a chunk. With a shared prefix, they are of several sequences. */
struct segment {
    const struct attention_piece *piece;
    int64_t chunk, first_row, end_row;
    const int32_t *blocks;
    struct span span; /* what any of the rows sees */
};

static struct segment segment_at(const struct attention_plan *plan, const struct attention_piece *piece, int64_t chunk,
                                 int64_t row) {
    const int64_t end_row = piece->task->first_row + piece->task->rows;
    const struct token *first = token_of(plan, row), *last = first, *limit = token_of(plan, end_row - 1);
    while (last < limit && share_chunk(plan, last, last + 1, chunk)) last++;
    return (struct segment){piece,         chunk,
                            row,           min_int(end_row, (last + 1 - plan->tokens) * plan->group),
                            first->blocks, {span_in(first, chunk).first, span_in(last, chunk).end}};
}

/* It may lie in the next piece, which this thread is likely to run too. After the last segment it is empty. */
static struct segment next_segment(const struct attention_plan *plan, const struct segment *segment) {
    const struct attention_piece *piece = segment->piece;
    const struct task *task = piece->task;
    if (segment->end_row < task->first_row + task->rows)
        return segment_at(plan, piece, segment->chunk, segment->end_row);
    if (segment->chunk + 1 < piece->end_chunk) return segment_at(plan, piece, segment->chunk + 1, task->first_row);
    if (++piece == plan->pieces + plan->piece_count) return (struct segment){0};
    return segment_at(plan, piece, piece->first_chunk, piece->task->first_row);
}

INLINE int64_t slot_of(const struct attention_layer *layer, const struct segment *segment, int64_t offset) {
    const int64_t position = segment->chunk * CHUNK + offset, shift = __builtin_ctzll(layer->block_size);
    return ((int64_t)segment->blocks[position >> shift] << shift) + (position & (layer->block_size - 1));
}

INLINE int64_t page_of(const struct attention_layer *layer, const struct segment *segment, int page) {
    return page_offset(layer, slot_of(layer, segment, page * PANEL), segment->piece->task->head);
}

/* For blocks smaller than a page: copies the tokens into whole pages in `spare`. */
static void gather_chunk(const struct attention_layer *layer, const struct segment *segment, struct chunk *chunk,
                         char *spare) {
    char *values = spare + CHUNK_PAGES * page_bytes(layer);
    *chunk = (struct chunk){.keys = spare, .values = values};
    for (int offset = segment->span.first; offset < segment->span.end; offset++) {
        int64_t page = chunk->pages[offset / PANEL] = offset / PANEL * page_bytes(layer);
        WITH_SLAB_TYPE(layer->type, copy_token, layer, slot_of(layer, segment, offset), segment->piece->task->head,
                       spare + page, values + page, offset % PANEL);
    }
}

/* Finds a chunk's pages, and lists what to prefetch: its values, and then the next segment's keys. */
static void find_chunk(const struct attention_layer *layer, const struct segment *segment, const struct segment *next,
                       struct chunk *chunk, const char *fetches[2 * CHUNK_PAGES]) {
    const char **last = fetches;
    chunk->keys = layer->keys;
    chunk->values = layer->values;
    for (int page = segment->span.first / PANEL; page * PANEL < segment->span.end; page++)
        *last++ = layer->values + (chunk->pages[page] = page_of(layer, segment, page));
    for (int page = next->span.first / PANEL; page * PANEL < next->span.end; page++)
        *last++ = layer->keys + page_of(layer, next, page);
    int64_t tiles = divide_up(segment->end_row - segment->first_row, TILE_ROWS);
    chunk->prefetch = (struct prefetcher){
        .next = fetches, .last = last, .run_bytes = page_bytes(layer), .pace = divide_up(256, tiles)};
}

/* Where a row's head lies in a tensor whose tokens are `stride` floats apart. */
INLINE int64_t head_offset(const struct attention_plan *plan, const struct task *task, uint32_t row, int64_t stride) {
    return row / plan->group * stride + (task->head * plan->group + row % plan->group) * plan->op->layer.head_dim;
}

/* A row's position bias, by the key's position. */
INLINE const float *bias_of(const struct attention_plan *plan, const struct task *task, uint32_t row) {
    const int64_t head = task->head * plan->group + row % plan->group;
    return plan->op->position_bias + (2 * head + 1) * plan->op->bias_reach - token_of(plan, row)->position;
}

/* A thread's scratch. */
struct attention_scratch {
    struct tile_scratch *tile;
    void *queries;
    void *merged, *latest; /* softmax states: of the task's rows, and of one tile's */
    char *spare;
    int64_t *offsets;
    size_t bytes;
};

INLINE struct attention_scratch lay_out_scratch(const struct attention_layer *layer, uintptr_t start) {
    uintptr_t queries = start + sizeof(struct tile_scratch) + page_bytes(layer);
    uintptr_t merged = queries + TILE_ROWS * layer->head_dim * sizeof(float);
    uintptr_t latest = merged + TASK_ROWS * state_bytes(layer), spare = latest + TILE_ROWS * state_bytes(layer);
    uintptr_t offsets = spare + (layer->block_size < PANEL ? 2 * CHUNK_PAGES * page_bytes(layer) : 0);
    uintptr_t end = offsets + layer->head_dim / PANEL * sizeof(int64_t);
    return (struct attention_scratch){(void *)start, (void *)queries,    (void *)merged, (void *)latest,
                                      (char *)spare, (int64_t *)offsets, end - start};
}

static void attend_segment(const struct attention_plan *plan, const struct segment *segment, struct chunk *chunk,
                           const struct attention_scratch *d) {
    const struct attention_layer *layer = &plan->op->layer;
    const struct task *task = segment->piece->task;
    const int64_t size = layer->head_dim, rows = segment->end_row - segment->first_row,
                  tiles = divide_up(rows, TILE_ROWS);
    const float scale = plan->op->scale * cache_factor(layer, layer->k_scale);
    for (int64_t t = 0, row = segment->first_row; t < tiles; t++) {
        struct queries q = {d->queries, d->offsets, .rows = segment->first_row + split_point(rows, tiles, t + 1) - row};
        for (int64_t r = 0; r < q.rows; r++) {
            const float *query = layer->qkv.data + head_offset(plan, task, row + r, layer->qkv.stride);
            for (uint64_t i = 0; i < (uint64_t)size; i += LANES) {
                const int64_t at = (i / PANEL * q.rows + r) * PANEL + i % PANEL;
                if (plan->op->unit) {
                    store_bfloat16((uint16_t *)d->queries + at, load(query + i) * scale);
                } else {
                    store((float *)d->queries + at, load(query + i) * scale);
                }
            }
            q.spans[r] = span_in(token_of(plan, row + r), segment->chunk);
            if (plan->op->position_bias) q.biases[r] = bias_of(plan, task, row + r) + segment->chunk * CHUNK;
        }
        const int64_t index = row - task->first_row;
        if (task->states >= 0) {
            int64_t at = task->states + (segment->chunk - task->first_chunk) * task->rows + index;
            attend_chunk(plan->op, chunk, &q, d->tile, state_at(layer, plan->states, at));
        } else {
            attend_chunk(plan->op, chunk, &q, d->tile, d->latest);
            for (int64_t r = 0; r < q.rows; r++)
                merge_states(state_at(layer, d->merged, index + r), state_at(layer, d->latest, r), size);
        }
        row += q.rows;
    }
}

INLINE void write_row(const struct attention_plan *plan, const struct task *task, int64_t index,
                      const struct softmax_state *state) {
    const struct attention_op *op = plan->op;
    const uint32_t row = task->first_row + index;
    float *out = op->out + head_offset(plan, task, row, op->layer.heads * op->layer.head_dim);
    write_result(&op->layer, out, state, op->sinks ? op->sinks + task->head * plan->group + row % plan->group : NULL);
}

static void attention_piece(const void *job, int64_t number, struct workspace *workspace) {
    const struct attention_plan *plan = job;
    const struct attention_layer *layer = &plan->op->layer;
    const struct attention_piece *piece = &plan->pieces[number];
    const struct task *task = piece->task;
    const struct attention_scratch d = lay_out_scratch(layer, (uintptr_t)workspace->scratch);
    const int64_t size = layer->head_dim, merged_rows = task->states < 0 ? task->rows : 0;
    for (int64_t step = 0; step < size / PANEL; step++) d.offsets[step] = step * slab_bytes(layer->type);
    for (int64_t r = 0; r < merged_rows; r++) clear_state(state_at(layer, d.merged, r), size);

    struct segment segment = segment_at(plan, piece, piece->first_chunk, task->first_row);
    while (segment.piece == piece) {
        struct segment next = next_segment(plan, &segment);
        struct chunk chunk;
        const char *fetches[2 * CHUNK_PAGES];
        if (layer->block_size < PANEL) {
            gather_chunk(layer, &segment, &chunk, d.spare);
        } else {
            find_chunk(layer, &segment, &next, &chunk, fetches);
        }
        attend_segment(plan, &segment, &chunk, &d);
        segment = next;
    }
    for (int64_t r = 0; r < merged_rows; r++) write_row(plan, task, r, state_at(layer, d.merged, r));
}

static void merge_task(const void *job, int64_t number, struct workspace *workspace) {
    const struct attention_plan *plan = job;
    const struct attention_layer *layer = &plan->op->layer;
    const struct task *task = plan->split[number];
    for (int64_t r = 0; r < task->rows; r++) {
        clear_state(workspace->scratch, layer->head_dim);
        for (int64_t at = r; at < work_of(task); at += task->rows)
            merge_states(workspace->scratch, state_at(layer, plan->states, task->states + at), layer->head_dim);
        write_row(plan, task, r, workspace->scratch);
    }
}

static failure attention(struct pool *pool, const struct attention_op *op) {
    struct attention_plan plan;
    failure failed = make_plan(pool, op, &plan);
    if (!failed)
        failed = parallel_for(pool, attention_piece, &plan, plan.piece_count, lay_out_scratch(&op->layer, 0).bytes);
    return failed ? failed : parallel_for(pool, merge_task, &plan, plan.split_count, state_bytes(&op->layer));
}
