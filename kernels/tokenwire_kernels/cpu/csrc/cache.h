/* The KV cache's layout, and `rope_and_cache`, which writes it.
 *
 * Keys and values are each [slots / PANEL][kv heads][head_dim / PANEL][slab], whatever the block
 * size: a page of PANEL slots for each head. Both are ready to multiply. In a slab of keys the
 * tokens are the columns, and in a slab of values they are the depth. */

INLINE int64_t page_bytes(const struct attention_layer *layer) {
    return layer->head_dim * PANEL * element_bytes(layer->type);
}

INLINE int64_t page_offset(const struct attention_layer *layer, int64_t slot, int64_t head) {
    return (slot / PANEL * layer->kv_heads + head) * page_bytes(layer);
}

/* In bytes from the start of a page, for dimension `step * PANEL + i` of its token number `token`. */
INLINE int64_t place_in_page(enum type type, bool key, int token, int64_t step, int i) {
    return step * slab_bytes(type) +
           (key ? slab_index(type, i, token) : slab_index(type, token, i)) * element_bytes(type);
}

/* The number that a key or a value, as `load_slab` gives it, must be multiplied by. */
INLINE double cache_factor(const struct attention_layer *layer, double scale) {
    return layer->type == FLOAT8 ? scale * FLOAT8_UNIT : 1;
}

/* Rounds to the nearest E4M3 number, with ties to even. Anything larger, and NaN, becomes the largest. */
static __attribute__((noinline)) uint8_t to_float8(float x) {
    const uint8_t sign = bits_of(x) >> 24 & 0x80;
    x = fabsf(x) < 448 ? fabsf(x) : 448;
    if (x < 0x1p-6f) return sign | (bits_of(x + 0x1p14f) & 0xF); /* the sum's last place is 2^-9, as is the result's */
    uint32_t bits = bits_of(x) - ((127 - 7) << 23);
    return sign | (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20;
}

INLINE void store_as(enum type type, char *to, float x, float scale) {
    if (type == FLOAT8) {
        *(uint8_t *)to = to_float8(x / scale);
        return;
    }
    if (type == FLOAT32) {
        memcpy(to, &x, sizeof x);
        return;
    }
    uint32_t bits = bits_of(x);
    uint16_t half = type == FLOAT16 ? to_float16(x) : isnan(x) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    memcpy(to, &half, sizeof half);
}

INLINE void write_token(enum type type, const struct attention_layer *layer, int64_t slot, int64_t head,
                        const float *key, const float *value) {
    char *keys = layer->keys + page_offset(layer, slot, head), *values = layer->values + page_offset(layer, slot, head);
    const float k_scale = layer->k_scale, v_scale = layer->v_scale;
    for (int64_t step = 0, steps = layer->head_dim / PANEL; step < steps; step++) {
        FOR_UNROLLED (int i = 0; i < PANEL; i++) {
            store_as(type, keys + place_in_page(type, true, slot % PANEL, step, i), key[step * PANEL + i], k_scale);
            store_as(type, values + place_in_page(type, false, slot % PANEL, step, i), value[step * PANEL + i],
                     v_scale);
        }
    }
}

/* Copies a slot's key and value to token number `token` of two other pages. */
INLINE void copy_token(enum type type, const struct attention_layer *layer, int64_t slot, int64_t head, char *keys,
                       char *values, int token) {
    const int64_t page = page_offset(layer, slot, head);
    for (int64_t step = 0; step < layer->head_dim / PANEL; step++) {
        for (int i = 0; i < PANEL; i++) {
            memcpy(keys + place_in_page(type, true, token, step, i),
                   layer->keys + page + place_in_page(type, true, slot % PANEL, step, i), element_bytes(type));
            memcpy(values + place_in_page(type, false, token, step, i),
                   layer->values + page + place_in_page(type, false, slot % PANEL, step, i), element_bytes(type));
        }
    }
}

static void apply_rope(float *x, const float *angles, int64_t half, bool interleaved) {
    for (int64_t i = 0; interleaved && i < half; i++) {
        const float cos = angles[i], sin = angles[half + i], first = x[2 * i], second = x[2 * i + 1];
        x[2 * i] = first * cos - second * sin;
        x[2 * i + 1] = second * cos + first * sin;
    }
    for (int64_t i = 0; !interleaved && i < half; i += LANES) {
        vec cos = load_at(angles, i, half, 0), sin = load_at(angles + half, i, half, 0);
        vec first = load_at(x, i, half, 0), second = load_at(x + half, i, half, 0);
        store_at(x, i, half, first * cos - second * sin);
        store_at(x + half, i, half, second * cos + first * sin);
    }
}

static void rope_token(const void *job, int64_t token, struct workspace *workspace) {
    (void)workspace;
    const struct rope_op *op = job;
    const struct attention_layer *layer = &op->layer;
    const int64_t size = layer->head_dim, slot = op->slots[token];
    float *row = layer->qkv.data + token * layer->qkv.stride;
    for (int64_t head = 0; slot >= 0 && head < layer->kv_heads; head++) { /* a key touches every line of its page */
        for (int64_t line = 0; line < page_bytes(layer); line += 64)
            __builtin_prefetch(layer->keys + page_offset(layer, slot, head) + line, 1, 2);
    }
    for (int64_t head = 0; head < layer->heads + layer->kv_heads; head++) {
        const struct norm *norm = head < layer->heads ? &op->q_norm : &op->k_norm;
        float *x = row + head * size;
        if (norm->weight) normalize(x, x, size, norm);
        if (op->table.data)
            apply_rope(x, op->table.data + op->positions[token] * op->table.stride, op->table.size / 2,
                       op->interleaved);
    }
    for (int64_t head = 0; slot >= 0 && head < layer->kv_heads; head++) {
        const float *key = row + (layer->heads + head) * size;
        WITH_SLAB_TYPE(layer->type, write_token, layer, slot, head, key, key + layer->kv_heads * size);
    }
}

static failure rope(struct pool *pool, const struct rope_op *op) {
    for (int64_t token = 0; token < op->layer.qkv.count; token++) {
        if (op->slots[token] >= op->layer.slots) return "rope_and_cache: a slot is outside the cache";
        if (op->table.data && !in_range(op->positions[token], op->table.count))
            return "rope_and_cache: a position is outside the RoPE table";
    }
    return parallel_for(pool, rope_token, op, op->layer.qkv.count, 0);
}
