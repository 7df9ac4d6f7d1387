/* Elementary functions of vectors, right to a few units in the last place. NaN stays NaN.
 *
 * libm's are not used because they are scalar, and their results differ from one system to the next. */

/* ln 2 in two parts. The first has so few bits that its product with an exponent is exact. */
static const float LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;

/* Adding this leaves a small number's nearest integer in the low bits of the sum. */
static const float ROUNDER = 0x1.8p23f;

/* For x <= 88. It is exactly 1 at 0, and exactly 0 from -88 down. */
INLINE vec exp_of(vec x) {
    x = max_vec(splat(-88), x);
    vec rounded = fmadd(x, splat(1.44269504f), splat(ROUNDER + 127));
    vec n = rounded - (ROUNDER + 127);
    vec r = fmadd(n, splat(-LN2_LOW), fmadd(n, splat(-LN2_HIGH), x)); /* x = n ln 2 + r */
    vec series = fmadd(splat(1.0f / 720), r, splat(1.0f / 120));
    series = fmadd(series, r, splat(1.0f / 24));
    series = fmadd(series, r, splat(1.0f / 6));
    series = fmadd(series, r, splat(0.5f));
    series = fmadd(series, r, splat(1));
    series = fmadd(series, r, splat(1));
    return series * (vec)((uvec)rounded << 23);
}

/* The same, but only right to 1e-4: for a result that is rounded to bf16. */
INLINE vec coarse_exp_of(vec x) {
    x = max_vec(splat(-88), x);
    vec rounded = fmadd(x, splat(1.44269504f), splat(ROUNDER + 127));
    vec f = fmadd(x, splat(1.44269504f), (ROUNDER + 127) - rounded); /* exp(x) = 2^n 2^f */
    vec series = fmadd(fmadd(fmadd(splat(0.05501f), f, splat(0.24221f)), f, splat(0.69328f)), f, splat(1));
    return series * (vec)((uvec)rounded << 23);
}

/* For positive, normal x only. */
INLINE vec log_of(vec x) {
    ivec exponent = ((ivec)x - 0x3F3504F3) >> 23;
    vec m = (vec)((uvec)x - ((uvec)exponent << 23)); /* from sqrt(1/2) to sqrt(2) */
    vec s = (m - 1) / (m + 1), square = s * s;       /* log m = 2 atanh s */
    vec series = fmadd(splat(2.0f / 9), square, splat(2.0f / 7));
    series = fmadd(series, square, splat(2.0f / 5));
    series = fmadd(series, square, splat(2.0f / 3));
    vec n = to_float(exponent);
    return fmadd(n, splat(LN2_HIGH), fmadd(n, splat(LN2_LOW), fmadd(series * square, s, s + s)));
}

INLINE vec tanh_of(vec x) {
    vec square = x * x; /* near 0 the quotient below would cancel */
    vec series = fmadd(splat(62.0f / 2835), square, splat(-17.0f / 315));
    series = fmadd(series, square, splat(2.0f / 15));
    series = fmadd(series, square, splat(-1.0f / 3));
    vec e = exp_of(absolute(x) * -2);
    vec far = (vec)((uvec)((1 - e) / (1 + e)) | ((uvec)x & 0x80000000));
    return blend(square < 0.09f, fmadd(series * square, x, x), far);
}

INLINE vec soft_capped(vec x, float cap) { return cap * tanh_of(x / cap); }

/* x * sigmoid(u) */
INLINE vec times_sigmoid(vec x, vec u) { return x / (1 + exp_of(min_vec(splat(88), -u))); }

/* log(1 + exp(x)). The quotient makes up for what 1 + e loses of a small e. */
INLINE vec softplus_of(vec x) {
    vec e = exp_of(-absolute(x)), sum = 1 + e;
    return max_vec(splat(0), x) + blend(sum == 1, e, log_of(sum) * (e / (sum - 1)));
}

/* x times the normal distribution's function at x, which is within 1e-7: Abramowitz and Stegun's 7.1.26. */
INLINE vec gelu_of(vec x) {
    vec t = 1 / fmadd(absolute(x), splat(0.2316419f), splat(1));
    vec series = fmadd(splat(0.5307027145f), t, splat(-0.7265760135f));
    series = fmadd(series, t, splat(0.7107068705f));
    series = fmadd(series, t, splat(-0.142248368f));
    series = fmadd(series, t, splat(0.127414796f));
    vec tail = series * t * exp_of(x * x * -0.5f);
    return x * blend(x < 0, tail, 1 - tail);
}

static const float SWIGLU_ALPHA = 1.702f, SWIGLU_LIMIT = 7, SILU_LIMIT = 10; /* as in ops.py */

INLINE vec activate(vec x, enum activation activation) {
    switch (activation) {
    case SILU: return times_sigmoid(x, x);
    case GELU: return gelu_of(x);
    case GELU_TANH: /* (1 + tanh y) / 2 = sigmoid(2 y) */
        return times_sigmoid(x, x * fmadd(x * x, splat(0.0713548163f), splat(1.59576912f)));
    case RELU_SQUARED: x = max_vec(splat(0), x); return x * x;
    case SIGMOID: return times_sigmoid(splat(1), x);
    case CLAMPED_GATE: x = min_vec(splat(SWIGLU_LIMIT), x); return times_sigmoid(x, SWIGLU_ALPHA * x);
    case CLAMPED_UP: return max_vec(splat(-SWIGLU_LIMIT), min_vec(splat(SWIGLU_LIMIT), x)) + 1;
    case LIMITED_GATE: x = min_vec(splat(SILU_LIMIT), x); return times_sigmoid(x, x);
    case LIMITED_UP: return max_vec(splat(-SILU_LIMIT), min_vec(splat(SILU_LIMIT), x));
    default: return x;
    }
}

/* What is applied to the other half of a gated matrix. */
INLINE enum activation up_activation(enum activation gate) {
    return gate == CLAMPED_GATE ? CLAMPED_UP : gate == LIMITED_GATE ? LIMITED_UP : IDENTITY;
}
