// Vectors of eight floats: AVX2 instructions where the build has them, the compiler's generic vectors elsewhere.
#pragma once

#include <math.h>
#include <string.h>

#include "api.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

enum { LANES = 8 };

typedef float vec __attribute__((vector_size(32)));
typedef int32_t ivec __attribute__((vector_size(32)));
typedef uint32_t uvec __attribute__((vector_size(32)));
typedef float unaligned_vec __attribute__((vector_size(32), aligned(1), may_alias));

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

INLINE vec splat(float x) { return (vec){x, x, x, x, x, x, x, x}; }
INLINE vec load(const void *p) { return *(const unaligned_vec *)p; }
INLINE void store(float *p, vec v) { *(unaligned_vec *)p = v; }

// The lanes from `first` up to `end`. Either may lie outside the vector.
INLINE ivec lanes_between(int32_t first, int32_t end) {
    ivec lane = {0, 1, 2, 3, 4, 5, 6, 7};
    return (lane >= first) & (lane < end);
}

// vmax and vmin return b if either is NaN.
#ifdef __AVX2__
INLINE vec fmadd(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec pick(ivec mask, vec yes, vec no) { return _mm256_blendv_ps(no, yes, (vec)mask); }
INLINE vec vmax(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec vmin(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE unsigned lane_bits(ivec mask) { return _mm256_movemask_ps((vec)mask); }
#else
INLINE vec fmadd(vec a, vec b, vec c) { return a * b + c; }
INLINE vec pick(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec vmax(vec a, vec b) { return pick(a > b, a, b); }
INLINE vec vmin(vec a, vec b) { return pick(a < b, a, b); }
INLINE unsigned lane_bits(ivec mask) {
    unsigned bits = 0;
    for (int i = 0; i < LANES; i++) bits |= mask[i] & 1 << i;
    return bits;
}
#endif

INLINE vec only(ivec mask, vec v) { return (vec)(mask & (ivec)v); }

// The end of a row goes through the same vector arithmetic as the rest: `left` is how many floats remain.
INLINE vec load_part(const float *p, i64 left, float padding) {
    if (__builtin_expect(left >= LANES, 1)) return load(p);
    float lanes[LANES];
    UNROLL for (int i = 0; i < LANES; i++)
        lanes[i] = i < left ? p[i] : padding;
    return load(lanes);
}

INLINE void store_part(float *p, i64 left, vec v) {
    if (__builtin_expect(left >= LANES, 1)) {
        store(p, v);
    } else {
        UNROLL for (int i = 0; i < LANES; i++)
            if (i < left) p[i] = v[i];
    }
}

INLINE float sum_lanes(vec v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

INLINE float max_lane(vec v) {
    v = vmax(v, (vec){v[4], v[5], v[6], v[7], v[0], v[1], v[2], v[3]});
    v = vmax(v, (vec){v[2], v[3], v[0], v[1], v[6], v[7], v[4], v[5]});
    return v[0] > v[1] ? v[0] : v[1];
}

INLINE void transpose(vec v[LANES]) {
    vec t[LANES];
#ifdef __AVX2__
    UNROLL for (int i = 0; i < LANES; i += 4) {
        vec a = _mm256_unpacklo_ps(v[i], v[i + 1]), b = _mm256_unpacklo_ps(v[i + 2], v[i + 3]);
        vec c = _mm256_unpackhi_ps(v[i], v[i + 1]), d = _mm256_unpackhi_ps(v[i + 2], v[i + 3]);
        t[i] = _mm256_shuffle_ps(a, b, 0x44), t[i + 1] = _mm256_shuffle_ps(a, b, 0xee);
        t[i + 2] = _mm256_shuffle_ps(c, d, 0x44), t[i + 3] = _mm256_shuffle_ps(c, d, 0xee);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        v[i] = _mm256_permute2f128_ps(t[i], t[i + 4], 0x20);
        v[i + 4] = _mm256_permute2f128_ps(t[i], t[i + 4], 0x31);
    }
#else
    memcpy(t, v, sizeof t);
    for (int i = 0; i < LANES; i++)
        for (int j = 0; j < LANES; j++) v[i][j] = t[j][i];
#endif
}
