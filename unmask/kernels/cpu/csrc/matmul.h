// A block of rows times one or two panels: the unit of work of linear layers and experts.
#pragma once

#include "tile.h"

enum {
    DEPTH = 256,       // inputs summed in one chain, whose widened lines fit the first-level cache
    BLOCK_ROWS = 192,  // rows that share one widening
    CACHE_LINE = 64,
    MAX_PACE = sizeof(Line),
};

typedef struct {
    const float *x[BLOCK_ROWS];
    i64 rows;
    uint8_t *packed;  // the same rows as dot.c takes them, if the weight is in a DOT format
} Block;

// totals[r] += x[r][first : first + depth] @ lines. Meanwhile it prefetches from `ahead`, `pace` bytes per two lines.
void multiply_lines(const float *const *x, i64 rows, i64 first, i64 depth, const Line *lines, Line *totals,
                    const uint8_t *ahead, i64 pace);

// The pace at which `rows` rows prefetch as many stored lines as they multiply.
INLINE i64 prefetch_pace(i64 format, i64 rows) {
    return min(MAX_PACE, ceil_div(2 * line_bytes(format), max(1, ceil_div(rows, TILE_ROWS))));
}

// The block's products with two panels. A panel past the weight's end stands for the last.
void multiply_panels(const Weight *w, i64 expert, i64 panel, i64 other, const Block *block, Line totals[2][BLOCK_ROWS]);

// Columns [panel * PANEL, (panel + 1) * PANEL) of activation(gate) * up, into out [rows, w->out / 2].
void multiply_gated(const Weight *w, i64 expert, i64 panel, const Block *block, i64 activation, float *out);
