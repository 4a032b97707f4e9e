// Widens NVFP4 codes to float32, exactly. Weights come out NVFP4_GAIN times too small: 16 for the code, and 256 for
// its group's scale.
//
// A *quad* holds the codes of 4 lines in one vector. load_pair takes the first or second pair of lines from it, and
// widen_codes one line from a pair.
#pragma once

#include "simd.h"

enum { NVFP4_GAIN = 16 * 256, QUAD_BYTES = sizeof(vec) };

// Which of a quad's bytes has an output's code for an input: in its low nibble for inputs 0 and 1, else in its high.
INLINE i64 code_place(i64 output, i64 input) { return output % LANES * 4 + input % 2 * 2 + output / LANES; }

#ifdef __AVX512F__
// One vector holds all 16 values, and a permutation reads only the low 4 bits of each index.
typedef Line Scales;

INLINE Scales load_scales(const uint8_t *group) { return widen_float8(group); }
INLINE uvec load_pair(const uint8_t *quad, int pair) { return (uvec)load(quad) >> 4 * pair; }

INLINE vec look_up(uvec codes) {
    const vec values = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, 0, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    return _mm512_permutexvar_ps((__m512i)codes, values / 16);
}

INLINE Line widen_codes(uvec pair, int line, const Scales *s) {
    return (Line){look_up(pair >> 16 * line) * s->low, look_up(pair >> (16 * line + 8)) * s->high};
}
#else
// A code of value v looks up the byte 192 + 8 v. As the third byte of an otherwise zero float32, that is the normal
// number 2^-126 (1.5 + v / 16), and one exact multiply-add turns it into v / 16 times the group's scale.
typedef struct {
    Line factor, offset;
} Scales;

#ifdef __AVX2__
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

INLINE uvec load_pair(const uint8_t *quad, int pair) { return look_up((uvec)load(quad) >> 4 * pair & 0x0f0f0f0f); }

INLINE Line widen_codes(uvec pair, int line, const Scales *s) {
    return (Line){fmadd(as_third_byte(pair, 2 * line), s->factor.low, s->offset.low),
                  fmadd(as_third_byte(pair, 2 * line + 1), s->factor.high, s->offset.high)};
}
#endif
