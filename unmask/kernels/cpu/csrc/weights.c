// Moves a weight's rows into its panels, and back out for embeddings.
#include "dot.h"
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
                else if (w->format == BFLOAT16_DOT)
                    for (i64 i = first; i < end; i++)
                        ((int16_t *)lines)[(to + i / 2 * PANEL) * 2 + i % 2] = ((int16_t *)source)[from + i];
                else
                    for (i64 i = first; i < end; i++)
                        ((int16_t *)lines)[to + i * PANEL] = ((int16_t *)source)[from + i];
            }
        }
    }
}

// An output's codes for 4 inputs, from the 2 bytes that hold them in a checkpoint.
INLINE void write_quad(i64 format, uint8_t *quad, i64 output, const uint8_t *codes) {
    if (format == NVFP4) {
        quad[code_place(output, 0)] = (codes[0] & 0x0f) | codes[1] << 4;
        quad[code_place(output, 1)] = codes[0] >> 4 | (codes[1] & 0xf0);
        return;
    }
    uint32_t *lane = (uint32_t *)quad + output % LANES, shift = output / LANES * 4, pairs = codes[0] | codes[1] << 16;
    *lane = (*lane & ~(0x0f0f0f0fu << shift)) | ((pairs | pairs << 4) & 0x0f0f0f0f) << shift;
}

void write_nvfp4(const Weight *w, i64 expert, i64 start, i64 rows, const uint8_t *codes, const uint8_t *group_scales,
                 const float *row_scales, i64 threads) {
    i64 groups = w->in / GROUP;
    // Two rows may share a byte, so a panel has one thread.
#pragma omp parallel for num_threads(team(threads, rows * w->in))
    for (i64 panel = start / PANEL; panel < ceil_div(start + rows, PANEL); panel++) {
        for (i64 row = max(0, panel * PANEL - start); row < min(rows, (panel + 1) * PANEL - start); row++) {
            i64 output = (start + row) % PANEL;
            uint8_t *first = panel_data(w, expert, panel), *group = first;
            bool has_nan = false;  // the kernels' widening knows no NaN, so the row's scale carries it
            for (i64 g = row * groups; g < (row + 1) * groups; g++, group += GROUP_BYTES) {
                group[output] = group_scales[g];
                has_nan |= (group_scales[g] & 0x7f) == 0x7f;
                UNROLL for (int q = 0; q < GROUP / 4; q++)
                    write_quad(w->format, group + PANEL + q * QUAD_BYTES, output, codes + g * GROUP / 2 + 2 * q);
            }
            float gain = w->format == NVFP4 ? NVFP4_GAIN : finish_nvfp4_output(first, groups, output);
            w->row_scales[expert * w->panels * PANEL + start + row] = has_nan ? NAN : row_scales[row] * gain;
        }
    }
}

void write_bytes(const Weight *w, i64 expert, i64 start, i64 rows, const uint8_t *codes, const float *scales,
                 i64 threads) {
    i64 format = w->format, in = w->in, blocks = ceil_div(in, SCALE_BLOCK);
    float gain = format == FP8 || format == FP8_BLOCK ? FLOAT8_GAIN : 1;
#pragma omp parallel for num_threads(team(threads, rows * in))
    for (i64 row = 0; row < rows; row++) {
        i64 output = (start + row) % PANEL;
        for (i64 block = 0; block < blocks; block++) {
            uint8_t *lines = panel_data(w, expert, (start + row) / PANEL) + bytes_before(format, block * SCALE_BLOCK);
            const uint8_t *own = codes + row * in + block * SCALE_BLOCK;
            if (format == FP8_BLOCK)
                ((float *)lines)[output] = scales[row * blocks + block] * gain, lines += sizeof(Line);
            for (i64 i = 0; i < min(SCALE_BLOCK, in - block * SCALE_BLOCK); i++) {
                if (format == INT8_DOT)
                    lines[(i / 4 * PANEL + output) * 4 + i % 4] = own[i] + 128;
                else
                    lines[i * PANEL + output] = own[i];
            }
        }
        if (has_row_scales(format)) w->row_scales[expert * w->panels * PANEL + start + row] = scales[row] * gain;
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
            Line line = table_line(format, lines, i);
            out[row * in + i] = (output < LANES ? line.low : line.high)[output % LANES];
        }
    }
    return true;
}
