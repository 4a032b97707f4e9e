// What the library exports. library.py mirrors this file: change both together, and raise both ABI numbers.
//
// The caller has checked types and shapes. Functions that follow indices check those, and return false, having
// touched nothing, if one is out of range. The library keeps no state, so any thread may call it at any time.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define ABI 6
#define EXPORT __attribute__((visibility("default")))

typedef int64_t i64;

// The DOT formats are laid out for dot instructions, and their products round the activations.
enum { FLOAT32, BFLOAT16, FLOAT16, NVFP4, INT8, FP8, FP8_BLOCK, BFLOAT16_DOT, INT8_DOT, NVFP4_DOT };
enum { SILU, GELU, GELU_TANH, SIGMOID };
enum { TOKEN, BEST, PROBABILITY, RAW_PROBABILITY, ENTROPY, MARGIN, DRAW_PROBABILITY, STATS };
enum { SCORED_TOKEN, LOGPROB, RANK, SCORES };
enum { MAX_HEAD_DIM = 512 };
enum { PORTABLE, NEON_DOT, AVX2, AVX_VNNI, AVX512, AVX512_VNNI, AVX512_BF16 };
enum { EMBED, LINEAR, GATED_LINEAR, RMS_NORM, STORE_KV, ATTEND, WIDEN_ROWS, NARROW };  // what `replay` can call

// [experts, out, in] as panels of PANEL outputs; see panels.h.
typedef struct {
    uint8_t *data;
    float *row_scales;  // [experts, panels * PANEL], for the formats that have them
    i64 format, experts, out, in, panels, panel_bytes;
} Weight;

typedef struct {
    uint8_t *keys;    // [pages, heads, dim, page_size]
    uint8_t *values;  // [pages, heads, ceil(dim / PANEL), page_size, PANEL]
    i64 format;       // of both: FLOAT32, BFLOAT16 or FP8
    i64 pages, page_size, heads, dim;
} Cache;

typedef struct {
    const int32_t *positions, *slots, *hi, *anchors, *row_starts, *page_starts, *pages;
    i64 rows, requests, page_entries;
} Batch;

typedef struct {
    i64 function;
    union {
        i64 integer;  // or a pointer
        double real;
    } arguments[18];
} Call;

EXPORT i64 abi(void);
EXPORT i64 panel_width(void);  // PANEL, which differs between builds
EXPORT i64 runnable_builds(void);  // a bit for each
EXPORT bool replay(const Call *calls, i64 count);  // stops at the first call that returns false

EXPORT void write_floats(const Weight *w, i64 expert, i64 start, i64 rows, const void *source, i64 threads);
EXPORT void write_nvfp4(const Weight *w, i64 expert, i64 start, i64 rows, const uint8_t *codes,
                        const uint8_t *group_scales, const float *row_scales, i64 threads);
// `scales` is [rows], or [rows, ceil(in / 128)] for FP8_BLOCK.
EXPORT void write_bytes(const Weight *w, i64 expert, i64 start, i64 rows, const uint8_t *codes, const float *scales,
                        i64 threads);
EXPORT bool embed(const Weight *w, const int32_t *ids, i64 rows, float *out, i64 threads);

// Products take `packed`, scratch of this many bytes for each row. It is 0 but for the DOT formats.
EXPORT i64 packed_row_bytes(const Weight *w);
EXPORT void linear(const Weight *w, const float *x, i64 rows, const float *bias, uint8_t *packed, float *out,
                   i64 threads);
EXPORT void gated_linear(const Weight *w, const float *x, i64 rows, i64 activation, uint8_t *packed, float *out,
                         i64 threads);
EXPORT void mix_rows(const Weight *w, const float *x, i64 rows, float *out, i64 threads);
// Scratch: `hidden` is [rows * k, down->in], `order` is [rows * k + experts + 2], and `packed` has rows * k rows of
// the wider of the two weights.
EXPORT bool experts(const Weight *gate_up, const Weight *down, const float *x, i64 rows, const i64 *topk_ids,
                    const float *topk_weights, i64 k, i64 activation, float *hidden, int32_t *order, uint8_t *packed,
                    float *out, i64 threads);

// From and to bfloat16. The rows of `x` are `stride` values apart.
EXPORT void widen_rows(const uint16_t *x, i64 stride, i64 rows, i64 width, float *out, i64 threads);
EXPORT void narrow(const float *x, i64 count, uint16_t *out, i64 threads);
EXPORT void activate(const float *x, i64 count, i64 activation, float *out, i64 threads);
EXPORT void rms_norm(const float *x, float *residual, const float *weight, i64 rows, i64 width, float eps, float *out,
                     i64 threads);

EXPORT bool store_kv(const Cache *cache, const Batch *batch, const float *q, i64 q_stride, const float *k, i64 k_stride,
                     const float *v, i64 v_stride, i64 heads, const float *rotary, i64 positions, i64 width,
                     const float *q_norm, const float *k_norm, i64 v_norm, float eps, float *out, i64 threads);
EXPORT bool attend(const Cache *cache, const Batch *batch, const float *q, i64 heads, float scale, i64 window,
                   float *out, i64 threads);

EXPORT bool penalize(float *logits, i64 rows, i64 vocabulary, const int32_t *counts, i64 slot_count,
                     const int32_t *slots, const float *repetition, i64 threads);

EXPORT void cap_logits(float *logits, i64 rows, i64 vocabulary, float soft_cap, i64 threads);
// `out` is [rows, SCORES + 2 * top]: the scores, the ids of the `top` likeliest tokens, and their log-probabilities.
EXPORT bool score_tokens(const float *logits, i64 rows, i64 vocabulary, const i64 *tokens, i64 top, float soft_cap,
                         float *out, i64 threads);

// Both take `scratch` of [threads, vocabulary_scratch(vocabulary)].
EXPORT i64 vocabulary_scratch(i64 vocabulary);
EXPORT void logit_floor(const float *logits, i64 rows, i64 vocabulary, const float *temperature, float soft_cap,
                        const float *top_k, const float *top_p, float *scratch, float *out, i64 threads);
EXPORT void reduce_vocab(float *logits, i64 rows, i64 vocabulary, const float *temperature, float soft_cap,
                         const float *uniform, const float *floors, i64 banned, i64 keep, float *scratch, float *out,
                         i64 threads);
