// Multiplies packed rows by a panel. This is the one file that is compiled again for each kind of dot instruction.
//
// In the integer products, some weights stay in registers while every row passes by, so they are decoded only once.
#include "dot.h"

#include "folding.h"
#ifdef NARROW_SUMS
#include "dot_narrow.h"
#else
#include "dot_wide.h"
#endif
#ifdef __AVX512BF16__
#include "dot_bfloat16.h"
#endif

i64 packed_row_bytes(const Weight *w) {
    if (w->format == BFLOAT16_DOT) return ceil_div(w->in, LANES) * LANES * 2;
    return takes_packed_rows(w->format) ? rounded_row_bytes(w) : 0;
}

i64 packed_block_rows(const Weight *w) { return w->format == BFLOAT16_DOT ? SMALL_BLOCK : INTEGER_ROWS; }

float finish_nvfp4_output(uint8_t *panel, i64 groups, i64 output) {
    return FOLDS ? scales_to_shares(panel, groups, output) : FLOAT8_GAIN / 2;
}

void pack_row(const Weight *w, const Block *block, i64 row) {
#ifdef __AVX512BF16__
    if (w->format == BFLOAT16_DOT)
        return pack_bfloat16(block->x[row], w->in, (uint16_t *)(block->packed + row * packed_row_bytes(w)));
#endif
    w->format == INT8_DOT ? round_row(INT8_DOT, w->in, block, row) : round_row(NVFP4_DOT, w->in, block, row);
}

void multiply_packed(const Weight *w, const uint8_t *const panels[2], const Block *block, Line totals[2][BLOCK_ROWS]) {
#ifdef __AVX512BF16__
    if (w->format == BFLOAT16_DOT) {
        for (int p = 0; p < 2; p++) multiply_bfloat16(w, panels[p], block, totals[p]);
        return;
    }
#endif
    if (w->format == INT8_DOT) return multiply_integers(INT8_DOT, w->in, panels, block, totals);
    multiply_integers(NVFP4_DOT, w->in, panels, block, totals);
}
