"""Quantized weights in the order that 16-bit tensor cores read them, and their decoding in registers.

A *panel* is 64 columns of a weight. Four threads share a row of a tensor core's tile, and take turns along it, each
with a *run* of adjacent column pairs. Of each row of a panel, a thread has adjacent words that hold its eight pairs: a
pair's first code lies in a word's low 16 bits, and its second at the same place in the high ones. So a thread decodes
only its own words, two values at a time, and no value passes through memory.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from unmask.kernels.formats import fp8, nvfp4
from unmask.kernels.formats.int8 import Int8Tensor
from unmask.kernels.interface import Matrix
from unmask.kernels.triton.launch import INTERPRETED, ceil_div
from unmask.kernels.triton.weights import QuantizedWeight, unsigned_scales

PANEL = 64  # part of the layout, not a setting
# Codes decode to their values divided by these, which float16 and bfloat16 both hold exactly.
NVFP4_SHRINK, FP8_SHRINK = 128, 256
SIGNS = tl.constexpr(-0x7FFF8000)  # 0x80008000 as an int32
# Two results in one instruction; left to itself, the compiler unpacks and repacks each pair.
ASSEMBLY = tl.constexpr(not INTERPRETED)
FMA_FLOAT16 = tl.constexpr("fma.rn.f16x2 $0, $1, $2, $3;")
FMA_BFLOAT16 = tl.constexpr("fma.rn.bf16x2 $0, $1, $2, $3;")


class PackedWeight(QuantizedWeight):
    def __init__(self, shape: tuple[int, ...], device: torch.device, run: int) -> None:
        self.shape, self.run = shape, run
        experts, features, columns = (1, *shape)[-3:]
        panels, words = ceil_div(columns, PANEL), 8 if self.format == "nvfp4" else 16
        self.codes = torch.empty(experts, panels, features, words, dtype=torch.int32, device=device)
        if self.format == "fp8_block":
            groups = ceil_div(columns, fp8.GROUP)
            self.group_scales = torch.empty(experts, groups, features, dtype=torch.float32, device=device)
        else:
            self.row_scales = torch.empty(experts, features, dtype=torch.float32, device=device)
        if self.format == "nvfp4":
            self.group_scales = torch.empty(experts, panels, features, dtype=torch.int32, device=device)

    def _by_thread(self, pairs: Tensor) -> Tensor:
        """[rows, column pairs, ...] as [panels, rows, 4 threads, 8 pairs, ...]."""
        panels, rest = self.codes.shape[1], pairs.shape[2:]
        padded = pairs.new_zeros(len(pairs), panels * PANEL // 2, *rest, device=self.codes.device)
        padded[:, : pairs.shape[1]] = pairs
        turns = padded.view(len(pairs), panels, 8 // self.run, 4, self.run, *rest)
        return turns.transpose(0, 1).transpose(2, 3).flatten(3, 4)


class PackedNVFP4(PackedWeight):
    """Pair j of a word is nibble j of each half. A row of a panel also has one word of four scales."""

    format = "nvfp4"

    def write(self, start: int, rows: Matrix, expert: int = 0) -> None:
        assert isinstance(rows, nvfp4.NVFP4Tensor)
        codes, scales = unsigned_scales(rows, self.codes.device)
        first, second = self._by_thread(codes).unflatten(3, (2, 2, 2)).unbind(5)  # [panel, row, thread, word, j // 2]
        halves = torch.stack([first & 0x0F | second << 4, first >> 4 | second & 0xF0], dim=4)
        # A scale is kept as the exponent and three mantissa bits of float16(shrink x scale): exact, and never
        # subnormal, so that a shift decodes it.
        scales = ((scales.view(torch.float8_e4m3fn).half() * NVFP4_SHRINK).view(torch.int16) >> 7).to(torch.uint8)
        scales = F.pad(scales, (0, -scales.shape[1] % 4)).contiguous().view(torch.int32)
        self._fill(start, expert, halves.flatten(2).view(torch.int32), scales.T, rows.row_scales * NVFP4_SHRINK)


class PackedBytes(PackedWeight):
    """Pair j of a word is byte j of each half."""

    def write(self, start: int, rows: Matrix, expert: int = 0) -> None:
        assert isinstance(rows, Int8Tensor | fp8.FP8Tensor | fp8.BlockFP8Tensor)
        pairs = F.pad(rows.codes.view(torch.uint8), (0, rows.shape[1] % 2)).unflatten(1, (-1, 2))
        words = self._by_thread(pairs).unflatten(3, (4, 2)).transpose(4, 5).flatten(2).view(torch.int32)
        shrink = 1 if isinstance(rows, Int8Tensor) else FP8_SHRINK
        if isinstance(rows, fp8.BlockFP8Tensor):
            self._fill(start, expert, words, rows.group_scales.T * shrink, None)
        else:
            self._fill(start, expert, words, None, rows.row_scales * shrink)


class PackedInt8(PackedBytes):
    format = "int8"


class PackedFP8(PackedBytes):
    format = "fp8"


class PackedBlockFP8(PackedBytes):
    format = "fp8_block"


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """a x b + c, given the int16 bits of TYPE's values. sm_80 has no other bfloat16 arithmetic."""
    if ASSEMBLY:
        CODE: tl.constexpr = FMA_BFLOAT16 if tl.bfloat16 == TYPE else FMA_FLOAT16
        result = tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], TYPE.value, True, pack=2)
    else:
        result = _widen(a, TYPE) * _widen(b, TYPE) + _widen(c, TYPE)
    return result


@triton.jit
def _widen(bits: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == TYPE:  # by a shift, since the interpreter's own cast gets subnormals wrong
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = bits.to(tl.float16, bitcast=True).to(tl.float32)
    return values


@triton.jit
def _columns(pairs: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """A word for each pair of each row, in the threads' order, as int16 [rows, 64] in the columns' order."""
    ROWS: tl.constexpr = pairs.shape[0]
    pairs = pairs.reshape(ROWS, 4, 8 // RUN, RUN).permute(0, 2, 1, 3)
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).reshape(ROWS, 64)


@triton.jit
def decode(
    words: tl.tensor, scales: tl.tensor, FORMAT: tl.constexpr, STORED: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """The words [rows, 8 or 16] and any group scales [rows] of one panel, as values [rows, 64].

    A small float's bits, put where a 16-bit float's exponent meets its mantissa, read as its value times a tiny power
    of two, subnormals included. The factor carries the power of two that makes up for it.
    """
    ROWS: tl.constexpr = words.shape[0]
    BF16: tl.constexpr = tl.bfloat16 == STORED
    TYPE: tl.constexpr = tl.bfloat16 if BF16 else tl.float16
    zero = tl.full((ROWS, 64), -0x8000, tl.int16)  # Adding -0 changes nothing.
    # Joins, not a shift by tl.arange: the compiler keeps a tile in registers only if it stems from loads and constants.
    if FORMAT == "nvfp4":
        top = tl.join(tl.join(words << 12, words << 4), tl.join(words << 8, words))
        codes = (top & SIGNS) | ((top >> 6) & 0x01C001C0 if BF16 else (top >> 3) & 0x0E000E00)
        scales = tl.join(tl.join(scales, scales >> 16), tl.join(scales >> 8, scales >> 24)).reshape(ROWS, 4) & 0xFF
        scales = (scales << 4 | 0x7000 if BF16 else scales << 7).to(tl.int16)
        values = _fma(_columns(codes, RUN), scales[:, :, None].broadcast_to(ROWS, 4, 16).reshape(ROWS, 64), zero, TYPE)
    elif FORMAT == "int8":  # A code is its low seven bits less its top bit. Each goes into a float whose step is 1.
        low, BASE = tl.join(words, words >> 8), 0x43004300 if BF16 else 0x64006400
        minus_one = tl.full((ROWS, 64), -0x4080 if BF16 else -0x4400, tl.int16)
        values = _fma(_columns(low & 0x00800080 | BASE, RUN), minus_one, _columns(low & 0x007F007F | BASE, RUN), TYPE)
    elif BF16 and FORMAT == "fp8":
        top = tl.join(words << 8, words)
        factor = tl.full((ROWS, 64), 0x7780, tl.int16)  # 2 ** 112
        values = _fma(_columns((top & SIGNS) | ((top >> 4) & 0x07F007F0), RUN), factor, zero, TYPE)
    else:
        top = tl.join(words << 8, words)
        values = _columns((top & SIGNS) | ((top >> 1) & 0x3F803F80), RUN).to(tl.float16, bitcast=True)
        if FORMAT == "fp8_block":
            values = values.to(tl.float32) * scales[:, None]
    return values
