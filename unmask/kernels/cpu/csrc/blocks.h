// Cuts a product's rows into blocks, and gets a block ready for the weight that multiplies it.
#pragma once

#include "dot.h"

// Blocks are of even size: this is how many rows each has, but for the last.
INLINE i64 block_rows(i64 rows, i64 most) { return rows ? ceil_div(rows, ceil_div(rows, most)) : 1; }

INLINE i64 most_rows(const Weight *w) { return takes_packed_rows(w->format) ? packed_block_rows(w) : BLOCK_ROWS; }

INLINE void fill_block(Block *block, const float *x, i64 rows, i64 stride) {
    block->rows = rows;
    for (i64 r = 0; r < rows; r++) block->x[r] = x + r * stride;
}

// Every thread of the team calls it. Each block has its own part of `scratch`, from its `first` row on, so a thread
// may pack the next while another still multiplies this one.
static inline void pack_block(const Weight *w, Block *block, uint8_t *scratch, i64 first) {
    if (!takes_packed_rows(w->format)) return;
    block->packed = scratch + first * packed_row_bytes(w);
#pragma omp for schedule(static)
    for (i64 row = 0; row < block->rows; row++) pack_row(w, block, row);
}
