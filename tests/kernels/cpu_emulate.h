// Plain C in place of the AVX-512 and AVX-VNNI instructions that the kernels use. Included ahead of the sources, it
// lets an AVX2 machine run those builds' logic. It says nothing about their speed.
#include <immintrin.h>
#include <math.h>
#include <stdint.h>

typedef union {
    __m512 ps;
    __m512i si;
    __m512bh bh;
    __m256 half_ps[2];
    __m256i half[2];
    __m128i quarter[4];
    float f[16];
    int32_t i[16];
    int16_t w[32];
    uint16_t uw[32];
    int8_t s8[64];
    uint8_t u8[64];
} Z;

// Defines a function whose result has `value` at each place n of its `field`.
#define EACH(name, field, value, ...)                                                           \
    static inline Z name(__VA_ARGS__) {                                                         \
        Z r;                                                                                    \
        for (int n = 0; n < (int)(sizeof r.field / sizeof *r.field); n++) r.field[n] = (value); \
        return r;                                                                               \
    }
#define V(x) ((Z){.si = (__m512i)(x)})
#define H(x) ((Z){.half = {(x)}})
#define Q(x) ((Z){.quarter = {(x)}})
#define BYTES(j) (b.u8[4 * n + j] * c.s8[4 * n + j])
#define BF16(z, j) ((union { uint32_t bits; float f; }){(uint32_t)z.uw[2 * n + j] << 16}.f)

EACH(z_dpbusd, i, a.i[n] + BYTES(0) + BYTES(1) + BYTES(2) + BYTES(3), Z a, Z b, Z c)
EACH(z_dpbf16, f, fmaf(BF16(b, 0), BF16(c, 0), fmaf(BF16(b, 1), BF16(c, 1), a.f[n])), Z a, Z b, Z c)
EACH(z_maddubs, half, _mm256_maddubs_epi16(a.half[n], b.half[n]), Z a, Z b)
EACH(z_madd, half, _mm256_madd_epi16(a.half[n], b.half[n]), Z a, Z b)
EACH(z_shuffle, half, _mm256_shuffle_epi8(a.half[n], b.half[n]), Z a, Z b)
EACH(z_fmadd, half_ps, _mm256_fmadd_ps(a.half_ps[n], b.half_ps[n], c.half_ps[n]), Z a, Z b, Z c)
EACH(z_max, half_ps, _mm256_max_ps(a.half_ps[n], b.half_ps[n]), Z a, Z b)
EACH(z_min, half_ps, _mm256_min_ps(a.half_ps[n], b.half_ps[n]), Z a, Z b)
EACH(z_cvtph, half_ps, _mm256_cvtph_ps(a.quarter[n]), Z a)
EACH(z_blend, i, mask >> n & 1 ? b.i[n] : a.i[n], unsigned mask, Z a, Z b)
EACH(z_load, f, mask >> n & 1 ? p[n] : a.f[n], Z a, unsigned mask, const float *p)
EACH(z_store, f, mask >> n & 1 ? p[n] = a.f[n] : 0, float *p, unsigned mask, Z a)
EACH(z_permute, i, (index.i[n] & 16 ? b : a).i[index.i[n] & 15], Z a, Z index, Z b)
EACH(z_shift, w, a.uw[n] << count, Z a, int count)
EACH(z_set, w, value, int value)
EACH(z_bytes_to_words, w, a.s8[n], Z a)
EACH(z_bytes_to_ints, i, a.s8[n], Z a)
EACH(z_broadcast, quarter, a.quarter[0], Z a)
EACH(z_blend_bytes, u8, mask >> n & 1 ? b.u8[n] : a.u8[n], uint64_t mask, Z a, Z b)
EACH(z_ints_to_bytes, u8, a.i[n % 16], Z a)
EACH(z_words_to_ints, i, a.uw[n], Z a)
EACH(z_to_floats, f, a.i[n], Z a)

static inline unsigned z_signs(Z a) { return _mm256_movemask_ps(a.half_ps[0]) | _mm256_movemask_ps(a.half_ps[1]) << 8; }

static inline float z_reduce(Z a, int largest) {
    for (int width = 8; width; width /= 2)
        for (int n = 0; n < width; n++) a.f[n] = largest ? fmaxf(a.f[n], a.f[n + width]) : a.f[n] + a.f[n + width];
    return a.f[0];
}

#undef _mm256_dpbusd_avx_epi32
#undef _mm512_slli_epi16
#undef _mm512_extracti64x4_epi64
#undef _mm512_mask_blend_ps
#define _mm256_dpbusd_avx_epi32(a, b, c) z_dpbusd(H(a), H(b), H(c)).half[0]
#define _mm512_dpbusd_epi32(a, b, c) z_dpbusd(V(a), V(b), V(c)).si
#define _mm512_dpbf16_ps(a, b, c) z_dpbf16(V(a), V(b), V(c)).ps
#define _mm512_maddubs_epi16(a, b) z_maddubs(V(a), V(b)).si
#define _mm512_madd_epi16(a, b) z_madd(V(a), V(b)).si
#define _mm512_shuffle_epi8(a, b) z_shuffle(V(a), V(b)).si
#define _mm512_fmadd_ps(a, b, c) z_fmadd(V(a), V(b), V(c)).ps
#define _mm512_max_ps(a, b) z_max(V(a), V(b)).ps
#define _mm512_min_ps(a, b) z_min(V(a), V(b)).ps
#define _mm512_cvtph_ps(a) z_cvtph(H(a)).ps
#define _mm512_mask_blend_ps(mask, a, b) z_blend(mask, V(a), V(b)).ps
#define _mm512_mask_loadu_ps(a, mask, p) z_load(V(a), mask, p).ps
#define _mm512_mask_storeu_ps(p, mask, a) z_store(p, mask, V(a))
#define _mm512_permutex2var_ps(a, index, b) z_permute(V(a), V(index), V(b)).ps
#define _mm512_permutexvar_ps(index, a) z_permute(V(a), V(index), V(a)).ps
#define _mm512_slli_epi16(a, count) z_shift(V(a), count).si
#define _mm512_set1_epi16(value) z_set(value).si
#define _mm512_cvtepi8_epi16(a) z_bytes_to_words(H(a)).si
#define _mm512_cvtepi8_epi32(a) z_bytes_to_ints(Q(a)).si
#define _mm512_broadcast_i32x4(a) z_broadcast(Q(a)).si
#define _mm512_mask_shuffle_epi8(a, mask, b, c) z_blend_bytes(mask, V(a), z_shuffle(V(b), V(c))).si
#define _mm512_cvtepi32_epi8(a) z_ints_to_bytes(V(a)).quarter[0]
#define _mm512_cvtepu16_epi32(a) z_words_to_ints(H(a)).si
#define _mm512_cvtepi32_ps(a) z_to_floats(V(a)).ps
#define _mm512_castsi512_si256(a) V(a).half[0]
#define _mm512_extracti64x4_epi64(a, n) V(a).half[n]
#define _mm512_movepi32_mask(a) z_signs(V(a))
#define _mm512_reduce_add_ps(a) z_reduce(V(a), 0)
#define _mm512_reduce_max_ps(a) z_reduce(V(a), 1)

#if defined(EMULATE_avx_vnni)
#define __AVXVNNI__ 1
#else
#define __AVX512F__ 1
#endif
#if defined(EMULATE_avx512_bf16)
#define __AVX512VNNI__ 1
#define __AVX512BF16__ 1
#endif
