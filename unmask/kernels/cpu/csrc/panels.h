// How weights lie in memory, and how they widen to float32.
//
// A panel holds PANEL outputs, input by input, so that one input's weights (a *line*) fill two vectors.
//   float32, float16  [in][16] in order.
//   bfloat16          [in][16], output j beside output j + 8: a shift and a mask widen them.
//   NVFP4             per group of 16 inputs, 16 scale bytes and then 4 quads. A quad is 4 lines in 32 code bytes.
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

// Which of a quad's bytes has an output's code for an input: in its low nibble for inputs 0 and 1, else in its high.
INLINE i64 code_place(i64 output, i64 input) { return output % LANES * 4 + input % 2 * 2 + output / LANES; }

// A code of value v looks up the byte 192 + 8 v. As the third byte of an otherwise zero float32, that is the normal
// number 2^-126 (1.5 + v / 16), and one exact multiply-add turns it into v times the group's scale. The scale's E4M3
// bits are read as a float16, which is 256 times too small, so weights come out NVFP4_GAIN times too small.
enum { NVFP4_GAIN = 16 * 256 };

typedef struct {
    Line factor, offset;
} Scales;

#ifdef __AVX2__
INLINE vec widen_float16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }

INLINE Line widen_float8(const void *p) {
    __m256i bits = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(p)), 7) & _mm256_set1_epi16(~0x4000);
    return (Line){_mm256_cvtph_ps(_mm256_castsi256_si128(bits)), _mm256_cvtph_ps(_mm256_extracti128_si256(bits, 1))};
}

INLINE uvec look_up(uvec codes) {
    static const uint8_t table[] = {192, 196, 200, 204, 208, 216, 224, 240, 192, 188, 184, 180, 176, 168, 160, 144};
    __m256i both_halves = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (uvec)_mm256_shuffle_epi8(both_halves, (__m256i)codes);
}

// Three different instructions, as shuffles alone would queue for one execution port.
INLINE vec as_third_byte(uvec words, int byte) {
    if (byte == 2) return (vec)(words & 0xff0000);
    if (byte == 3) return (vec)_mm256_maddubs_epi16((__m256i)words, _mm256_set1_epi32(1 << 24));
    uvec places = (uvec){0, 4, 8, 12, 0, 4, 8, 12} + byte;
    return (vec)_mm256_shuffle_epi8((__m256i)words, (__m256i)(places << 16 | 0x80008080));
}
#else
INLINE vec widen_float16(const void *p) {
    uint16_t __attribute__((vector_size(16))) halves;
    memcpy(&halves, p, sizeof halves);
    uvec bits = __builtin_convertvector(halves, uvec), magnitude = (bits & 0x7fff) << 13;
    uvec not_finite = (uvec)((ivec)(magnitude + 0x70800000) >> 31) & 0x7f800000;
    return (vec)((uvec)((vec)magnitude * 0x1p112f) | not_finite | (bits & 0x8000) << 16);
}

INLINE Line widen_float8(const void *p) {
    uint16_t bits[PANEL];
    for (int i = 0; i < PANEL; i++) bits[i] = ((const int8_t *)p)[i] * 128 & ~0x4000;
    return (Line){widen_float16(bits), widen_float16(bits + LANES)};
}

// By arithmetic, four bytes to a lane: for magnitude bits m, 2 |v| is m, plus m - 4 from 4 up, plus 2 at 7.
INLINE uvec look_up(uvec codes) {
    uvec upper = codes >> 2 & 0x01010101, negative = codes >> 3 & 0x01010101;
    uvec twice = (codes & 0x07070707) + (codes & (upper | upper << 1)) + ((upper & codes & codes >> 1) << 1);
    return 0xc0c0c0c0 + (twice << 2) - ((twice & ((negative << 4) - negative)) << 3);
}

INLINE vec as_third_byte(uvec words, int byte) { return (vec)(words >> 8 * byte << 24 >> 8); }
#endif

INLINE Scales load_scales(const uint8_t *group) {
    Line s = widen_float8(group);
    return (Scales){{s.low * 0x1p126f, s.high * 0x1p126f}, {s.low * -1.5f, s.high * -1.5f}};
}

// The looked-up bytes of a quad's first or second pair of lines.
INLINE uvec load_pair(const uint8_t *quad, int pair) { return look_up((uvec)load(quad) >> 4 * pair & 0x0f0f0f0f); }

INLINE Line widen_codes(uvec pair, int line, const Scales *s) {
    return (Line){fmadd(as_third_byte(pair, 2 * line), s->factor.low, s->offset.low),
                  fmadd(as_third_byte(pair, 2 * line + 1), s->factor.high, s->offset.high)};
}

// One line of an unquantized panel.
INLINE Line widen(i64 format, const uint8_t *line) {
    if (format == BFLOAT16) return (Line){(vec)((uvec)load(line) << 16), (vec)((uvec)load(line) & 0xffff0000)};
    if (format == FLOAT16) return (Line){widen_float16(line), widen_float16(line + 16)};
    return (Line){load(line), load(line + 32)};
}
