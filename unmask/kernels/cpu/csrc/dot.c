// Multiplies packed rows by a panel. This is the one file that is compiled again for each kind of dot instruction.
//
// A step's weights stay in registers while every row passes by, so they are decoded once and no count of rows is
// special. A packed block is [rows] RowScale, and then [steps][rows][step_groups] Group.
#include "dot.h"

#include "rounding.h"
#ifdef __AVX512BF16__
#include "dot_bfloat16.h"
#endif

// Keeps the compiler from regrouping a chain of sums, which would take more registers than there are.
INLINE void pin(uvec *sums) {
#if defined(__AVX2__) && defined(__OPTIMIZE__)
    __asm__("" : "+v"(*sums));
#endif
}

i64 packed_row_bytes(const Weight *w) {
    if (w->format == BFLOAT16_DOT) return ceil_div(w->in, LANES) * LANES * 2;
    return w->format < BFLOAT16_DOT ? 0 : sizeof(RowScale) + ceil_div(w->in, 2 * GROUP) * 2 * sizeof(Group);
}

INLINE Group *groups_of(const Block *block) { return (Group *)((RowScale *)block->packed + block->rows); }

void pack_row(const Weight *w, const Block *block, i64 row) {
#ifdef __AVX512BF16__
    if (w->format == BFLOAT16_DOT)
        return pack_bfloat16(block->x[row], w->in, (uint16_t *)(block->packed + row * packed_row_bytes(w)));
#endif
#define CALL(f) round_row(f, block->x[row], w->in, groups_of(block) + row * step_groups(f), block->rows)
    ((RowScale *)block->packed)[row] = w->format == INT8_DOT ? CALL(INT8_DOT) : CALL(NVFP4_DOT);
#undef CALL
}

// Adds one step of every row to the totals, which are integers if the rows are bounded.
INLINE void add_step(int format, const uint8_t *stored, const Group *x, i64 rows, Line *restrict totals) {
    enum { AHEAD = 2048 };
    const int together = step_groups(format), quads = together * GROUP / 4;
    UNROLL for (int at = 0; at < 4 * quads * line_bytes(format); at += CACHE_LINE)
        __builtin_prefetch(stored + AHEAD + at);
    uvec low[GROUP / 2], high[GROUP / 2];
    Line scales = format == NVFP4_DOT ? widen_float8(stored) : (Line){splat(1), splat(1)};
    UNROLL for (int q = 0; q < quads; q++) {
        if (format == NVFP4_DOT) {
            uvec codes = (uvec)load(stored + PANEL + q * QUAD_BYTES);
            low[q] = nvfp4_bytes(codes & 0x0f0f0f0f), high[q] = nvfp4_bytes(codes >> 4 & 0x0f0f0f0f);
        } else {
            uint32_t flip = WEIGHT_OFFSET ? 0 : 0x80808080;
            low[q] = (uvec)load(stored + 2 * q * sizeof(vec)) ^ flip;
            high[q] = (uvec)load(stored + (2 * q + 1) * sizeof(vec)) ^ flip;
        }
    }
    _Pragma("GCC unroll 4") for (Line *total = totals; total < totals + rows; total++, x += together) {
        uvec a = repeat(is_bounded(format) ? 0 : x->start + (together == 2 ? x[1].start : 0)), b = a;
        UNROLL for (int q = 0; q < quads; q++) {
            a = dot(a, low[q], x[q / 4].codes[q % 4]), b = dot(b, high[q], x[q / 4].codes[q % 4]);
            if (NARROW_SUMS && q > 0 && q < quads - 1) pin(&a), pin(&b);
        }
        if (NARROW_SUMS) a = widen_sums(a, x->factors), b = widen_sums(b, x->factors);
        if (is_bounded(format)) {
            *total = (Line){(vec)((uvec)total->low + a), (vec)((uvec)total->high + b)};
        } else if (is_biased(format)) {
            total->low = fmadd((vec)a - x->bias, scales.low, total->low);
            total->high = fmadd((vec)b - x->bias, scales.high, total->high);
        } else {
            vec factor = splat(NARROW_SUMS ? 1 : x->factor);
            total->low = fmadd(to_floats(a), factor * scales.low, total->low);
            total->high = fmadd(to_floats(b), factor * scales.high, total->high);
        }
    }
}

// The two panels take turns, since memory delivers two streams faster than one.
INLINE void multiply_integers(int format, i64 in, const uint8_t *const panels[2], const Block *block, i64 rows,
                              Line totals[2][BLOCK_ROWS]) {
    i64 depth = is_bounded(format) ? BOUNDED_DEPTH : in;
    const Group *x = groups_of(block);
    Line sums[2][DOT_ROWS] __attribute__((aligned(64)));
    for (int p = 0; p < 2; p++)
        for (i64 r = 0; r < rows; r++) sums[p][r] = (Line){{0}, {0}};
    for (i64 first = 0; first < in; first += depth) {
        for (i64 i = first; i < min(first + depth, in); i += step_groups(format) * GROUP) {
            UNROLL for (int p = 0; p < 2; p++)
                add_step(format, panels[p] + i * line_bytes(format), x, rows, sums[p]);
            x += rows * step_groups(format);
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

void multiply_packed(const Weight *w, const uint8_t *const panels[2], const Block *block, Line totals[2][BLOCK_ROWS]) {
#ifdef __AVX512BF16__
    if (w->format == BFLOAT16_DOT) {
        for (int p = 0; p < 2; p++) multiply_bfloat16(w, panels[p], block, totals[p]);
        return;
    }
#endif
    // A lone row keeps its totals in registers.
#define CALL(format, rows) multiply_integers(format, w->in, panels, block, rows, totals)
    if (w->format == INT8_DOT)
        block->rows == 1 ? CALL(INT8_DOT, 1) : CALL(INT8_DOT, block->rows);
    else
        block->rows == 1 ? CALL(NVFP4_DOT, 1) : CALL(NVFP4_DOT, block->rows);
#undef CALL
}
