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

INLINE vec activate(vec x, enum activation activation) {
    if (activation == IDENTITY) return x;
    /* Both are x * sigmoid(u), since (1 + tanh y) / 2 = sigmoid(2 y). */
    vec u = activation == SILU ? x : x * fmadd(x * x, splat(0.0713548163f), splat(1.59576912f));
    return x / (1 + exp_of(min_vec(splat(88), -u)));
}
