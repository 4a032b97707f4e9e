// Products by the CPU's dot instructions. These take a block's rows rounded to 8 or 16 bits, and *packed*.
#pragma once

#include "matmul.h"

enum { SMALL_BLOCK = 64 };  // rows whose totals and a stretch of whose inputs fit the first-level cache

// The most rows that a block may have.
i64 packed_block_rows(const Weight *w);

// Call it once an output's codes and scales are in its NVFP4_DOT panel. It puts the scales in the form that this
// build's products read, and returns what the output's row scale must be multiplied by.
float finish_nvfp4_output(uint8_t *panel, i64 groups, i64 output);

// Rounds one of the block's rows into `block->packed`, which has room for packed_row_bytes(w) a row.
void pack_row(const Weight *w, const Block *block, i64 row);

// The packed block's products with two panels, before the weight's row scales.
void multiply_packed(const Weight *w, const uint8_t *const panels[2], const Block *block, Line totals[2][BLOCK_ROWS]);

INLINE void prefetch_bytes(const uint8_t *start, int count) {
    UNROLL for (int at = 0; at < count; at += CACHE_LINE)
        __builtin_prefetch(start + at);
}
