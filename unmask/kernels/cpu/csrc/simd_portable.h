// The operations of simd.h on the compiler's generic vectors.
#pragma once

#include "vector.h"

INLINE vec fmadd(vec a, vec b, vec c) { return a * b + c; }
INLINE vec pick(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec vmax(vec a, vec b) { return pick(a > b, a, b); }
INLINE vec vmin(vec a, vec b) { return pick(a < b, a, b); }
INLINE unsigned lane_bits(ivec mask) {
    unsigned bits = 0;
    for (int i = 0; i < LANES; i++) bits |= mask[i] & 1 << i;
    return bits;
}

INLINE vec widen_float16(const void *p) {
    uint16_t __attribute__((vector_size(16))) halves;
    memcpy(&halves, p, sizeof halves);
    uvec bits = __builtin_convertvector(halves, uvec), magnitude = (bits & 0x7fff) << 13;
    uvec not_finite = (uvec)((ivec)(magnitude + 0x70800000) >> 31) & 0x7f800000;
    return (vec)((uvec)((vec)magnitude * 0x1p112f) | not_finite | (bits & 0x8000) << 16);
}

INLINE vec widen_bfloat16(const void *p) {
    uint16_t __attribute__((vector_size(16))) halves;
    memcpy(&halves, p, sizeof halves);
    return (vec)(__builtin_convertvector(halves, uvec) << 16);
}

INLINE vec widen_int8(const void *p) {
    float values[LANES];
    for (int i = 0; i < LANES; i++) values[i] = ((const int8_t *)p)[i];
    return load(values);
}

INLINE vec widen_float8_or_nan(const void *p) {
    uint16_t bits[LANES];
    for (int i = 0; i < LANES; i++) bits[i] = ((const int8_t *)p)[i] * 128, bits[i] ^= (bits[i] + 0x80) & 0x4000;
    return widen_float16(bits);
}

INLINE Line widen_float8(const void *p) {
    uint16_t bits[PANEL];
    for (int i = 0; i < PANEL; i++) bits[i] = ((const int8_t *)p)[i] * 128 & ~0x4000;
    return (Line){widen_float16(bits), widen_float16(bits + LANES)};
}

INLINE void transpose(vec v[LANES]) {
    vec t[LANES];
    memcpy(t, v, sizeof t);
    for (int i = 0; i < LANES; i++)
        for (int j = 0; j < LANES; j++) v[i][j] = t[j][i];
}
