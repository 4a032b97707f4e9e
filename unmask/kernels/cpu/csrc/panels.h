// How weights lie in memory.
//
// A panel holds PANEL outputs, input by input, so that one input's weights (a *line*) fill two vectors.
//   float32, float16  [in][PANEL] in order.
//   bfloat16          [in][PANEL], output j beside output j + LANES: a shift and a mask widen them.
//   NVFP4             per group of 16 inputs, PANEL scale bytes and then 4 quads; see nvfp4.h.
#pragma once

#include "nvfp4.h"

enum { GROUP = 16, GROUP_BYTES = PANEL + 4 * QUAD_BYTES };

INLINE i64 line_bytes(i64 format) {
    return format == NVFP4 ? GROUP_BYTES / GROUP : PANEL * (format == FLOAT32 ? 4 : 2);
}

INLINE uint8_t *panel_data(const Weight *w, i64 expert, i64 panel) {
    return w->data + (expert * w->panels + panel) * w->panel_bytes;
}

// Where an output sits in its line.
INLINE i64 place(i64 format, i64 output) { return format == BFLOAT16 ? output % LANES * 2 + output / LANES : output; }

// One line of an unquantized panel.
INLINE Line widen(i64 format, const uint8_t *line) {
    if (format == BFLOAT16) return (Line){(vec)((uvec)load(line) << 16), (vec)((uvec)load(line) & 0xffff0000)};
    if (format == FLOAT16) return (Line){widen_float16(line), widen_float16(line + 2 * LANES)};
    return (Line){load(line), load(line + 4 * LANES)};
}
