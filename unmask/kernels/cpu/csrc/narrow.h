// Arrays in float32, bfloat16 or FP8, as the KV cache and bfloat16 activations are held.
#pragma once

#include "functions.h"

INLINE i64 value_bytes(i64 format) { return format == FLOAT32 ? 4 : format == BFLOAT16 ? 2 : 1; }

// How many times too small load_values gives them.
INLINE float value_gain(int format) { return format == FP8 ? FLOAT8_GAIN : 1; }

INLINE vec load_values(int format, const uint8_t *p) {
    return format == FLOAT32 ? load(p) : format == BFLOAT16 ? widen_bfloat16(p) : widen_float8_or_nan(p);
}

// Both give the nearest value, with ties to even, in each lane's low bits.
INLINE uvec to_bfloat16(vec x) {
    uvec bits = (uvec)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (uvec)pick(x == x, (vec)rounded, (vec)((uvec){0} + 0x7fc0));
}

// E4M3, saturating at 448.
INLINE uvec to_float8(vec x) {
    vec magnitude = vmin(splat(448), (vec)((uvec)x & 0x7fffffff)), shifter = splat(0x1p14f);  // its last bit is 2^-9
    uvec bits = (uvec)magnitude, normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    vec code = pick(magnitude < 0x1p-6f, (vec)((uvec)(magnitude + shifter) - (uvec)shifter), (vec)normal);
    return (uvec)pick(x == x, code, (vec)((uvec){0} + 0x7f)) | ((uvec)x >> 24 & 0x80);
}

INLINE void store_bfloat16(void *p, vec x) {
    typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
    halves values = __builtin_convertvector(to_bfloat16(x), halves);
    memcpy(p, &values, sizeof values);
}

// Writes `count` values, `stride` values apart.
INLINE void store_values(i64 format, uint8_t *out, i64 stride, const float *x, i64 count) {
    if (format == FLOAT32)
        for (i64 i = 0; i < count; i++) ((float *)out)[i * stride] = x[i];
    for (i64 i = 0; format != FLOAT32 && i < count; i += LANES) {
        vec part = load_part(x + i, count - i, 0);
        uvec codes = format == BFLOAT16 ? to_bfloat16(part) : to_float8(part);
        for (i64 j = 0; j < min(LANES, count - i); j++) {
            if (format == BFLOAT16)
                ((uint16_t *)out)[(i + j) * stride] = codes[j];
            else
                out[(i + j) * stride] = codes[j];
        }
    }
}
