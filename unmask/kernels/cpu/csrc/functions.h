// Exponentials, activations and the RMS norm, on vectors. NaN in gives NaN out.
#pragma once

#include "simd.h"

// exp(x) = power * (1 + the result), for x in [-88, 89]. The power is 0 at the lower end and infinite at the upper.
INLINE vec split_exp(vec x, vec *power) {
    vec shifter = splat(0x1.8p23f + 127);  // adding it leaves a rounded, biased exponent in the low bits
    vec shifted = fmadd(x, splat(1.44269504f), shifter), n = shifted - shifter;
    *power = (vec)((uvec)shifted << 23);
    vec r = fmadd(n, splat(2.12194440e-4f), fmadd(n, splat(-0.693359375f), x));  // x - n ln 2, in two parts
    vec series = fmadd(r, splat(1.39336e-3f), splat(8.36915e-3f));
    series = fmadd(r, series, splat(4.166646e-2f));
    series = fmadd(r, series, splat(0.16666505f));
    series = fmadd(r, series, splat(0.5f));
    return fmadd(r * r, series, r);
}

INLINE vec clamp(vec x, float low, float high) { return vmin(splat(high), vmax(splat(low), x)); }

INLINE vec bounded_exp(vec x) {
    vec power, rest = split_exp(x, &power);
    return (rest + 1) * power;
}

// Exactly 1 at 0, and exactly 0 from -88 down.
INLINE vec vexp(vec x) { return bounded_exp(clamp(x, -88, 89)); }

INLINE vec vtanh(vec x) {
    vec power, rest = split_exp(clamp(x + x, -20, 20), &power);
    vec less_one = fmadd(rest, power, power - 1);
    return less_one / (less_one + 2);
}

// The normal distribution's CDF, by formula 7.1.26 of Abramowitz and Stegun.
INLINE vec normal_cdf(vec x) {
    vec z = vmax(-x, x) * 0.70710678f, t = 1 / fmadd(z, splat(0.3275911f), splat(1));
    vec series = fmadd(t, splat(1.061405429f), splat(-1.453152027f));
    series = fmadd(t, series, splat(1.421413741f));
    series = fmadd(t, series, splat(-0.284496736f));
    series = fmadd(t, series, splat(0.254829592f));
    vec tail = series * t * vexp(-z * z) * 0.5f;
    return pick(x < 0, tail, 1 - tail);
}

INLINE vec activated(vec x, i64 activation) {
    switch (activation) {
        case SILU:
            return x / (1 + vexp(-x));
        case GELU:
            return x * normal_cdf(x);
        case GELU_TANH:
            return x / (1 + vexp(x * fmadd(x * x, splat(-0.0713548163f), splat(-1.59576912f))));
        default:
            return 1 / (1 + vexp(-x));
    }
}

INLINE void norm_row(const float *x, const float *weight, i64 width, float eps, float *out) {
    vec even = {0}, odd = {0};
    for (i64 i = 0; i < width; i += 2 * LANES) {
        vec a = load_part(x + i, width - i, 0), b = load_part(x + i + LANES, width - i - LANES, 0);
        even = fmadd(a, a, even), odd = fmadd(b, b, odd);
    }
    float scale = 1 / sqrtf(sum_lanes(even + odd) / width + eps);
    for (i64 i = 0; i < width; i += LANES) {
        vec normed = load_part(x + i, width - i, 0) * scale;
        store_part(out + i, width - i, weight ? normed * load_part(weight + i, width - i, 0) : normed);
    }
}
