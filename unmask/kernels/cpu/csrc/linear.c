// Linear layers: shares blocks of rows and pairs of panels among the threads.
// A pair has a panel from each half of the weight, so that a thread reads two unbroken streams.
#include "blocks.h"
#include "threads.h"

typedef struct {
    const Weight *w;
    i64 pairs, width;  // of the result
    bool gated;
    i64 activation;
    const float *bias;
} Layer;

static void multiply_pair(const Layer *layer, i64 pair, const Block *block, float *out) {
    if (layer->gated) return multiply_gated(layer->w, 0, pair, block, layer->activation, out);
    Line totals[2][BLOCK_ROWS];
    i64 width = layer->width;
    multiply_panels(layer->w, 0, pair, pair + layer->pairs, block, totals);
    for (i64 p = 0, column = pair * PANEL; p < 2 && column < width; p++, column += layer->pairs * PANEL) {
        Line added = layer->bias ? load_line_part(layer->bias + column, width - column) : (Line){{0}, {0}};
        for (i64 r = 0; r < block->rows; r++) {
            Line result = {totals[p][r].low + added.low, totals[p][r].high + added.high};
            store_line_part(out + r * width + column, width - column, result);
        }
    }
}

static void multiply_rows(const Layer *layer, const float *x, i64 rows, uint8_t *packed, float *out, i64 threads) {
    const Weight *w = layer->w;
    i64 size = block_rows(rows, most_rows(w));
    // With many rows, each block has one thread. Then packed rows never cross between cores, and nobody waits for them.
    bool apart = takes_packed_rows(w->format) && shares_by_rows(rows, threads);
    if (apart) size = ceil_div(rows, ceil_div(rows, most_rows(w) * threads) * threads);
#pragma omp parallel num_threads(team(threads, (rows + 3) * w->panels * w->in))
    {
        Block block;
        if (apart) {
#pragma omp for schedule(static) nowait
            for (i64 first = 0; first < rows; first += size) {
                fill_block(&block, x + first * w->in, min(size, rows - first), w->in);
                block.packed = packed + first * packed_row_bytes(w);
                for (i64 row = 0; row < block.rows; row++) pack_row(w, &block, row);
                for (i64 pair = 0; pair < layer->pairs; pair++)
                    multiply_pair(layer, pair, &block, out + first * layer->width);
            }
        }
        for (i64 first = 0; !apart && first < rows; first += size) {
            fill_block(&block, x + first * w->in, min(size, rows - first), w->in);
            pack_block(w, &block, packed, first);
#pragma omp for schedule(static) nowait
            for (i64 pair = 0; pair < layer->pairs; pair++)
                multiply_pair(layer, pair, &block, out + first * layer->width);
        }
    }
}

void linear(const Weight *w, const float *x, i64 rows, const float *bias, uint8_t *packed, float *out, i64 threads) {
    Layer layer = {w, ceil_div(w->panels, 2), w->out, .bias = bias};
    multiply_rows(&layer, x, rows, packed, out, threads);
}

void gated_linear(const Weight *w, const float *x, i64 rows, i64 activation, uint8_t *packed, float *out,
                  i64 threads) {
    Layer layer = {w, ceil_div(w->out / 2, PANEL), w->out / 2, .gated = true, .activation = activation};
    multiply_rows(&layer, x, rows, packed, out, threads);
}
