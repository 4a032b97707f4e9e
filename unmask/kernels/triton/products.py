"""The matmul's two main loops. Each multiplies one tile over one part of the depth.

A tile's `place` is its expert, an expert's height, the weight's rows, the input's rows, and which of those exist.
"""

import triton
import triton.language as tl

from unmask.kernels.triton.packed import decode


@triton.jit
def _share(steps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    part, parts = tl.program_id(1), tl.num_programs(1)
    first, end = steps * part // parts, steps * (part + 1) // parts
    tl.assume(first < end)  # If the loop might not run, ptxas waits after every wgmma.
    return first, end


@triton.jit
def decoded_product(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    place: tl.tuple,
    depth: tl.tensor,
    x_stride: tl.tensor,
    FORMAT: tl.constexpr,
    OPERAND: tl.constexpr,
    RUN: tl.constexpr,
    WAIT: tl.constexpr,
) -> tl.tensor:
    """In the inputs' type, with a weight that is unquantized or packed."""
    expert, height, line, source, real = place
    k, panels = tl.arange(0, 64), (depth + 63) // 64
    x += source[None, :] * x_stride + k[:, None]
    WORDS: tl.constexpr = 8 if FORMAT == "nvfp4" else 16
    SHARED: tl.constexpr = 2 if FORMAT == "fp8_block" else 1  # panels to a row of scales
    if FORMAT is None:
        weight += (expert * height + line[:, None]) * depth + k[None, :]
    else:
        weight += (expert * panels * height + line[:, None]) * WORDS + tl.arange(0, WORDS)[None, :]
    if scales is not None:
        scales += expert * tl.cdiv(panels, SHARED) * height + line

    first, end = _share(panels)
    total = tl.full((line.shape[0], source.shape[0]), 0.0, tl.float32)
    for panel in range(first, end):
        within = k < depth - panel * 64
        if FORMAT is None:
            tile = tl.load(weight + panel * 64, within[None, :], 0.0)
        else:
            words = tl.load(weight + panel * height * WORDS)
            own = None if scales is None else tl.load(scales + panel // SHARED * height)
            tile = decode(words, own, FORMAT, x.dtype.element_ty, RUN)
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
    depth: tl.tensor,
    FORMAT: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """In the weight's type, with quantized inputs. `depth` counts bytes, and both scales are those of groups."""
    expert, height, line, source, real = place
    k, steps = tl.arange(0, 128), (depth + 127) // 128
    x += source[None, :] * depth + k[:, None]
    weight += (expert * height + line[:, None]) * depth + k[None, :]
    if FORMAT == "nvfp4":
        scales += (expert * steps * height + line[:, None]) * 16 + tl.arange(0, 16)[None, :]
        x_scales += source[:, None] * steps * 16 + tl.arange(0, 16)[None, :]
    elif FORMAT == "fp8_block":
        scales += expert * steps * height + line
        x_scales += source * steps

    first, end = _share(steps)
    total = tl.full((line.shape[0], source.shape[0]), 0, tl.int32 if FORMAT == "int8" else tl.float32)
    for step in tl.range(first, end, num_stages=STAGES):  # Named here, the stages also prefetch the scales.
        within = k < depth - step * 128
        tile = tl.load(weight + step * 128, within[None, :], 0.0)
        inputs = tl.load(x + step * 128, within[:, None] & real[None, :], 0.0)
        if FORMAT == "nvfp4":
            own, theirs = tl.load(scales + step * height * 16), tl.load(x_scales + step * 16, real[:, None], 0.0)
            total = tl.dot_scaled(tile, own, "e2m1", inputs, theirs, "e2m1", total)
        elif FORMAT == "fp8_block":
            own, theirs = tl.load(scales + step * height), tl.load(x_scales + step, real, 0.0)
            total += tl.dot(tile, inputs) * (own[:, None] * theirs[None, :])
        else:
            total = tl.dot(tile, inputs, total, out_dtype=total.dtype)
    return total.to(tl.float32)
