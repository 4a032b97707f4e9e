// The operations of simd.h in AVX-512 F, BW and DQ.
#pragma once

#include <immintrin.h>

#include "vector.h"

INLINE vec fmadd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE unsigned lane_bits(ivec mask) { return _mm512_movepi32_mask((__m512i)mask); }
INLINE vec pick(ivec mask, vec yes, vec no) { return _mm512_mask_blend_ps(lane_bits(mask), no, yes); }
INLINE vec vmax(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec vmin(vec a, vec b) { return _mm512_min_ps(a, b); }

INLINE vec widen_float16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE vec widen_bfloat16(const void *p) { return (vec)((uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)) << 16); }
INLINE vec widen_int8(const void *p) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(p))); }

INLINE vec widen_float8_or_nan(const void *p) {
    __m256i bits = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(p)), 7);
    return _mm512_cvtph_ps(bits ^ (_mm256_add_epi16(bits, _mm256_set1_epi16(0x80)) & _mm256_set1_epi16(0x4000)));
}

INLINE Line widen_float8(const void *p) {
    __m512i bits = _mm512_slli_epi16(_mm512_cvtepi8_epi16(_mm256_loadu_si256(p)), 7) & _mm512_set1_epi16(~0x4000);
    return (Line){_mm512_cvtph_ps(_mm512_castsi512_si256(bits)), _mm512_cvtph_ps(_mm512_extracti64x4_epi64(bits, 1))};
}

// Interleaving the two halves four times over transposes 16 rows.
INLINE void transpose(vec v[LANES]) {
    ivec low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, high = low + 8;
    UNROLL for (int round = 0; round < 4; round++) {
        vec t[LANES];
        UNROLL for (int i = 0; i < LANES; i++)
            t[i] = _mm512_permutex2var_ps(v[i / 2], (__m512i)(i % 2 ? high : low), v[i / 2 + 8]);
        UNROLL for (int i = 0; i < LANES; i++)
            v[i] = t[i];
    }
}
