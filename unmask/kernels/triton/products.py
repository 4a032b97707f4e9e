"""The matmul's two main loops. Each multiplies one tile over one part of the depth.

A tile's `place` is its expert, the weight's rows, the input's rows, and which of those exist.
"""

import triton
import triton.language as tl

from unmask.kernels.triton.packed import load_panel


@triton.jit
def _share(steps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's steps of the loop. With constant bounds, the compiler would unroll a short loop whole."""
    part, parts = tl.program_id(1), tl.num_programs(1)
    first, end = steps * part // parts, steps * (part + 1) // parts
    tl.assume(first < end)  # If the loop might not run, ptxas waits after every wgmma.
    return first, end


@triton.jit
def _within(step: tl.tensor, DEPTH: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Which of a step's columns exist. If all always do, the compiler drops the mask."""
    return tl.full((WIDTH,), True, tl.int1) if DEPTH % WIDTH == 0 else tl.arange(0, WIDTH) < DEPTH - step * WIDTH


@triton.jit
def decoded_product(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    place: tl.tuple,
    x_stride: tl.tensor,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    OPERAND: tl.constexpr,
    RUN: tl.constexpr,
    WAIT: tl.constexpr,
) -> tl.tensor:
    """In the inputs' type, with a weight that is unquantized or packed."""
    expert, line, source, real = place
    k = tl.arange(0, 64)
    x += source[None, :] * x_stride + k[:, None]
    first, end = _share((DEPTH + 63) // 64)
    total = tl.full((line.shape[0], source.shape[0]), 0.0, tl.float32)
    for panel in range(first, end):
        within = _within(panel, DEPTH, 64)
        if FORMAT is None:
            start = weight + ((expert * HEIGHT + line[:, None]) * DEPTH + k[None, :])
            tile = tl.load(start + panel * 64, within[None, :], 0.0)
        else:
            tile = load_panel(weight, scales, expert, line, panel, HEIGHT, DEPTH, FORMAT, x.dtype.element_ty, RUN)
        inputs = tl.load(x + panel * 64, within[:, None] & real[None, :], 0.0)
        total = tl.dot(tile.to(OPERAND), inputs.to(OPERAND), total, input_precision="ieee")
        if WAIT:  # Any use of the sum, even by no instruction, makes the compiler wait for the dot here.
            total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, is_pure=False, pack=1)
    return total


@triton.jit
def native_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    place: tl.tuple,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """In the weight's type, with quantized inputs. DEPTH counts bytes, and both scales are those of groups."""
    expert, line, source, real = place
    STEPS: tl.constexpr = (DEPTH + 127) // 128
    k = tl.arange(0, 128)
    x += source[None, :] * DEPTH + k[:, None]
    weight += (expert * HEIGHT + line[:, None]) * DEPTH + k[None, :]
    if FORMAT == "nvfp4":
        scales += (expert * STEPS * HEIGHT + line[:, None]) * 16 + tl.arange(0, 16)[None, :]
        x_scales += source[:, None] * STEPS * 16 + tl.arange(0, 16)[None, :]
    elif FORMAT == "fp8_block":
        scales += expert * STEPS * HEIGHT + line
        x_scales += source * STEPS

    first, end = _share(STEPS)
    total = tl.full((line.shape[0], source.shape[0]), 0, tl.int32 if FORMAT == "int8" else tl.float32)
    for step in tl.range(first, end, num_stages=STAGES):  # Named here, the stages also prefetch the scales.
        within = _within(step, DEPTH, 128)
        tile = tl.load(weight + step * 128, within[None, :], 0.0)
        inputs = tl.load(x + step * 128, within[:, None] & real[None, :], 0.0)
        if FORMAT == "nvfp4":
            own, theirs = tl.load(scales + step * HEIGHT * 16), tl.load(x_scales + step * 16, real[:, None], 0.0)
            total = tl.dot_scaled(tile, own, "e2m1", inputs, theirs, "e2m1", total)
        elif FORMAT == "fp8_block":
            own, theirs = tl.load(scales + step * HEIGHT), tl.load(x_scales + step, real, 0.0)
            total += tl.dot(tile, inputs) * (own[:, None] * theirs[None, :])
        else:
            total = tl.dot(tile, inputs, total, out_dtype=total.dtype)
    return total.to(tl.float32)
