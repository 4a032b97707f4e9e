"""NVFP4 weights in the order that tensor cores read them, and their decoding in registers.

A *panel* is 64 columns of a weight. For each of its rows it has eight words of codes and one word of four scales.
A tensor core takes columns 8j + 2t and 8j + 2t + 1 from thread t of four. So word 2t + h holds those two columns of the
panel's half h, for j from 0 to 3, as nibble j of its low and of its high 16 bits. Each thread then decodes only its own
words, two values at a time, and no decoded value passes through memory.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from unmask.kernels.interface import Matrix, Weight
from unmask.kernels.nvfp4 import GROUP, NVFP4Tensor
from unmask.kernels.triton.launch import ceil_div

PANEL = 64
SHRINK = 128  # `decode` gives code x group scale / SHRINK, which float16 and bfloat16 both hold exactly
SIGNS = tl.constexpr(-0x7FFF8000)  # 0x80008000 as an int32


class PackedWeight(Weight):
    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.shape = shape
        experts, features, columns = (1, *shape)[-3:]
        panels = ceil_div(columns, PANEL)
        self.codes = torch.empty(experts, panels, features, 8, dtype=torch.int32, device=device)
        self.group_scales = torch.empty(experts, panels, features, dtype=torch.int32, device=device)
        self.row_scales = torch.empty(experts, features, dtype=torch.float32, device=device)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.group_scales.nbytes + self.row_scales.nbytes

    def write(self, start: int, rows: Matrix, expert: int = 0) -> None:
        assert isinstance(rows, NVFP4Tensor)
        count, columns = rows.shape
        device, panels, span = self.codes.device, self.codes.shape[1], slice(start, start + count)
        padding = panels * PANEL - columns
        scales = F.pad(rows.group_scales.to(device), (0, padding // GROUP))
        codes = F.pad(rows.codes.to(device), (0, padding // 2)).view(*scales.shape, GROUP // 2)

        # A scale is kept as the exponent and three mantissa bits of float16(SHRINK x scale): exact, and never
        # subnormal, so that a shift decodes it. Its sign, or its being zero, moves into the codes.
        sizes = scales & 0x7F
        codes = (codes ^ (scales >> 7)[..., None] * 0x88) * (sizes > 0)[..., None]
        scales = ((sizes.view(torch.float8_e4m3fn).half() * SHRINK).view(torch.int16) >> 7).to(torch.uint8)

        first, second = codes.view(count, panels, 2, 2, 2, 4).unbind(4)  # [row, panel, h, j // 2, t] for even, odd j
        halves = torch.stack([first & 0x0F | second << 4, first >> 4 | second & 0xF0], dim=3)
        words = halves.permute(1, 0, 5, 2, 3, 4).reshape(panels, count, 32).view(torch.int32)
        self.codes[expert, :, span] = words
        self.group_scales[expert, :, span] = scales.contiguous().view(torch.int32).T
        self.row_scales[expert, span] = rows.row_scales.to(device) * SHRINK


@triton.jit
def decode(words: tl.tensor, scales: tl.tensor, STORED: tl.constexpr, OPERAND: tl.constexpr) -> tl.tensor:
    """Words [rows, 8] and scales [rows] of one panel, as values [rows, 64].

    A code's three low bits, put where a float's exponent meets its mantissa, read as the code's value times a tiny
    power of two, with 0.5 as a subnormal. The scale carries the power of two that makes up for it.
    """
    ROWS: tl.constexpr = words.shape[0]
    words = words.reshape(ROWS, 4, 2).permute(0, 2, 1)[:, :, None, :]  # [row, h, j, t]
    top = words << (12 - 4 * tl.arange(0, 4))[None, None, :, None]
    scales = (scales[:, None] >> (8 * tl.arange(0, 4))[None, :]) & 0xFF
    if tl.bfloat16 == STORED:
        pairs = (top & SIGNS) | ((top >> 6) & 0x01C001C0)
        scales = (scales << 4) + 0x7000
    else:
        pairs = (top & SIGNS) | ((top >> 3) & 0x0E000E00)
        scales = scales << 7
    codes = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).reshape(ROWS, 4, 16)
    scales = scales.to(tl.int16)[:, :, None]
    return (_read(codes, STORED, OPERAND) * _read(scales, STORED, OPERAND)).reshape(ROWS, 64)


@triton.jit
def _read(bits: tl.tensor, STORED: tl.constexpr, OPERAND: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == OPERAND:
        values = bits.to(tl.bfloat16, bitcast=True)
    elif tl.bfloat16 == STORED:  # only in the interpreter, whose own widening gets subnormals wrong
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = bits.to(tl.float16, bitcast=True).to(OPERAND)
    return values
