// The integer instructions of each instruction set, and how weights become their bytes.
//
// dot(sums, weights, x) adds to each 32-bit lane the products of its 4 weight bytes with the 4 signed bytes of x.
// With NARROW_SUMS a lane holds two 16-bit sums instead, one for each pair of bytes, and widen_sums adds those two up.
// Weight bytes are unsigned, and WEIGHT_OFFSET stands for an int8 weight of 0.
#pragma once

#include "simd.h"

typedef uint16_t hvec __attribute__((vector_size(sizeof(vec))));

INLINE uvec repeat(uint32_t x) { return x + (uvec){0}; }
INLINE vec to_floats(uvec x) { return __builtin_convertvector((ivec)x, vec); }

#ifdef __AVX512F__
#define X86(name, ...) (uvec) _mm512_##name(__VA_ARGS__)
typedef __m512i Register;
#elif defined(__AVX2__)
#define X86(name, ...) (uvec) _mm256_##name(__VA_ARGS__)
typedef __m256i Register;
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
enum { WEIGHT_OFFSET = 128 };

INLINE uvec dot(uvec sums, uvec weights, uint32_t x) {
#ifdef __AVX512VNNI__
    return X86(dpbusd_epi32, (Register)sums, (Register)weights, (Register)repeat(x));
#else
    return X86(dpbusd_avx_epi32, (Register)sums, (Register)weights, (Register)repeat(x));
#endif
}

#elif defined(__AVX2__)
#define NARROW_SUMS
enum { WEIGHT_OFFSET = 128 };

// A pair's sum saturates, so the caller bounds it. The sum of several pairs wraps.
INLINE uvec dot(uvec sums, uvec weights, uint32_t x) {
    return (uvec)((hvec)sums + (hvec)X86(maddubs_epi16, (Register)weights, (Register)repeat(x)));
}

// Each lane's two 16-bit sums, times the two 16-bit `factors`.
INLINE uvec widen_sums(uvec sums, uint32_t factors) {
    return X86(madd_epi16, (Register)sums, (Register)repeat(factors));
}

#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
enum { WEIGHT_OFFSET = 0 };  // both operands are signed

typedef union {
    uvec whole;
    int32x4_t half[2];
} Halves;

INLINE uvec dot(uvec sums, uvec weights, uint32_t x) {
    Halves s = {sums}, w = {weights};
    UNROLL for (int i = 0; i < 2; i++)
        s.half[i] = vdotq_s32(s.half[i], (int8x16_t)w.half[i], (int8x16_t)vdupq_n_u32(x));
    return s.whole;
}

#else
enum { WEIGHT_OFFSET = 128 };

// One product fits 16 bits, which is the width that every vector unit multiplies.
INLINE uvec dot(uvec sums, uvec weights, uint32_t x) {
    typedef int16_t signed_hvec __attribute__((vector_size(sizeof(vec))));
    ivec even = (ivec)(((hvec)weights & 255) * (hvec)((signed_hvec)repeat(x << 8) >> 8));
    ivec odd = (ivec)(((hvec)weights >> 8) * (hvec)((signed_hvec)repeat(x) >> 8));
    ivec first = ((ivec)((uvec)even << 16) >> 16) + ((ivec)((uvec)odd << 16) >> 16);
    return sums + (uvec)(first + (even >> 16) + (odd >> 16));
}
#endif

// Keeps the compiler from regrouping or reordering chains of sums, which would take more registers than there are.
INLINE void pin(uvec *sums) {
#if defined(__AVX2__) && defined(__OPTIMIZE__)
    __asm__ volatile("" : "+v"(*sums));
#endif
}

// The weight bytes of stored int8 weights, which have 128 added.
INLINE uvec int8_bytes(const uint8_t *stored) { return (uvec)load(stored) ^ (WEIGHT_OFFSET ? 0 : 0x80808080); }

// Stores the low byte of each lane, side by side.
INLINE void store_low_bytes(uint32_t *out, uvec x) {
#ifdef __AVX512F__
    _mm_storeu_si128((void *)out, _mm512_cvtepi32_epi8((Register)x));
#elif defined(X86)
    uvec gathered = X86(shuffle_epi8, (Register)x, (Register)repeat(0x0c080400));
    out[0] = gathered[0], out[1] = gathered[4];
#else
    UNROLL for (int i = 0; i < LANES; i++)
        ((uint8_t *)out)[i] = x[i];
#endif
}

// The weight byte of each NVFP4 code: NVFP4_OFFSET plus twice its value.
enum { NVFP4_OFFSET = 48 };

INLINE uvec nvfp4_bytes(uvec codes) {
#define TABLE 48, 49, 50, 51, 52, 54, 56, 60, 48, 47, 46, 45, 44, 42, 40, 36
#ifdef X86
    static const uint8_t table[] = {TABLE, TABLE, TABLE, TABLE};
    return X86(shuffle_epi8, (Register)load(table), (Register)codes);
#elif defined(__ARM_FEATURE_DOTPROD)
    Halves bytes = {codes};
    UNROLL for (int i = 0; i < 2; i++)
        bytes.half[i] = (int32x4_t)vqtbl1q_u8((uint8x16_t){TABLE}, (uint8x16_t)bytes.half[i]);
    return bytes.whole;
#else
    return look_up(codes) >> 2 & 0x3f3f3f3f;
#endif
#undef TABLE
}
