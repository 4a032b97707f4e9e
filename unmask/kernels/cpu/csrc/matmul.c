// Multiplies rows by panels. The first tile of rows widens the weights as it goes and leaves them in the cache for the
// other tiles, which meanwhile prefetch the next ones.
#include "matmul.h"

#include "dot.h"
#include "functions.h"

INLINE void plain_tile(int rows, const float *const *from, i64 first, i64 depth, const Line *lines, Line *totals,
                       const uint8_t *ahead, i64 pace) {
    const float *x[TILE_ROWS];
    Line sums[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++)
        x[r] = from[r] + first;
    clear_tile(rows, sums);
    i64 i = 0;
    for (; i + 2 <= depth; i += 2, ahead += pace) {
        UNROLL for (int at = 0; at < MAX_PACE; at += CACHE_LINE)
            __builtin_prefetch(ahead + at, 0, 2);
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

// A tile straight from the stored weights of one or two panels. With `keep` it leaves the widened lines in `lines`.
INLINE void widening_tile(int format, int rows, int panels, bool keep, const float *const *from, i64 first, i64 depth,
                          const uint8_t *const *data, Line *lines, Line (*totals)[BLOCK_ROWS]) {
    enum { AHEAD = 2048 };
    const float *x[TILE_ROWS];
    Line sums[2][TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++)
        x[r] = from[r] + first;
    UNROLL for (int p = 0; p < panels; p++)
        clear_tile(rows, sums[p]);
    const uint8_t *stored[2] = {data[0] + bytes_before(format, first), data[panels - 1] + bytes_before(format, first)};
    if (format == NVFP4) {
        for (i64 i = 0; i < depth;) {
            Scales scales[2];
            UNROLL for (int p = 0; p < panels; p++)
                scales[p] = load_scales(stored[p]), stored[p] += PANEL;
            _Pragma("GCC unroll 1") for (int quad = 0; quad < GROUP / 4; quad++, i += 4) {
                UNROLL for (int p = 0; p < panels; p++) {
                    __builtin_prefetch(stored[p] + AHEAD);
                    uvec pair;
                    UNROLL for (int j = 0; j < 4; j++) {
                        if (j % 2 == 0) pair = load_pair(stored[p], j / 2);
                        Line line = widen_codes(pair, j % 2, scales + p);
                        if (keep) lines[i + j] = line;
                        add_products(rows, sums[p], x, i + j, line);
                    }
                    stored[p] += QUAD_BYTES;
                }
            }
        }
    } else if (format == FP8_BLOCK) {
        for (i64 i = 0; i < depth;) {
            Line scales[2];
            UNROLL for (int p = 0; p < panels; p++)
                scales[p] = load_line((const float *)stored[p]), stored[p] += sizeof(Line);
            for (i64 end = min(i + SCALE_BLOCK, depth); i < end; i++) {
                UNROLL for (int p = 0; p < panels; p++) {
                    __builtin_prefetch(stored[p] + AHEAD);
                    Line line = widen(format, stored[p]);
                    line.low *= scales[p].low, line.high *= scales[p].high, stored[p] += PANEL;
                    if (keep) lines[i] = line;
                    add_products(rows, sums[p], x, i, line);
                }
            }
        }
    } else {
        _Pragma("GCC unroll 2") for (i64 i = 0; i < depth; i++) {
            UNROLL for (int p = 0; p < panels; p++) {
                for (int at = 0; at < line_bytes(format); at += CACHE_LINE)
                    __builtin_prefetch(stored[p] + i * line_bytes(format) + at + AHEAD);
                Line line = widen(format, stored[p] + i * line_bytes(format));
                if (keep) lines[i] = line;
                add_products(rows, sums[p], x, i, line);
            }
        }
    }
    UNROLL for (int p = 0; p < panels; p++)
        add_tile(rows, sums[p], totals[p]);
}

// Each tile is a function of its own: inlined into one, they lose registers to each other. Those past TILE_ROWS are
// empty, and never called.
typedef void Tile(const float *const *x, i64 first, i64 depth, const uint8_t *const *data, Line *lines,
                  Line (*totals)[BLOCK_ROWS]);
#define TILE(name, format, rows, panels, keep)                                                                       \
    static void name(const float *const *x, i64 first, i64 depth, const uint8_t *const *data, Line *lines,           \
                     Line(*totals)[BLOCK_ROWS]) {                                                                    \
        if ((int)rows <= TILE_ROWS) widening_tile(format, rows, panels, keep, x, first, depth, data, lines, totals); \
    }
#define TILES(f)                                \
    TILE(f##_1, f, 1, 2, false)                 \
    TILE(f##_2, f, 2, 2, false)                 \
    TILE(f##_3, f, 3, 1, false)                 \
    TILE(f##_4, f, 4, 1, false)                 \
    TILE(f##_5, f, 5, 1, false)                 \
    TILE(f##_6, f, 6, 1, false)                 \
    TILE(f##_7, f, 7, 1, false)                 \
    TILE(f##_8, f, 8, 1, false)                 \
    TILE(f##_leading, f, LEADING_ROWS, 1, true) \
    static Tile *const f##_TILES[] = {f##_leading, f##_1, f##_2, f##_3, f##_4, f##_5, f##_6, f##_7, f##_8};

enum {
    PAIRED_ROWS = 2,                     // up to here, one panel has too few sums to hide the multiply's latency
    LEADING_ROWS = LANES == 16 ? 8 : 4,  // the first of several tiles leaves registers for the widening
};
TILES(FLOAT32)
TILES(BFLOAT16)
TILES(FLOAT16)
TILES(NVFP4)
TILES(INT8)
TILES(FP8)
TILES(FP8_BLOCK)
static Tile *const *const TILES_OF[] = {FLOAT32_TILES, BFLOAT16_TILES, FLOAT16_TILES,  NVFP4_TILES,
                                        INT8_TILES,    FP8_TILES,      FP8_BLOCK_TILES};

INLINE void multiply_widened(const Weight *w, const uint8_t *const *data, const Block *block,
                             Line totals[2][BLOCK_ROWS]) {
    i64 rows = block->rows, others = rows - LEADING_ROWS, pace = prefetch_pace(w->format, others);
    Tile *tile = TILES_OF[w->format][rows <= TILE_ROWS ? rows : 0];
    Line lines[DEPTH] __attribute__((aligned(64)));
    for (int p = 0; p < 2; p++) memset(totals[p], 0, rows * sizeof(Line));

    for (int p = 0; p < (rows <= PAIRED_ROWS ? 1 : 2); p++) {
        for (i64 first = 0; first < w->in; first += DEPTH) {
            i64 depth = min(DEPTH, w->in - first);
            tile(block->x, first, depth, data + p, lines, totals + p);
            if (rows <= TILE_ROWS) continue;
            const uint8_t *ahead = data[p] + bytes_before(w->format, first + DEPTH);
            multiply_lines(block->x + LEADING_ROWS, others, first, depth, lines, totals[p] + LEADING_ROWS, ahead, pace);
        }
    }
}

void multiply_panels(const Weight *w, i64 expert, i64 panel, i64 other, const Block *block,
                     Line totals[2][BLOCK_ROWS]) {
    i64 panels[2] = {panel, min(other, w->panels - 1)}, rows = block->rows;
    const uint8_t *data[2] = {panel_data(w, expert, panels[0]), panel_data(w, expert, panels[1])};
    const float *row_scales = w->row_scales + expert * w->panels * PANEL;
    for (int p = 0; has_row_scales(w->format) && p < 2; p++) __builtin_prefetch(row_scales + panels[p] * PANEL);
    if (takes_packed_rows(w->format))
        multiply_packed(w, data, block, totals);
    else
        multiply_widened(w, data, block, totals);
    for (int p = 0; has_row_scales(w->format) && p < 2; p++) {
        Line scales = load_line(row_scales + panels[p] * PANEL);
        for (i64 r = 0; r < rows; r++) totals[p][r].low *= scales.low, totals[p][r].high *= scales.high;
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
