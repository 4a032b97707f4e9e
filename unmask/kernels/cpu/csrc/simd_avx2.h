// The operations of simd.h in AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

#include "vector.h"

INLINE vec fmadd(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec pick(ivec mask, vec yes, vec no) { return _mm256_blendv_ps(no, yes, (vec)mask); }
INLINE vec vmax(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec vmin(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE unsigned lane_bits(ivec mask) { return _mm256_movemask_ps((vec)mask); }

INLINE vec widen_float16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE vec widen_bfloat16(const void *p) { return (vec)((uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)) << 16); }
INLINE vec widen_int8(const void *p) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(p))); }

INLINE vec widen_float8_or_nan(const void *p) {
    __m128i bits = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(p)), 7);
    return _mm256_cvtph_ps(bits ^ (_mm_add_epi16(bits, _mm_set1_epi16(0x80)) & _mm_set1_epi16(0x4000)));
}

INLINE Line widen_float8(const void *p) {
    __m256i bits = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(p)), 7) & _mm256_set1_epi16(~0x4000);
    return (Line){_mm256_cvtph_ps(_mm256_castsi256_si128(bits)), _mm256_cvtph_ps(_mm256_extracti128_si256(bits, 1))};
}

INLINE void transpose(vec v[LANES]) {
    vec t[LANES];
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
}
