// Linear layers: shares blocks of rows and pairs of panels among the threads.
// A pair has a panel from each half of the weight, so that a thread reads two unbroken streams.
#include "blocks.h"
#include "threads.h"

void linear(const Weight *w, const float *x, i64 rows, const float *bias, uint8_t *packed, float *out, i64 threads) {
    i64 size = block_rows(rows, most_rows(w)), width = w->out, half = ceil_div(w->panels, 2);
#pragma omp parallel num_threads(team(threads, (rows + 3) * w->panels * w->in))
    for (i64 first = 0; first < rows; first += size) {
        Block block;
        fill_block(&block, x + first * w->in, min(size, rows - first), w->in);
        pack_block(w, &block, packed, first);
#pragma omp for schedule(static) nowait
        for (i64 panel = 0; panel < half; panel++) {
            Line totals[2][BLOCK_ROWS];
            multiply_panels(w, 0, panel, panel + half, &block, totals);
            for (i64 p = 0, column = panel * PANEL; p < 2 && column < width; p++, column += half * PANEL) {
                Line added = bias ? load_line_part(bias + column, width - column) : (Line){{0}, {0}};
                for (i64 r = 0; r < block.rows; r++) {
                    Line result = {totals[p][r].low + added.low, totals[p][r].high + added.high};
                    store_line_part(out + (first + r) * width + column, width - column, result);
                }
            }
        }
    }
}

void gated_linear(const Weight *w, const float *x, i64 rows, i64 activation, uint8_t *packed, float *out,
                  i64 threads) {
    i64 size = block_rows(rows, most_rows(w)), width = w->out / 2;
#pragma omp parallel num_threads(team(threads, (rows + 3) * w->panels * w->in))
    for (i64 first = 0; first < rows; first += size) {
        Block block;
        fill_block(&block, x + first * w->in, min(size, rows - first), w->in);
        pack_block(w, &block, packed, first);
#pragma omp for schedule(static) nowait
        for (i64 panel = 0; panel < ceil_div(width, PANEL); panel++)
            multiply_gated(w, 0, panel, &block, activation, out + first * width);
    }
}
