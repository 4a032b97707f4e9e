// Multiplies rows by panels. The first tile of rows widens the weights as it goes and leaves them in the cache for the
// other tiles, which meanwhile prefetch the next ones.
#include "matmul.h"

#include "functions.h"

INLINE void plain_tile(int rows, const float *const *from, i64 first, i64 depth, const Line *lines, Line *totals,
                       const uint8_t *ahead, i64 pace) {
    const float *x[TILE_ROWS];
    Line sums[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) x[r] = from[r] + first;
    clear_tile(rows, sums);
    i64 i = 0;
    for (; i + 2 <= depth; i += 2, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        add_products(rows, sums, x, i, lines[i]);
        add_products(rows, sums, x, i + 1, lines[i + 1]);
    }
    if (i < depth) add_products(rows, sums, x, i, lines[i]);
    add_tile(rows, sums, totals);
}

void multiply_lines(const float *const *x, i64 rows, i64 first, i64 depth, const Line *lines, Line *totals,
                    const uint8_t *ahead, i64 pace) {
    for (i64 row = 0, count; row < rows; row += count, ahead += depth / 2 * pace) {
        count = next_tile(rows - row);
#define CALL(n) plain_tile(n, x + row, first, depth, lines, totals + row, ahead, pace)
        WITH_ROWS(count, CALL)
#undef CALL
    }
}

// A tile straight from the stored weights of one or two panels. With `keep` it leaves the widened lines in `lines`;
// without, no other tile follows and it does the prefetching itself.
INLINE void widening_tile(int format, int rows, int panels, bool keep, const float *const *from, i64 first, i64 depth,
                          const uint8_t *const *data, Line *lines, Line (*totals)[BLOCK_ROWS]) {
    enum { AHEAD = 2048 };
    const float *x[TILE_ROWS];
    Line sums[2][TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) x[r] = from[r] + first;
    UNROLL for (int p = 0; p < panels; p++) clear_tile(rows, sums[p]);
    const uint8_t *stored[2] = {data[0] + first * line_bytes(format), data[panels - 1] + first * line_bytes(format)};
    if (format == NVFP4) {
        for (i64 i = 0; i < depth;) {
            Line scales[2];
            UNROLL for (int p = 0; p < panels; p++) scales[p] = widen_scales(stored[p]), stored[p] += PANEL;
            _Pragma("GCC unroll 1") for (i64 end = i + GROUP; i < end; i += 4) {
                UNROLL for (int p = 0; p < panels; p++) {
                    if (!keep) __builtin_prefetch(stored[p] + AHEAD);
                    UNROLL for (int j = 0; j < 4; j++) {
                        Line line = widen_codes(stored[p], j);
                        line.low *= scales[p].low, line.high *= scales[p].high;  // exact
                        if (keep) lines[i + j] = line;
                        add_products(rows, sums[p], x, i + j, line);
                    }
                    stored[p] += QUAD_BYTES;
                }
            }
        }
    } else {
        _Pragma("GCC unroll 2") for (i64 i = 0; i < depth; i++) {
            UNROLL for (int p = 0; p < panels; p++) {
                if (!keep) __builtin_prefetch(stored[p] + i * line_bytes(format) + AHEAD);
                Line line = widen(format, stored[p] + i * line_bytes(format));
                if (keep) lines[i] = line;
                add_products(rows, sums[p], x, i, line);
            }
        }
    }
    UNROLL for (int p = 0; p < panels; p++) add_tile(rows, sums[p], totals[p]);
}

INLINE void multiply_as(int format, i64 in, const uint8_t *const data[2], const Block *block,
                        Line totals[2][BLOCK_ROWS]) {
    i64 rows = block->rows;
    if (rows <= 2) {  // too few sums in one panel to hide the multiply's latency
        for (i64 first = 0; first < in; first += DEPTH) {
#define CALL(n) widening_tile(format, n, 2, false, block->x, first, min(DEPTH, in - first), data, NULL, totals)
            rows == 1 ? CALL(1) : CALL(2);
#undef CALL
        }
        return;
    }
    Line lines[DEPTH] __attribute__((aligned(64)));
    i64 leading = 4, others = max(1, ceil_div(rows - leading, TILE_ROWS));  // widening needs registers of its own
    i64 pace = min(64, ceil_div(2 * line_bytes(format), others));
    for (int p = 0; p < 2; p++) {
        for (i64 first = 0; first < in; first += DEPTH) {
            i64 depth = min(DEPTH, in - first);
#define CALL(n, keep) widening_tile(format, n, 1, keep, block->x, first, depth, data + p, lines, totals + p)
            if (rows <= TILE_ROWS) {
                rows == 3 ? CALL(3, false) : rows == 4 ? CALL(4, false) : rows == 5 ? CALL(5, false) : CALL(6, false);
                continue;
            }
            CALL(4, true);
#undef CALL
            const uint8_t *ahead = data[p] + (first + DEPTH) * line_bytes(format);
            multiply_lines(block->x + leading, rows - leading, first, depth, lines, totals[p] + leading, ahead, pace);
        }
    }
}

void multiply_panels(const Weight *w, i64 expert, i64 panel, i64 other, const Block *block, Line totals[2][BLOCK_ROWS]) {
    i64 panels[2] = {panel, min(other, w->panels - 1)};
    const uint8_t *data[2] = {panel_data(w, expert, panels[0]), panel_data(w, expert, panels[1])};
    for (int p = 0; p < 2; p++) memset(totals[p], 0, block->rows * sizeof(Line));
    switch (w->format) {
        case FLOAT32: return multiply_as(FLOAT32, w->in, data, block, totals);
        case BFLOAT16: return multiply_as(BFLOAT16, w->in, data, block, totals);
        case FLOAT16: return multiply_as(FLOAT16, w->in, data, block, totals);
    }
    multiply_as(NVFP4, w->in, data, block, totals);
    for (int p = 0; p < 2; p++) {
        Line scales = load_line(w->row_scales + (expert * w->panels + panels[p]) * PANEL);
        for (i64 r = 0; r < block->rows; r++) totals[p][r].low *= scales.low, totals[p][r].high *= scales.high;
    }
}

void multiply_gated(const Weight *w, i64 expert, i64 panel, const Block *block, i64 activation, float *out) {
    Line totals[2][BLOCK_ROWS];
    i64 width = w->out / 2, column = panel * PANEL, up = (width + column) / PANEL, shift = width % PANEL;
    multiply_panels(w, expert, panel, up, block, totals);
    if (shift) {  // the up columns straddle two panels
        Line next[2][BLOCK_ROWS];
        multiply_panels(w, expert, up, up + 1, block, next);
        for (i64 r = 0; r < block->rows; r++) {
            Line both[2] = {next[0][r], next[1][r]};
            totals[1][r] = load_line((float *)both + shift);
        }
    }
    for (i64 r = 0; r < block->rows; r++) {
        Line gate = totals[0][r], up = totals[1][r];
        Line product = {activated(gate.low, activation) * up.low, activated(gate.high, activation) * up.high};
        store_line_part(out + r * width + column, width - column, product);
    }
}
