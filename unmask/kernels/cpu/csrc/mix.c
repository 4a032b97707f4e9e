// Rows times an untransposed table. Its panels run the wrong way for that, so each piece is turned in the cache.
#include "blocks.h"
#include "threads.h"

// A task has STRIPS strips of PANEL columns, and goes down the table STRIPS panels at a time: while it multiplies
// strip s, it prefetches its part of the next step's panel s.
enum { STRIPS = 128 / PANEL, STRETCH = STRIPS * PANEL };

// lines[i] = table[first + i][column : column + PANEL], for whole panels that cover `depth` rows of the table.
INLINE void turn(int format, const Weight *w, i64 first, i64 depth, i64 column, Line *lines) {
    for (i64 i = 0; i < depth; i += PANEL) {
        const uint8_t *stored = panel_data(w, 0, (first + i) / PANEL);
        for (int half = 0; half < 2; half++) {
            vec low[LANES], high[LANES];
            UNROLL for (int j = 0; j < LANES; j++) {
                Line line = table_line(format, stored, min(column + half * LANES + j, w->in - 1));
                low[j] = line.low, high[j] = line.high;
            }
            transpose(low), transpose(high);
            UNROLL for (int j = 0; j < LANES; j++) {
                store((float *)&lines[i + j] + half * LANES, low[j]);
                store((float *)&lines[i + LANES + j] + half * LANES, high[j]);
            }
        }
    }
}

void mix_rows(const Weight *w, const float *x, i64 rows, float *out, i64 threads) {
    i64 size = block_rows(rows, BLOCK_ROWS), width = w->in;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(team(threads, (rows + 3) * w->panels * width))
    for (i64 row = 0; row < rows; row += size) {
        for (i64 column = 0; column < width; column += STRETCH) {
            Block block;
            Line lines[STRETCH] __attribute__((aligned(64))), totals[STRIPS][BLOCK_ROWS] = {0};
            fill_block(&block, x + row * w->out, min(size, rows - row), w->out);
            i64 strips = min(STRIPS, ceil_div(width - column, PANEL));
            i64 pace = prefetch_pace(w->format, block.rows);
            for (i64 first = 0; first < w->out; first += STRETCH) {
                i64 depth = min(STRETCH, w->out - first);
                for (i64 s = 0; s < strips; s++) {
#define CALL(format) turn(format, w, first, depth, column + s * PANEL, lines)
                    w->format == FLOAT32    ? CALL(FLOAT32)
                    : w->format == BFLOAT16 ? CALL(BFLOAT16)
                    : w->format == FLOAT16  ? CALL(FLOAT16)
                                            : CALL(BFLOAT16_DOT);
#undef CALL
                    const uint8_t *ahead =
                        panel_data(w, 0, (first + STRETCH) / PANEL + s) + column * line_bytes(w->format);
                    multiply_lines(block.x, block.rows, first, depth, lines, totals[s], ahead, pace);
                }
            }
            for (i64 s = 0, at = column; s < strips; s++, at += PANEL)
                for (i64 r = 0; r < block.rows; r++)
                    store_line_part(out + (row + r) * width + at, width - at, totals[s][r]);
        }
    }
}
