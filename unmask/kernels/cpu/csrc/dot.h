// Products by the CPU's dot instructions. These take a block's rows rounded to 8 or 16 bits, and *packed*.
#pragma once

#include "matmul.h"

enum { DOT_ROWS = 64 };  // rows in a block, whose totals and a stretch of whose inputs fit the first-level cache

// Rounds one of the block's rows into `block->packed`, which has room for packed_row_bytes(w) a row.
void pack_row(const Weight *w, const Block *block, i64 row);

// The packed block's products with two panels, before the weight's row scales.
void multiply_packed(const Weight *w, const uint8_t *const panels[2], const Block *block, Line totals[2][BLOCK_ROWS]);
