// Integer products where the dot instruction sums in 16 bits. A packed block is [rows] RowScale, and then
// [groups][rows] Group.
//
// An input stands for its int8 code x its factor x its row's unit. Factors are integers, so that the instruction that
// widens the sums applies them too. Each of a lane's two sums has a factor of its own, for its 8 inputs. With int8
// weights those inputs are *bounded*: their positive codes add up to at most 128, and so do their negative ones. So no
// weights can overflow a sum.
#pragma once

#include "dot.h"
#include "dot_int8.h"

enum { INTEGER_ROWS = SMALL_BLOCK };  // in a block
enum { BOUNDED_DEPTH = 512, BOUNDED_FACTOR = 1016 };  // 512 / 8 sums of 255 x 128, times 1017, fit an int32

// GROUP inputs of one row.
typedef struct {
    uint32_t codes[GROUP / 4];
    uint32_t factors;
    uint32_t start;  // sums that begin here come out without the weights' offset. Bounded groups do without
} Group;

typedef struct {
    float unit;
    float excess;  // what the weights' offset adds to each total of a bounded row
} RowScale;

INLINE bool is_bounded(int format) { return format == INT8_DOT; }

INLINE i64 rounded_row_bytes(const Weight *w) { return sizeof(RowScale) + ceil_div(w->in, GROUP) * sizeof(Group); }

INLINE Group *groups_of(const Block *block) { return (Group *)((RowScale *)block->packed + block->rows); }

static inline vec load_or_zero(const float *x, i64 left) { return left > 0 ? load_part(x, left, 0) : splat(0); }

// Never so small that its inverse overflows, and NaN if the row is not finite.
INLINE float largest_magnitude(const float *x, i64 count) {
    int32_t largest = 0;  // magnitudes order as their bits do, with NaN on top
    for (i64 i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, x + i, sizeof bits);
        largest = (bits & INT32_MAX) > largest ? bits & INT32_MAX : largest;
    }
    float value;
    memcpy(&value, &largest, sizeof value);
    return !isfinite(value) ? NAN : value > 0x1p-100f ? value : 0x1p-100f;
}

// Rounds LANES groups, of which each has a lane of `inputs` and of `fields`. Returns their codes' weighted sum.
INLINE uvec round_groups(int format, const vec inputs[GROUP], float gain, float top_code, vec fields[LANES]) {
    vec above[2] = {{0}}, below[2] = {{0}}, multipliers[2];  // for each of a lane's two sums
    UNROLL for (int i = 0; i < GROUP; i++) {
        int s = i / 2 % 2;
        above[s] = is_bounded(format) ? above[s] + vmax(inputs[i], splat(0)) : vmax(inputs[i], above[s]);
        below[s] = is_bounded(format) ? below[s] + vmin(inputs[i], splat(0)) : vmin(inputs[i], below[s]);
    }
    uvec factors[2], sums[2] = {{0}}, codes[GROUP / 4] = {{0}};
    UNROLL for (int s = 0; s < 2; s++) {
        vec reach = vmax(above[s], -below[s]);
        factors[s] = (uvec) __builtin_convertvector(reach * gain, ivec) + 1;
        multipliers[s] = gain * top_code / to_floats(factors[s]);
    }
    UNROLL for (int i = 0; i < GROUP; i++) {
        int s = i / 2 % 2;
        vec shifter = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
        uvec code = (uvec)fmadd(inputs[i], multipliers[s], shifter) - (uvec)shifter;
        sums[s] += code, codes[i / 4] |= (code & 255) << i % 4 * 8;
    }
    uint32_t offset = format == INT8_DOT ? WEIGHT_OFFSET : NVFP4_OFFSET;
    UNROLL for (int i = 0; i < LANES; i++)
        fields[i] = (vec)codes[i % 4];  // those past a Group's end are never stored
    fields[4] = (vec)(factors[0] | factors[1] << 16);
    fields[5] = (vec)((sums[0] * -offset & 0xffff) | sums[1] * -offset << 16);
    return sums[0] * factors[0] + sums[1] * factors[1];
}

INLINE void round_row(int format, i64 count, const Block *block, i64 row) {
    const float *x = block->x[row];
    Group *out = groups_of(block) + row;
    i64 groups = ceil_div(count, GROUP), rows = block->rows;
    // Rounding can add a half to each of 8 bounded codes, and their sum can be 8 times the largest.
    float top_code = is_bounded(format) ? 124 : 127, top_factor = is_bounded(format) ? BOUNDED_FACTOR / 8 : 32000;
    float largest = largest_magnitude(x, count), gain = top_factor / largest;
    vec weighted = {0};
    for (i64 first = 0; first < groups; first += LANES) {
        vec inputs[GROUP], fields[LANES], padded[GROUP];
        const float *source = x + first * GROUP;
        if ((first + LANES) * GROUP > count) {
            UNROLL for (i64 i = 0; i < GROUP; i++)
                padded[i] = load_or_zero(source + i * LANES, count - first * GROUP - i * LANES);
            source = (const float *)padded;
        }
        UNROLL for (int part = 0; part < GROUP; part += LANES) {
            UNROLL for (int g = 0; g < LANES; g++)
                inputs[part + g] = load(source + g * GROUP + part);
            transpose(inputs + part);
        }
        weighted += to_floats(round_groups(format, inputs, gain, top_code, fields));
        transpose(fields);
        UNROLL for (int g = 0; g < LANES; g++, out += rows)
            if (first + g < groups) memcpy(out, fields + g, sizeof *out);
    }
    float excess = is_bounded(format) ? WEIGHT_OFFSET * sum_lanes(weighted) : 0;
    ((RowScale *)block->packed)[row] = (RowScale){largest / (top_factor * top_code), excess};
}

// Adds one group of every row to the totals, which are integers if the rows are bounded.
INLINE void add_group(int format, const uint8_t *stored, const Group *x, i64 rows, Line *restrict totals) {
    enum { QUADS = GROUP / 4, AHEAD = 2048 };
    prefetch_bytes(stored + AHEAD, GROUP * line_bytes(format));
    uvec low[QUADS], high[QUADS];
    Line scales = format == NVFP4_DOT ? widen_float8(stored) : (Line){{0}, {0}};
    UNROLL for (int q = 0; q < QUADS; q++) {
        if (format == NVFP4_DOT) {
            uvec codes = (uvec)load(stored + PANEL + q * QUAD_BYTES);
            low[q] = nvfp4_bytes(codes & 0x0f0f0f0f), high[q] = nvfp4_bytes(codes >> 4 & 0x0f0f0f0f);
        } else {
            low[q] = (uvec)load(stored + 2 * q * sizeof(vec)), high[q] = (uvec)load(stored + (2 * q + 1) * sizeof(vec));
        }
    }
    _Pragma("GCC unroll 4") for (Line *total = totals; total < totals + rows; total++, x++) {
        uvec a = repeat(is_bounded(format) ? 0 : x->start), b = a;
        UNROLL for (int q = 0; q < QUADS; q++) {
            a = dot(a, low[q], x->codes[q]), b = dot(b, high[q], x->codes[q]);
            if (q > 0 && q < QUADS - 1) pin(&a), pin(&b);
        }
        a = widen_sums(a, x->factors), b = widen_sums(b, x->factors);
        if (is_bounded(format)) {
            *total = (Line){(vec)((uvec)total->low + a), (vec)((uvec)total->high + b)};
        } else {
            total->low = fmadd(to_floats(a), scales.low, total->low);
            total->high = fmadd(to_floats(b), scales.high, total->high);
        }
    }
}

// The two panels take turns, since memory delivers two streams faster than one.
INLINE void add_groups(int format, i64 in, const uint8_t *const panels[2], const Block *block, i64 rows,
                       Line totals[2][BLOCK_ROWS]) {
    i64 depth = is_bounded(format) ? BOUNDED_DEPTH : in;
    const Group *x = groups_of(block);
    Line sums[2][INTEGER_ROWS] __attribute__((aligned(64)));
    for (int p = 0; p < 2; p++)
        for (i64 r = 0; r < rows; r++) sums[p][r] = (Line){{0}, {0}};
    for (i64 first = 0; first < in; first += depth) {
        for (i64 i = first; i < min(first + depth, in); i += GROUP, x += rows) {
            UNROLL for (int p = 0; p < 2; p++)
                add_group(format, panels[p] + i * line_bytes(format), x, rows, sums[p]);
        }
        for (i64 r = 0; r < rows; r++) {
            RowScale scale = ((const RowScale *)block->packed)[r];
            Line start = {splat(-scale.excess), splat(-scale.excess)};
            UNROLL for (int p = 0; p < 2; p++) {
                Line sum = sums[p][r], total = first ? totals[p][r] : start;
                total.low += is_bounded(format) ? to_floats((uvec)sum.low) : sum.low;
                total.high += is_bounded(format) ? to_floats((uvec)sum.high) : sum.high;
                if (first + depth >= in) total.low *= scale.unit, total.high *= scale.unit;
                totals[p][r] = total, sums[p][r] = (Line){{0}, {0}};
            }
        }
    }
}

INLINE void multiply_integers(int format, i64 in, const uint8_t *const panels[2], const Block *block,
                              Line totals[2][BLOCK_ROWS]) {
    if (block->rows == 1) return add_groups(format, in, panels, block, 1, totals);  // with its totals in registers
    add_groups(format, in, panels, block, block->rows, totals);
}
