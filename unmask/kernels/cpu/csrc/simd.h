// Operations on vectors. Each instruction set's header gives the same few; the rest are built from those.
//
// vmax and vmin return their second argument if either is NaN. widen_float8 reads E4M3 bits as a float16's, so its
// results are FLOAT8_GAIN times too small, and it takes NaN for a number. widen_float8_or_nan is slower and does not:
// adding 1 to a code carries out of its 7 bits only for NaN, and that carry sets the exponent's top bit.
#pragma once

#if defined(__AVX512F__)
#include "simd_avx512.h"
#elif defined(__AVX2__)
#include "simd_avx2.h"
#else
#include "simd_portable.h"
#endif

enum { FLOAT8_GAIN = 256 };

INLINE ivec lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ivec)load(numbers);
}

// The lanes from `first` up to `end`. Either may lie outside the vector.
INLINE ivec lanes_between(int32_t first, int32_t end) { return (lane_numbers() >= first) & (lane_numbers() < end); }

INLINE vec only(ivec mask, vec v) { return (vec)(mask & (ivec)v); }

// The end of a row goes through the same vector arithmetic as the rest: `left` is how many floats remain.
INLINE vec load_part(const float *p, i64 left, float padding) {
    if (__builtin_expect(left >= LANES, 1)) return load(p);
#ifdef __AVX512F__
    return _mm512_mask_loadu_ps(splat(padding), (1 << max(0, left)) - 1, p);
#else
    float lanes[LANES];
    UNROLL for (int i = 0; i < LANES; i++)
        lanes[i] = i < left ? p[i] : padding;
    return load(lanes);
#endif
}

INLINE void store_part(float *p, i64 left, vec v) {
    if (__builtin_expect(left >= LANES, 1)) return store(p, v);
#ifdef __AVX512F__
    _mm512_mask_storeu_ps(p, (1 << max(0, left)) - 1, v);
#else
    UNROLL for (int i = 0; i < LANES; i++)
        if (i < left) p[i] = v[i];
#endif
}

#ifdef __AVX512F__
INLINE float sum_lanes(vec v) { return _mm512_reduce_add_ps(v); }
INLINE float max_lane(vec v) { return _mm512_reduce_max_ps(v); }
#else
INLINE float sum_lanes(vec v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

INLINE float max_lane(vec v) {
    v = vmax(v, (vec){v[4], v[5], v[6], v[7], v[0], v[1], v[2], v[3]});
    v = vmax(v, (vec){v[2], v[3], v[0], v[1], v[6], v[7], v[4], v[5]});
    return v[0] > v[1] ? v[0] : v[1];
}
#endif
