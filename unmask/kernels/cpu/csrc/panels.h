// How weights lie in memory.
//
// A panel holds PANEL outputs, input by input, so that one input's weights (a *line*) fill two vectors.
//   float32, float16  [in][PANEL] in order. So are int8 and FP8.
//   bfloat16          [in][PANEL], output j beside output j + LANES: a shift and a mask widen them.
//   NVFP4             per group of 16 inputs, PANEL scale bytes and then 4 quads; see nvfp4.h.
//   FP8_BLOCK         per 128 inputs, PANEL float32 scales and then the lines.
// In the DOT formats, an output's neighbouring inputs share a 32-bit lane.
//   BFLOAT16_DOT      [in / 2][PANEL][2].
//   INT8_DOT          [in / 4][PANEL][4], each plus 128, with `in` filled out to a multiple of 32.
//   NVFP4_DOT         as NVFP4, but a quad is [LANES][4], with output j + LANES in the nibble above output j.
//                     With AVX-512 VNNI the scales have another form; see folding.h.
#pragma once

#include "nvfp4.h"

enum { GROUP = 16, GROUP_BYTES = PANEL + 4 * QUAD_BYTES, SCALE_BLOCK = 128 };

INLINE bool takes_packed_rows(i64 format) { return format >= BFLOAT16_DOT; }

INLINE bool has_row_scales(i64 format) { return format >= NVFP4 && format != FP8_BLOCK && format != BFLOAT16_DOT; }

INLINE i64 line_bytes(i64 format) {
    if (format == NVFP4 || format == NVFP4_DOT) return GROUP_BYTES / GROUP;
    return PANEL * (format == FLOAT32 ? 4 : format <= FLOAT16 || format == BFLOAT16_DOT ? 2 : 1);
}

// The bytes of a panel before an input that starts a group or a block.
INLINE i64 bytes_before(i64 format, i64 input) {
    return input * line_bytes(format) + (format == FP8_BLOCK ? input / SCALE_BLOCK * sizeof(Line) : 0);
}

INLINE uint8_t *panel_data(const Weight *w, i64 expert, i64 panel) {
    return w->data + (expert * w->panels + panel) * w->panel_bytes;
}

// Where an output sits in its line.
INLINE i64 place(i64 format, i64 output) { return format == BFLOAT16 ? output % LANES * 2 + output / LANES : output; }

// One line, without its scales.
INLINE Line widen(i64 format, const uint8_t *line) {
    if (format == BFLOAT16) return (Line){(vec)((uvec)load(line) << 16), (vec)((uvec)load(line) & 0xffff0000)};
    if (format == FLOAT16) return (Line){widen_float16(line), widen_float16(line + 2 * LANES)};
    if (format == INT8) return (Line){widen_int8(line), widen_int8(line + LANES)};
    if (format == FP8 || format == FP8_BLOCK) return widen_float8(line);
    return (Line){load(line), load(line + 4 * LANES)};
}

// Any line of an unquantized panel.
INLINE Line table_line(i64 format, const uint8_t *panel, i64 input) {
    if (format != BFLOAT16_DOT) return widen(format, panel + input * line_bytes(format));
    const uint8_t *pair = panel + input / 2 * sizeof(Line);
    int shift = input % 2 * 16;
    return (Line){(vec)((uvec)load(pair) >> shift << 16), (vec)((uvec)load(pair + sizeof(vec)) >> shift << 16)};
}
