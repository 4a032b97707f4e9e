// Moves a weight's rows into its panels, and back out for embeddings.
#include "panels.h"
#include "threads.h"

enum { SPAN = 256 };  // inputs at a time, so that the lines being filled stay in the cache

void write_floats(const Weight *w, i64 expert, i64 start, i64 rows, const void *source, i64 threads) {
    i64 in = w->in;
#pragma omp parallel for num_threads(team(threads, rows * in))
    for (i64 panel = start / PANEL; panel < ceil_div(start + rows, PANEL); panel++) {
        void *lines = panel_data(w, expert, panel);
        for (i64 first = 0; first < in; first += SPAN) {
            for (i64 row = max(start, panel * PANEL); row < min(start + rows, (panel + 1) * PANEL); row++) {
                i64 from = (row - start) * in, to = place(w->format, row % PANEL), end = min(first + SPAN, in);
                if (w->format == FLOAT32)
                    for (i64 i = first; i < end; i++) ((float *)lines)[to + i * PANEL] = ((float *)source)[from + i];
                else
                    for (i64 i = first; i < end; i++)
                        ((int16_t *)lines)[to + i * PANEL] = ((int16_t *)source)[from + i];
            }
        }
    }
}

void write_nvfp4(const Weight *w, i64 expert, i64 start, i64 rows, const uint8_t *codes, const uint8_t *group_scales,
                 const float *row_scales, i64 threads) {
    i64 groups = w->in / GROUP;
#pragma omp parallel for num_threads(team(threads, rows * w->in))
    for (i64 row = 0; row < rows; row++) {
        i64 output = (start + row) % PANEL;
        uint8_t *group = panel_data(w, expert, (start + row) / PANEL);
        bool has_nan = false;  // the kernels' widening knows no NaN, so the row's scale carries it
        for (i64 g = row * groups; g < (row + 1) * groups; g++, group += GROUP_BYTES) {
            group[output] = group_scales[g];
            has_nan |= (group_scales[g] & 0x7f) == 0x7f;
            UNROLL for (int q = 0; q < GROUP / 4; q++) {
                uint8_t *quad = group + PANEL + q * QUAD_BYTES;
                uint8_t first = codes[g * GROUP / 2 + 2 * q], second = codes[g * GROUP / 2 + 2 * q + 1];
                quad[code_place(output, 0)] = (first & 0x0f) | second << 4;
                quad[code_place(output, 1)] = first >> 4 | (second & 0xf0);
            }
        }
        w->row_scales[expert * w->panels * PANEL + start + row] = has_nan ? NAN : row_scales[row] * NVFP4_GAIN;
    }
}

bool embed(const Weight *w, const int32_t *ids, i64 rows, float *out, i64 threads) {
    for (i64 row = 0; row < rows; row++)
        if (ids[row] < 0 || ids[row] >= w->out) return false;
    i64 format = w->format, in = w->in;
#pragma omp parallel for num_threads(team(threads, rows * in * 4))
    for (i64 row = 0; row < rows; row++) {
        const uint8_t *lines = panel_data(w, 0, ids[row] / PANEL);
        i64 output = ids[row] % PANEL;
        for (i64 i = 0; i < in; i++) {
            Line line = widen(format, lines + i * line_bytes(format));
            out[row * in + i] = (output < LANES ? line.low : line.high)[output % LANES];
        }
    }
    return true;
}
