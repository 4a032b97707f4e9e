// Products by AVX-512's BF16 dot instruction, which takes two inputs at a time. A packed row is its bfloat16 values.
#pragma once

#include "dot.h"
#include "narrow.h"

INLINE void pack_bfloat16(const float *x, i64 count, uint16_t *out) {
    for (i64 i = 0; i < count; i += LANES) store_bfloat16(out + i, load_part(x + i, count - i, 0));
}

INLINE void bfloat16_tile(int rows, const uint8_t *panel, const uint32_t *x, i64 stride, i64 pairs, Line *totals) {
    enum { AHEAD = 2048 };
    Line sums[TILE_ROWS];
    clear_tile(rows, sums);
    for (i64 i = 0; i < pairs; i++, panel += sizeof(Line)) {
        __builtin_prefetch(panel + AHEAD), __builtin_prefetch(panel + AHEAD + CACHE_LINE);
        Line weights = load_line((const float *)panel);
        UNROLL for (int r = 0; r < rows; r++) {
            __m512bh pair = (__m512bh)(x[r * stride + i] + (uvec){0});
            sums[r].low = _mm512_dpbf16_ps(sums[r].low, (__m512bh)weights.low, pair);
            sums[r].high = _mm512_dpbf16_ps(sums[r].high, (__m512bh)weights.high, pair);
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        totals[r] = sums[r];
}

static void multiply_bfloat16(const Weight *w, const uint8_t *panel, const Block *block, Line *totals) {
    i64 stride = packed_row_bytes(w) / sizeof(uint32_t), pairs = ceil_div(w->in, 2);
    for (i64 row = 0, count; row < block->rows; row += count) {
        count = next_tile(block->rows - row);
#define CALL(n) bfloat16_tile(n, panel, (const uint32_t *)block->packed + row * stride, stride, pairs, totals + row)
        WITH_ROWS(count, CALL)
#undef CALL
    }
}
