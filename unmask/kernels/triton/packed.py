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
from unmask.kernels.triton.launch import INTERPRETED, Launcher, ceil_div
from unmask.kernels.triton.weights import QuantizedWeight, unsigned_scales

PANEL = 64  # part of the layout, not a setting
# Codes decode to their values divided by these, which float16 and bfloat16 both hold exactly.
NVFP4_SHRINK, FP8_SHRINK = 128, 256
SIGNS = tl.constexpr(-0x7FFF8000)  # 0x80008000 as an int32
NIBBLES = tl.constexpr(-0x7E3F7E40)  # 0x81C081C0: where two bfloat16 have their signs and the bits of NVFP4 sizes
UNPACK_ROWS = 128
# Two results in one instruction; left to itself, the compiler unpacks and repacks each pair.
ASSEMBLY = tl.constexpr(not INTERPRETED)
FMA_FLOAT16 = tl.constexpr("fma.rn.f16x2 $0, $1, $2, $3;")
FMA_BFLOAT16 = tl.constexpr("fma.rn.bf16x2 $0, $1, $2, $3;")


class PackedWeight(QuantizedWeight):
    def __init__(self, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype, format: str, run: int) -> None:
        self.shape, self.dtype, self.format, self.run = shape, dtype, format, run
        experts, features, columns = (1, *shape)[-3:]
        panels, words = ceil_div(columns, PANEL), 8 if self.format == "nvfp4" else 16
        self.codes = torch.empty(experts, panels, features, words, dtype=torch.int32, device=device)
        if self.format == "fp8_block":
            groups = ceil_div(columns, fp8.GROUP)
            self.group_scales = torch.empty(experts, groups, features, dtype=torch.float32, device=device)
        else:
            self.row_scales = torch.empty(experts, features, dtype=torch.float32, device=device)
        if self.format == "nvfp4":
            self.group_scales = torch.empty(experts, panels, features, dtype=torch.int64, device=device)

    def _by_thread(self, pairs: Tensor) -> Tensor:
        """[rows, column pairs, ...] as [panels, rows, 4 threads, 8 pairs, ...]."""
        panels, rest = self.codes.shape[1], pairs.shape[2:]
        padded = pairs.new_zeros(len(pairs), panels * PANEL // 2, *rest, device=self.codes.device)
        padded[:, : pairs.shape[1]] = pairs
        turns = padded.view(len(pairs), panels, 8 // self.run, 4, self.run, *rest)
        return turns.transpose(0, 1).transpose(2, 3).flatten(3, 4)


class PackedNVFP4(PackedWeight):
    """Its bits lie so that decoding to bfloat16 takes the fewest instructions.

    Each half of a word holds four codes, `a` to `d`, with `S` for a sign and 2 to 0 for the bits of a size:

        bit   15  14  13  12  11  10   9   8   7   6   5   4   3   2   1   0
              aS  dS  d0  bS  d2  d1  cS  a2  a1  a0  b2  b1  b0  c2  c1  c0

    bfloat16 wants them where `a` is, so a shift and a mask decode `a`, `b` and `c`. `d` takes the bits that are left.
    A row of a panel also has one int64 of four scales. They are stored in 16 bits, ready to multiply, which makes the
    weight 11% larger than in a checkpoint.
    """

    def write(self, start: int, rows: Matrix, expert: int = 0) -> None:
        assert isinstance(rows, nvfp4.NVFP4Tensor)
        codes, scales = unsigned_scales(rows, self.codes.device)
        pairs = self._by_thread(codes).unflatten(3, (2, 4)).int()  # [panel, row, thread, word, pair]
        halves = pairs & 15 | pairs >> 4 << 16
        signs, (a, b, c, d) = (halves >> 3 & 0x10001).unbind(-1), (halves & 0x70007).unbind(-1)
        words = signs[0] << 15 | signs[1] << 12 | signs[2] << 9 | signs[3] << 14
        words |= a << 6 | b << 3 | c | (d & 0x60006) << 9 | (d & 0x10001) << 13
        # A decoded code reads as its value times the type's least normal number, and the scale makes up for that.
        half = torch.float16 if self.dtype == torch.float16 else torch.bfloat16
        scales = (scales.view(torch.float8_e4m3fn).float() / (NVFP4_SHRINK * torch.finfo(half).tiny)).to(half)
        scales = F.pad(scales, (0, -scales.shape[1] % 4)).contiguous().view(torch.int64)
        self._fill(start, expert, words.flatten(2), scales.T, rows.row_scales * NVFP4_SHRINK)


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
def _decode(
    words: tl.tensor, scales: tl.tensor, FORMAT: tl.constexpr, STORED: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """The words [rows, 8 or 16] and any group scales [rows] of one panel, as values [rows, 64].

    A small float's bits, put where a 16-bit float's exponent meets its mantissa, read as its value times a tiny power
    of two, subnormals included. The factor carries the power of two that makes up for it.
    """
    ROWS: tl.constexpr = words.shape[0]
    BF16: tl.constexpr = tl.bfloat16 == STORED or (tl.float32 == STORED and FORMAT == "nvfp4")
    TYPE: tl.constexpr = tl.bfloat16 if BF16 else tl.float16
    zero = tl.full((ROWS, 64), -0x8000, tl.int16)  # Adding -0 changes nothing.
    # Joins, not a shift by tl.arange: the compiler keeps a tile in registers only if it stems from loads and constants.
    if FORMAT == "nvfp4":
        last = (words << 1 & SIGNS) | (words >> 3 & 0x01800180) | (words >> 7 & 0x00400040)
        codes = tl.join(tl.join(words & NIBBLES, words << 6 & NIBBLES), tl.join(words << 3 & NIBBLES, last))
        if not BF16:
            codes = (codes & SIGNS) | (codes << 3 & 0x0E000E00)
        even = tl.join(scales.to(tl.int16), (scales >> 32).to(tl.int16))
        scales = tl.join(even, tl.join((scales >> 16).to(tl.int16), (scales >> 48).to(tl.int16))).reshape(ROWS, 4)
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


@triton.jit
def load_panel(
    words: tl.tensor,
    scales: tl.tensor,
    expert: tl.tensor,
    line: tl.tensor,
    panel: tl.tensor,
    height: tl.tensor,
    depth: tl.tensor,
    FORMAT: tl.constexpr,
    STORED: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """The rows `line` of one panel of a matrix [height, depth], as values [rows, 64] that lack their row scales."""
    WORDS: tl.constexpr = 8 if FORMAT == "nvfp4" else 16
    SHARED: tl.constexpr = 2 if FORMAT == "fp8_block" else 1  # panels to a row of scales
    panels = (depth + 63) // 64
    words += (expert * panels * height + line[:, None]) * WORDS + tl.arange(0, WORDS)[None, :]
    if scales is not None:
        scales += expert * ((panels + SHARED - 1) // SHARED) * height + line
        scales = tl.load(scales + panel // SHARED * height)
    return _decode(tl.load(words + panel * height * WORDS), scales, FORMAT, STORED, RUN)


@triton.jit
def _unpack(
    words: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    features: tl.tensor,
    depth: tl.tensor,
    FORMAT: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    panel, line = tl.program_id(0), tl.minimum(tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS), features - 1)
    values = load_panel(words, scales, 0, line, panel.to(tl.int64), features, depth, FORMAT, out.dtype.element_ty, RUN)
    if row_scales is not None:
        values = values.to(tl.float32) * tl.load(row_scales + line)[:, None]
    column = panel * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + line[:, None] * depth + column, values, column < depth)


def unpack(launch: Launcher, weight: PackedWeight) -> Tensor:
    """A matrix's values, row by row, in the type of the activations."""
    features, depth = weight.shape
    out = weight.codes.new_empty(features, depth, dtype=weight.dtype)
    grid = ceil_div(depth, PANEL), ceil_div(features, UNPACK_ROWS)
    launch(_unpack, grid, *weight.tensors, out, features, depth, weight.format, weight.run, UNPACK_ROWS)
    return out
