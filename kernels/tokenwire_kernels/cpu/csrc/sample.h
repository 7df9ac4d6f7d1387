/* `sample`: Gumbel-max with no sort.
 *
 * Each filter comes down to a floor on z = (logit - max) / temperature. The floors of top-k and top-p
 * are found by bisection on the bits of z. Runs of PANEL tokens that lie wholly below a floor are
 * dropped as it rises, and only the runs that are left get noise. */

/* The noise lies between -2.82 and 16.64, so a token this far below the best can never win. */
static const float MIN_WINNING_Z = -19.5f;

struct candidates {
    float *z, *weights; /* [runs][PANEL] */
    int32_t *first_ids; /* [runs] */
    int64_t runs;
};

static void drop_below(struct candidates *c, float floor) {
    int64_t kept = 0;
    for (int64_t run = 0; run < c->runs; run++) {
        vec top = splat(-INFINITY);
        FOR_UNROLLED (int i = 0; i < PANEL; i += LANES) {
            vec z = load(c->z + run * PANEL + i);
            store(c->z + kept * PANEL + i, z);
            top = max_vec(z, top);
        }
        c->first_ids[kept] = c->first_ids[run];
        kept += any_at_least(top, splat(floor));
    }
    c->runs = kept;
}

/* The weight of the tokens with z >= floor; with no weights, their number. */
INLINE double weight_from(const struct candidates *c, const float *weights, float floor) {
    double sum = 0;
    for (int64_t block = 0, size = c->runs * PANEL; block < size; block += 64 * PANEL) {
        vec sums[PARTS] = {0};
        for (int64_t i = block; i < min_int(size, block + 64 * PANEL); i += PANEL) {
            FOR_UNROLLED (int part = 0; part < PARTS; part++) {
                int64_t at = i + part * LANES;
                sums[part] += blend(load(c->z + at) >= floor, weights ? load(weights + at) : splat(1), splat(0));
            }
        }
        sum += reduce_sum(sums);
    }
    return sum;
}

/* The highest floor, down to `floor`, that keeps a weight of `target`. Counting drops runs on the way. */
INLINE float raise_floor(struct candidates *c, const float *weights, double target, float floor) {
    uint32_t near = 0, far = bits_of(fabsf(floor)); /* z <= 0, and the bits of its size order it */
    while (near < far) {
        uint32_t middle = near + (far - near) / 2, negative = middle | 0x80000000;
        float trial;
        memcpy(&trial, &negative, sizeof trial);
        if (weight_from(c, weights, trial) >= target) {
            far = middle;
            floor = trial;
            if (!weights) drop_below(c, floor);
        } else {
            near = middle + 1;
        }
    }
    return floor;
}

static void weigh_candidates(struct candidates *c) {
    for (int64_t i = 0; i < c->runs * PANEL; i += LANES) store(c->weights + i, exp_of(load(c->z + i)));
}

static float top_p_floor(struct candidates *c, float top_p, float floor) {
    weigh_candidates(c);
    double mass = weight_from(c, c->weights, floor);
    /* All the tokens below this together weigh less than half of what top-p leaves out. */
    float negligible = log_of(splat((1 - top_p) * mass / (2 * c->runs * PANEL)))[0];
    if (negligible > floor) {
        drop_below(c, floor = negligible);
        weigh_candidates(c);
    }
    return raise_floor(c, c->weights, top_p * mass, floor);
}

INLINE uvec murmur_mix(uvec x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
}

INLINE vec gumbel_noise(uint64_t key, ivec ids) {
    uvec bits = murmur_mix(murmur_mix((uvec)ids ^ (uint32_t)key) + (uint32_t)(key >> 32));
    return -log_of(-log_of((to_float((ivec)(bits >> 9)) + 0.5f) * 0x1p-23f));
}

static int32_t noisy_argmax(const struct candidates *c, float floor, uint64_t key) {
    vec best = splat(-INFINITY);
    ivec best_ids = {0};
    for (int64_t i = 0; i < c->runs * PANEL; i += LANES) {
        ivec ids = lane_numbers() + (int32_t)(c->first_ids[i / PANEL] + i % PANEL);
        vec z = load(c->z + i), noisy = z + gumbel_noise(key, ids);
        ivec better = (z >= floor) & (noisy > best);
        best = blend(better, noisy, best);
        best_ids = (ivec)blend(better, (vec)ids, (vec)best_ids);
    }
    int32_t token = INT32_MAX;
    float top = reduce_max(best);
    for (int lane = 0; lane < LANES; lane++)
        if (best[lane] == top) token = min_int(token, best_ids[lane]);
    return token;
}

static int32_t first_equal(const float *logits, int64_t size, float top) {
    int64_t id = 0;
    while (id + LANES < size && !any_at_least(load(logits + id), splat(top))) id += LANES;
    while (id + 1 < size && logits[id] < top) id++;
    return id;
}

static void sample_row(const void *job, int64_t row, struct workspace *workspace) {
    const struct sample_op *op = job;
    const int64_t size = op->logits.size, padded = round_up(size, PANEL);
    const float *logits = op->logits.data + row * op->logits.stride;
    const float top = top_logit(logits, size), temperature = op->temperature[row];
    if (!isfinite(top) || !(temperature > 0)) {
        op->tokens[row] = isfinite(top) ? first_equal(logits, size, top) : -1;
        return;
    }

    float *z = workspace->scratch, floor = -FLT_MAX;
    struct candidates c = {z, z + padded, (int32_t *)(z + 2 * padded), padded / PANEL};
    for (int64_t i = 0; i < padded; i += LANES) store(z + i, (load_at(logits, i, size, -INFINITY) - top) / temperature);
    for (int64_t run = 0; run < c.runs; run++) c.first_ids[run] = run * PANEL;

    if (op->top_k[row] > 0 && op->top_k[row] < size) floor = raise_floor(&c, NULL, op->top_k[row], floor);
    if (op->top_p[row] < 1) floor = top_p_floor(&c, op->top_p[row], floor);
    if (op->min_p[row] > 0) floor = max_vec(log_of(splat(op->min_p[row])), splat(floor))[0];
    if (floor < MIN_WINNING_Z) floor = MIN_WINNING_Z;
    drop_below(&c, floor);
    op->tokens[row] = noisy_argmax(&c, floor, op->keys[row]);
}

static failure sample(struct pool *pool, const struct sample_op *op) {
    size_t runs = divide_up(op->logits.size, PANEL);
    return parallel_for(pool, sample_row, op, op->logits.count, runs * (2 * PANEL * sizeof(float) + sizeof(int32_t)));
}
