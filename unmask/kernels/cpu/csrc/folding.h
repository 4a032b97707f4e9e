// Turns NVFP4 weights into int8 ones as they are read, so that a product has no group scales left to apply.
//
// In place of its scale, a group stores its *share* of its output's largest scale, in 256ths. A code is *folded* by
// multiplying its value by FOLDED_GAIN and by that share, and rounding. That takes about 9 instructions a vector. Only
// with AVX-512 VNNI is that quick enough for a batch of one row, which must fold too, or its result would differ.
#pragma once

#include "dot_int8.h"
#include "panels.h"

enum { FOLDED_GAIN = 20 };

// An E4M3's magnitude, in units of 2^-9.
INLINE i64 scale_units(uint8_t bits) { return bits & 0x78 ? (8 + (bits & 7)) << ((bits >> 3 & 15) - 1) : bits & 7; }

// Turns an output's scales into shares, and returns what a folded weight of 1 is then worth.
INLINE float scales_to_shares(uint8_t *panel, i64 groups, i64 output) {
    i64 largest = 1;
    for (i64 g = 0; g < groups; g++) largest = max(largest, scale_units(panel[g * GROUP_BYTES + output]));
    float per_unit = 256.0f / largest;
    for (uint8_t *group = panel; group < panel + groups * GROUP_BYTES; group += GROUP_BYTES) {
        for (int q = 0; group[output] & 0x80 && q < GROUP / 4; q++)  // a share has no sign, so the codes take it
            ((uint32_t *)(group + PANEL + q * QUAD_BYTES))[output % LANES] ^= 0x08080808u << output / LANES * 4;
        group[output] = min(255, scale_units(group[output]) * per_unit + 0.5f);  // 255 folds every code as 256 would
    }
    return largest * 0x1p-9f / FOLDED_GAIN;
}

#ifdef __AVX512VNNI__
enum { FOLDS = true };

// Each lane has its own one of `bytes` at the `places`, and zeros between.
INLINE Register spread(const uint8_t *bytes, uint32_t places) {
    Register repeated = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)bytes));
    return _mm512_shuffle_epi8(repeated, (Register)((uvec)lane_numbers() * 0x01010101 | ~places));
}

// The weight bytes of the codes, each folded with its lane's share.
INLINE uvec folded(uvec codes, const uint8_t *shares) {
#define TABLE 0, 10, 20, 30, 40, 60, 80, 120, 0, -10, -20, -30, -40, -60, -80, -120
    static const int8_t table[] = {TABLE, TABLE, TABLE, TABLE};
#undef TABLE
    Register values = _mm512_shuffle_epi8((Register)load(table), (Register)codes);
    uint16_t offset = WEIGHT_OFFSET << 8 | 128;  // with a half, so that each product's high byte is the nearest
    hvec even = (hvec)_mm512_maddubs_epi16(spread(shares, 0x00ff00ff), values) + offset;
    hvec odd = (hvec)_mm512_maddubs_epi16(spread(shares, 0xff00ff00), values) + offset;
    uvec high_bytes = ((uvec)lane_numbers() & 3) * 0x40004 + 0x30001;
    return (uvec)_mm512_mask_shuffle_epi8((Register)odd, 0x5555555555555555, (Register)even, (Register)high_bytes);
}
#else
enum { FOLDS = false };

INLINE uvec folded(uvec codes, const uint8_t *shares) { __builtin_unreachable(); }
#endif
