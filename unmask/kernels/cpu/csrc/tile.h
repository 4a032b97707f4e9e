// The register tile under every product: up to TILE_ROWS rows by PANEL columns.
//
// Each sum is one chain of multiply-adds in input order, in a lane of its own. That is why a row's result does not
// depend on which tile it falls in, or on how many rows the tile has.
#pragma once

#include "panels.h"

enum { TILE_ROWS = LANES == 16 ? 8 : 6 };  // AVX-512 has twice the registers

// Runs CALL(n) with n a constant equal to `rows`, so that a tile's loops unroll and its sums stay in registers.
#define ROWS_CASE(n, CALL)               \
    case n:                              \
        if (n <= TILE_ROWS) CALL(n);     \
        break;
#define WITH_ROWS(rows, CALL)                                                       \
    switch (rows) {                                                                 \
        ROWS_CASE(1, CALL) ROWS_CASE(2, CALL) ROWS_CASE(3, CALL) ROWS_CASE(4, CALL) \
        ROWS_CASE(5, CALL) ROWS_CASE(6, CALL) ROWS_CASE(7, CALL) ROWS_CASE(8, CALL) \
    }

// The next tile's share of the rows left. Even shares avoid a last tile too short to hide the multiply's latency.
INLINE i64 next_tile(i64 left) { return left <= TILE_ROWS ? left : min(TILE_ROWS, ceil_div(left, 2)); }

INLINE Line load_line(const float *p) { return (Line){load(p), load(p + LANES)}; }
INLINE void store_line(float *p, Line line) { store(p, line.low), store(p + LANES, line.high); }

INLINE Line load_line_part(const float *p, i64 left) {
    return (Line){load_part(p, left, 0), load_part(p + LANES, left - LANES, 0)};
}

INLINE void store_line_part(float *p, i64 left, Line line) {
    store_part(p, left, line.low), store_part(p + LANES, left - LANES, line.high);
}

INLINE void clear_tile(int rows, Line *sums) {
    UNROLL for (int r = 0; r < rows; r++)
        sums[r] = (Line){{0}, {0}};
}

// sums[r] += x[r][i] * line
INLINE void add_products(int rows, Line *sums, const float *const *x, i64 i, Line line) {
    UNROLL for (int r = 0; r < rows; r++) {
        vec factor = splat(x[r][i]);
        sums[r].low = fmadd(factor, line.low, sums[r].low);
        sums[r].high = fmadd(factor, line.high, sums[r].high);
    }
}

INLINE void add_tile(int rows, const Line *sums, Line *totals) {
    UNROLL for (int r = 0; r < rows; r++)
        totals[r].low += sums[r].low, totals[r].high += sums[r].high;
}
