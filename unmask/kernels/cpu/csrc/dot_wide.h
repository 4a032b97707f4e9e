// Integer products where the dot instruction sums in 32 bits. A packed block is [steps][rows] Step.
//
// An input stands for its int8 code times its step's factor. A step is the inputs whose products add up as integers:
// 32 of them, or one group if NVFP4 weights keep their scales, as they do in the builds that do not fold them.
//
// For NVFP4 the steps are also *biased*, which saves a multiplication for each sum. A factor is then a power of two,
// and the bias is the float whose last bit is worth that factor. A sum that starts from the bits of the bias can be
// read as a float, and is then the bias plus the factor times the sum.
#pragma once

#include "dot.h"
#include "folding.h"

enum {
    MAX_QUADS = GROUP / 2,      // in a step
    INTEGER_ROWS = BLOCK_ROWS,  // in a block
    PAIRED_BLOCK = 96,          // up to so many rows, the totals of two panels fit the first-level cache
    DOT_TILE = 6,               // rows whose sums take turns, which hides the dot instruction's latency
};

// One step of one row.
typedef struct {
    uint32_t codes[MAX_QUADS];
    float factor;    // or the bias
    uint32_t start;  // sums that begin here come out without the weights' offset
} Step;

INLINE bool has_group_scales(int format) { return format == NVFP4_DOT && !FOLDS; }

INLINE int step_inputs(int format) { return has_group_scales(format) ? GROUP : 2 * GROUP; }

INLINE i64 rounded_row_bytes(const Weight *w) { return ceil_div(w->in, step_inputs(w->format)) * sizeof(Step); }

// Lane s of the result is the sum of each[s], or with `largest` its highest lane.
INLINE vec reduce_each(vec each[LANES], bool largest) {
    transpose(each);
    UNROLL for (int width = LANES / 2; width; width /= 2) {
        UNROLL for (int i = 0; i < width; i++)
            each[i] = largest ? vmax(each[i], each[i + width]) : each[i] + each[i + width];
    }
    return each[0];
}

// Rounds the next LANES steps of a row, of which `left` inputs remain. They are stored `rows` steps apart.
INLINE void round_steps(int format, const float *x, i64 left, Step *out, i64 rows) {
    const int size = step_inputs(format), offset = has_group_scales(format) ? NVFP4_OFFSET : WEIGHT_OFFSET;
    i64 steps = min(LANES, ceil_div(left, size));
    vec each[LANES];
    UNROLL for (int s = 0; s < LANES; s++) {
        each[s] = splat(0x1p-100f);  // never so small that its inverse overflows
        UNROLL for (int i = s * size; i < (s + 1) * size; i += LANES)
            if (s < steps) each[s] = vmax((vec)((uvec)load_part(x + i, left - i, 0) & INT32_MAX), each[s]);
    }
    vec factors = reduce_each(each, true) * (1.0f / 127);
    if (format == NVFP4_DOT) factors = (vec)(((uvec)factors + 0x7fffff) & 0x7f800000);  // up to a power of two

    vec inverses = 1 / factors, shifter = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
    UNROLL for (int s = 0; s < LANES; s++) {
        each[s] = splat(0);
        UNROLL for (int i = s * size; i < (s + 1) * size; i += LANES) {
            if (s >= steps) continue;
            vec shifted = fmadd(load_part(x + i, left - i, 0), splat(inverses[s]), shifter);
            store_low_bytes(out[s * rows].codes + i % size / 4, (uvec)shifted);
            each[s] += shifted - shifter;
        }
    }
    vec sums = reduce_each(each, false);
    uvec starts = ((uvec)(sums + shifter) - (uvec)shifter) * -offset;
    factors += sums - sums;  // NaN if an input is not finite
    if (format == NVFP4_DOT) factors *= shifter, starts += (uvec)factors;
    for (i64 s = 0; s < steps; s++) out[s * rows].factor = factors[s], out[s * rows].start = starts[s];
}

INLINE void round_row(int format, i64 in, const Block *block, i64 row) {
    Step *out = (Step *)block->packed + row;
    i64 i = 0, rows = block->rows, whole = LANES * step_inputs(format);
    for (; i + whole <= in; i += whole, out += LANES * rows) round_steps(format, block->x[row] + i, whole, out, rows);
    if (i < in) round_steps(format, block->x[row] + i, in - i, out, rows);
}

// One vector of a step's weight bytes: number 2 q has quad q of the panel's low half, and the next its high half.
// `left` inputs remain. If the step's second group is past the end, its inputs are zeros, and the first is read again.
INLINE uvec weight_bytes(int layout, const uint8_t *stored, i64 left, int number) {
    if (layout == INT8_DOT) return int8_bytes(stored + number * sizeof(vec));
    int input = number / 2 * 4, half = number % 2;
    const uint8_t *group = stored + (input >= GROUP && left > GROUP) * GROUP_BYTES;
    uvec codes = (uvec)load(group + PANEL + input % GROUP / 4 * QUAD_BYTES) >> 4 * half & 0x0f0f0f0f;
    return FOLDS ? folded(codes, group + half * LANES) : nvfp4_bytes(codes);
}

INLINE vec add_sums(int format, vec total, uvec sums, float factor, vec scales) {
    if (format == INT8_DOT) return fmadd(to_floats(sums), splat(factor), total);
    return FOLDS ? total + ((vec)sums - factor) : fmadd((vec)sums - factor, scales, total);
}

// Adds one step of a tile's rows to their totals. NVFP4 weights that are already folded have the `layout` of int8.
INLINE void add_tile_step(int format, int layout, int rows, const uint8_t *stored, i64 left, const Step *x,
                          Line *restrict totals) {
    uvec low[DOT_TILE], high[DOT_TILE];
    UNROLL for (int r = 0; r < rows; r++)
        low[r] = high[r] = repeat(x[r].start);
    UNROLL for (int q = 0; q < step_inputs(format) / 4; q++) {
        uvec a = weight_bytes(layout, stored, left, 2 * q), b = weight_bytes(layout, stored, left, 2 * q + 1);
        UNROLL for (int r = 0; r < rows; r++) {
            low[r] = dot(low[r], a, x[r].codes[q]), high[r] = dot(high[r], b, x[r].codes[q]);
            pin(low + r), pin(high + r);
        }
    }
    Line scales = has_group_scales(format) ? widen_float8(stored) : (Line){{0}, {0}};
    UNROLL for (int r = 0; r < rows; r++) {
        totals[r].low = add_sums(format, totals[r].low, low[r], x[r].factor, scales.low);
        totals[r].high = add_sums(format, totals[r].high, high[r], x[r].factor, scales.high);
    }
}

// Runs CALL(n) with n a constant equal to `rows`, if that is less than a whole tile.
#define WITH_FEW_ROWS(rows, CALL) \
    switch (rows) { ROWS_CASE(1, CALL) ROWS_CASE(2, CALL) ROWS_CASE(3, CALL) ROWS_CASE(4, CALL) ROWS_CASE(5, CALL) }

INLINE void add_tiles(int format, const uint8_t *bytes, const Step *x, i64 rows, Line *restrict totals) {
#define CALL(n) add_tile_step(format, INT8_DOT, n, bytes, step_inputs(format), x, totals)
    for (; rows >= DOT_TILE; rows -= DOT_TILE, x += DOT_TILE, totals += DOT_TILE) CALL(DOT_TILE);
    WITH_FEW_ROWS(rows, CALL)
#undef CALL
}

// These are never inlined, since a tile and the weights need every register.
#define APART static __attribute__((noinline))
APART void add_int8_tiles(const uint8_t *bytes, const Step *x, i64 rows, Line *restrict totals) {
    add_tiles(INT8_DOT, bytes, x, rows, totals);
}
APART void add_nvfp4_tiles(const uint8_t *bytes, const Step *x, i64 rows, Line *restrict totals) {
    add_tiles(NVFP4_DOT, bytes, x, rows, totals);
}

// Adds one step of every row to a panel's totals. `few` says that `rows` is a constant, and less than a whole tile.
INLINE void add_step(int format, bool few, const uint8_t *stored, i64 left, const Step *x, i64 rows,
                     Line *restrict totals) {
    enum { AHEAD = 4096 };
    prefetch_bytes(stored + AHEAD, step_inputs(format) * line_bytes(format));
    if (has_group_scales(format)) {  // its chains are short, and its scales leave no registers for a tile
        _Pragma("GCC unroll 4") for (i64 r = 0; r < rows; r++)
            add_tile_step(format, format, 1, stored, left, x + r, totals + r);
        return;
    }
    if (few) return add_tile_step(format, format, rows, stored, left, x, totals);
    if (format == INT8_DOT) return add_int8_tiles(stored, x, rows, totals);
    uvec bytes[2 * MAX_QUADS];
    UNROLL for (int i = 0; i < 2 * MAX_QUADS; i++)
        bytes[i] = weight_bytes(format, stored, left, i);
    add_nvfp4_tiles((const uint8_t *)bytes, x, rows, totals);
}

// In a small block the two panels take turns, since memory delivers two streams faster than one.
INLINE void add_steps(int format, bool few, i64 in, const uint8_t *const panels[2], const Step *steps, i64 rows,
                      Line totals[2][BLOCK_ROWS]) {
    for (int first = 0, together = rows <= PAIRED_BLOCK ? 2 : 1; first < 2; first += together) {
        for (int p = first; p < first + together; p++) memset(totals[p], 0, rows * sizeof(Line));
        const Step *x = steps;
        for (i64 i = 0; i < in; i += step_inputs(format), x += rows)
            for (int p = first; p < first + together; p++)
                add_step(format, few, panels[p] + i * line_bytes(format), in - i, x, rows, totals[p]);
    }
}

INLINE void multiply_integers(int format, i64 in, const uint8_t *const panels[2], const Block *block,
                              Line totals[2][BLOCK_ROWS]) {
    const Step *steps = (const Step *)block->packed;
    bool few = block->rows < (has_group_scales(format) ? 2 : DOT_TILE);
    if (!few) return add_steps(format, false, in, panels, steps, block->rows, totals);
#define CALL(n) add_steps(format, true, in, panels, steps, n, totals)
    WITH_FEW_ROWS(block->rows, CALL)
#undef CALL
}
