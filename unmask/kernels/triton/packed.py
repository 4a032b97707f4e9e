"""NVFP4 weights in the order that tensor cores read them, and their decoding in registers.

A *panel* is 64 columns of a weight. For each of its rows it has eight words of codes and one word of four scales.
Four threads share a row of a tensor core's tile, and take turns along it, each with a *run* of adjacent column pairs.
Word 2t + h holds the four pairs that thread t takes from the panel's half h: pair j is nibble j of its low and of its
high 16 bits. So a thread decodes only its own words, two values at a time, and no value passes through memory.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from unmask.kernels.interface import Matrix, Weight
from unmask.kernels.nvfp4 import GROUP, NVFP4Tensor
from unmask.kernels.triton.launch import INTERPRETED, ceil_div

PANEL = 64  # part of the layout, not a setting
SHRINK = 128  # `decode` gives code x group scale / SHRINK, which float16 and bfloat16 both hold exactly
SIGNS = tl.constexpr(-0x7FFF8000)  # 0x80008000 as an int32
# Two products in one instruction; left to itself, the compiler unpacks and repacks each pair. sm_80 has no plain
# bfloat16 multiply, but adding -0 changes nothing.
NATIVE = tl.constexpr(not INTERPRETED)
TIMES_FLOAT16 = tl.constexpr("mul.f16x2 $0, $1, $2;")
TIMES_BFLOAT16 = tl.constexpr("{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }")


class PackedWeight(Weight):
    def __init__(self, shape: tuple[int, ...], device: torch.device, run: int) -> None:
        self.shape = shape
        self.run = run
        experts, features, columns = (1, *shape)[-3:]
        panels = ceil_div(columns, PANEL)
        self.codes = torch.empty(experts, panels, features, 8, dtype=torch.int32, device=device)
        self.group_scales = torch.empty(experts, panels, features, dtype=torch.int32, device=device)
        self.row_scales = torch.empty(experts, features, dtype=torch.float32, device=device)

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return self.codes, self.group_scales, self.row_scales

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def write(self, start: int, rows: Matrix, expert: int = 0) -> None:
        assert isinstance(rows, NVFP4Tensor)
        count, columns = rows.shape
        device, panels, span = self.codes.device, self.codes.shape[1], slice(start, start + count)
        padding = panels * PANEL - columns
        scales = F.pad(rows.group_scales.to(device), (0, padding // GROUP))
        codes = F.pad(rows.codes.to(device), (0, padding // 2)).reshape(*scales.shape, GROUP // 2)

        # A scale is kept as the exponent and three mantissa bits of float16(SHRINK x scale): exact, and never
        # subnormal, so that a shift decodes it. Its sign, or its being zero, moves into the codes.
        sizes = scales & 0x7F
        codes = (codes ^ (scales >> 7)[..., None] * 0x88) * (sizes > 0)[..., None]
        scales = ((sizes.view(torch.float8_e4m3fn).half() * SHRINK).view(torch.int16) >> 7).to(torch.uint8)

        by_thread = codes.reshape(count, panels, 2, 4 // self.run, 4, self.run).transpose(4, 5)
        first, second = by_thread.reshape(count, panels, 2, 2, 2, 4).unbind(4)  # [row, panel, h, j // 2, t]
        halves = torch.stack([first & 0x0F | second << 4, first >> 4 | second & 0xF0], dim=3)
        words = halves.permute(1, 0, 5, 2, 3, 4).reshape(panels, count, 32).view(torch.int32)
        self.codes[expert, :, span] = words
        self.group_scales[expert, :, span] = scales.contiguous().view(torch.int32).T
        self.row_scales[expert, span] = rows.row_scales.to(device) * SHRINK


@triton.jit
def decode(words: tl.tensor, scales: tl.tensor, STORED: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Words [rows, 8] and scales [rows] of one panel, as values [rows, 64].

    A code's three low bits, put where a float's exponent meets its mantissa, read as the code's value times a tiny
    power of two, with 0.5 as a subnormal. The scale carries the power of two that makes up for it.
    """
    ROWS: tl.constexpr = words.shape[0]
    # Joins, not a shift by tl.arange: the compiler keeps a tile in registers only if it stems from loads and constants.
    top = tl.join(tl.join(words << 12, words << 4), tl.join(words << 8, words))
    top = top.reshape(ROWS, 4, 8 // RUN, RUN).permute(0, 2, 1, 3)  # a word per pair, its nibbles on top
    scales = tl.join(tl.join(scales, scales >> 16), tl.join(scales >> 8, scales >> 24)).reshape(ROWS, 4) & 0xFF
    if tl.bfloat16 == STORED:
        pairs = (top & SIGNS) | ((top >> 6) & 0x01C001C0)
        scales = scales << 4 | 0x7000
    else:
        pairs = (top & SIGNS) | ((top >> 3) & 0x0E000E00)
        scales = scales << 7
    codes = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).reshape(ROWS, 4, 16)
    scales = scales.to(tl.int16)[:, :, None].broadcast_to(ROWS, 4, 16)
    if tl.bfloat16 == STORED and NATIVE:
        values = tl.inline_asm_elementwise(TIMES_BFLOAT16, "=r,r,r", [codes, scales], tl.bfloat16, True, pack=2)
    elif NATIVE:
        values = tl.inline_asm_elementwise(TIMES_FLOAT16, "=r,r,r", [codes, scales], tl.float16, True, pack=2)
    elif tl.bfloat16 == STORED:  # widened by a shift, since the interpreter's own cast gets subnormals wrong
        values = (codes.to(tl.int32) << 16).to(tl.float32, bitcast=True)
        values *= (scales.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = codes.to(tl.float16, bitcast=True) * scales.to(tl.float16, bitcast=True)
    return values.reshape(ROWS, 64)
