// How weights lie in memory, and how they widen to float32.
//
// A panel holds PANEL outputs, input by input, so that one input's weights (a *line*) fill two vectors.
//   float32, float16  [in][16] in order.
//   bfloat16          [in][16], output j beside output j + 8: a shift and a mask widen them.
//   NVFP4             per group of 16 inputs, 16 scale bytes and then 4 quads. A quad is 4 lines in 32 code bytes,
//                     ordered so that two byte lookups and an interleave give lines in the bfloat16 layout.
#pragma once

#include "simd.h"

enum { GROUP = 16, QUAD_BYTES = 32, GROUP_BYTES = PANEL + 4 * QUAD_BYTES };

typedef struct {
    vec low, high;
} Line;

INLINE i64 line_bytes(i64 format) { return format == NVFP4 ? GROUP_BYTES / GROUP : format == FLOAT32 ? 64 : 32; }

INLINE uint8_t *panel_data(const Weight *w, i64 expert, i64 panel) {
    return w->data + (expert * w->panels + panel) * w->panel_bytes;
}

// Where an output sits in its line.
INLINE i64 place(i64 format, i64 output) { return format == BFLOAT16 ? output % 8 * 2 + output / 8 : output; }

// Where an output's code byte sits in a quad, for its first pair of inputs. The second pair's is 8 further on.
INLINE i64 code_place(i64 output) { return place(BFLOAT16, output) / 8 * 16 + place(BFLOAT16, output) % 8; }

INLINE Line widen_bfloat16(uvec pairs) { return (Line){(vec)(pairs << 16), (vec)(pairs & 0xffff0000)}; }

// Codes widen to 256 times their value and scales to 1/256 of theirs, which is what E4M3 bits mean in a float16.
#define CODE_HIGH_BYTES 0, 0x43, 0x43, 0x43, 0x44, 0x44, 0x44, 0x44, 0x80, 0xc3, 0xc3, 0xc3, 0xc4, 0xc4, 0xc4, 0xc4
#define CODE_LOW_BYTES 0, 0, 0x80, 0xc0, 0, 0x40, 0x80, 0xc0, 0, 0, 0x80, 0xc0, 0, 0x40, 0x80, 0xc0
static const uint8_t HIGH_BYTES[32] = {CODE_HIGH_BYTES, CODE_HIGH_BYTES};
static const uint8_t LOW_BYTES[32] = {CODE_LOW_BYTES, CODE_LOW_BYTES};

#ifdef __AVX2__
INLINE vec widen_float16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }

INLINE Line widen_scales(const void *p) {
    __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(p)), 7) & _mm256_set1_epi16(~0x4000);
    return (Line){_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}

INLINE Line widen_codes(const uint8_t *quad, int line) {
    __m256i bytes = (__m256i)load(quad);
    __m256i codes = (line % 2 ? _mm256_srli_epi16(bytes, 4) : bytes) & _mm256_set1_epi8(15);
    __m256i low = _mm256_shuffle_epi8((__m256i)load(LOW_BYTES), codes);
    __m256i high = _mm256_shuffle_epi8((__m256i)load(HIGH_BYTES), codes);
    return widen_bfloat16((uvec)(line / 2 ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high)));
}
#else
INLINE vec widen_float16(const void *p) {
    uint16_t __attribute__((vector_size(16))) halves;
    memcpy(&halves, p, sizeof halves);
    uvec bits = __builtin_convertvector(halves, uvec), magnitude = (bits & 0x7fff) << 13;
    uvec not_finite = (uvec)((ivec)(magnitude + 0x70800000) >> 31) & 0x7f800000;
    return (vec)((uvec)((vec)magnitude * 0x1p112f) | not_finite | (bits & 0x8000) << 16);
}

INLINE Line widen_scales(const void *p) {
    uint16_t halves[PANEL];
    for (int i = 0; i < PANEL; i++) halves[i] = ((const int8_t *)p)[i] * 128 & ~0x4000;
    return (Line){widen_float16(halves), widen_float16(halves + LANES)};
}

static inline Line widen_codes(const uint8_t *quad, int line) {
    uint16_t values[PANEL];
    UNROLL for (int output = 0; output < PANEL; output++) {
        int code = quad[code_place(output) + line / 2 * 8] >> line % 2 * 4 & 15;
        values[place(BFLOAT16, output)] = HIGH_BYTES[code] << 8 | LOW_BYTES[code];
    }
    return widen_bfloat16((uvec)load(values));
}
#endif

// One line of an unquantized panel.
INLINE Line widen(i64 format, const uint8_t *line) {
    if (format == BFLOAT16) return widen_bfloat16((uvec)load(line));
    if (format == FLOAT16) return (Line){widen_float16(line), widen_float16(line + 16)};
    return (Line){load(line), load(line + 32)};
}
