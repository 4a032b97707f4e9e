"""Weights in the panel layouts of csrc/panels.h and csrc/nvfp4.h, still in the type that their checkpoint stores."""

import ctypes
import struct
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from unmask.kernels.cpu.buffers import lasting
from unmask.kernels.cpu.library import FLOATS, Format, address
from unmask.kernels.formats import FORMATS, fp8, nvfp4
from unmask.kernels.formats.fp8 import BlockFP8Tensor, FP8Tensor
from unmask.kernels.formats.int8 import Int8Tensor
from unmask.kernels.formats.nvfp4 import NVFP4Tensor
from unmask.kernels.interface import Matrix, Weight

PIECE = 1 << 18  # elements converted at a time
DOT_STEP = 32  # inputs that the integer kernel may read at once


class PanelWeight(Weight):
    """A weight whose rows are stored in panels: groups of as many outputs as the kernels compute side by side."""

    takes: type[Matrix]  # the kind of rows that `write` accepts

    def __init__(
        self, library: ctypes.CDLL, shape: tuple[int, ...], format: Format, row_bytes: int, scaled: bool
    ) -> None:
        """A `scaled` format has a float32 scale for each row."""
        self._library, self.format = library, format
        self.shape, self.panel = shape, library.panel_width()
        self.experts, self.outputs, self.inputs = shape if len(shape) == 3 else (1, *shape)
        panels = -(-self.outputs // self.panel)
        self._data = lasting((self.experts, panels, self.panel * row_bytes), torch.uint8)
        self._row_scales = torch.zeros(self.experts, panels * self.panel * scaled, dtype=torch.float32)
        if self.outputs % self.panel:
            self._data[:, -1] = 0  # the padding is multiplied too, and stray subnormals there would be slow
        pointers = self._data.data_ptr(), self._row_scales.data_ptr()
        sizes = self.experts, self.outputs, self.inputs, panels, self.panel * row_bytes
        self.struct = struct.pack("2P6q", *pointers, format, *sizes)  # Weight in csrc/api.h
        self.packed_floats = -(-library.packed_row_bytes(self.struct) // 4)  # a product's scratch, for each row

    @property
    def nbytes(self) -> int:
        return self._data.nbytes + self._row_scales.nbytes

    def write(self, start: int, rows: Matrix, expert: int = 0) -> None:
        if not isinstance(rows, self.takes):
            raise ValueError(f"a weight of {self.takes.__name__} cannot take a {type(rows).__name__}")
        count = rows.shape[0]
        if not (0 <= start <= self.outputs - count and 0 <= expert < self.experts):
            raise ValueError(f"rows {start} to {start + count} of expert {expert} are outside {list(self.shape)}")
        step = self.panel * max(1, PIECE // self.panel // self.inputs)
        for first in range(0, count, step):
            self._write(expert, start + first, rows[first : first + step])

    @abstractmethod
    def _write(self, expert: int, start: int, rows: Any) -> None: ...


class FloatPanels(PanelWeight):
    takes = Tensor

    def __init__(self, library: ctypes.CDLL, shape: tuple[int, ...], dtype: torch.dtype, dots: bool = False) -> None:
        """With `dots`, the columns are stored in pairs, as the CPU's BF16 dot-product instruction reads them."""
        self.dtype = dtype if dtype in FLOATS else torch.float32
        format, columns = Format.BFLOAT16_DOT if dots else FLOATS[self.dtype], shape[-1] + dots * shape[-1] % 2
        super().__init__(library, shape, format, columns * self.dtype.itemsize, scaled=False)
        if columns > self.inputs:
            self._data.zero_()

    def to_float32(self) -> None:
        """Moves a 16-bit weight to float32 panels, with the same values."""
        wide = FloatPanels(self._library, self.shape, torch.float32)
        lines = self._data.view(self.dtype)
        if self.format is Format.BFLOAT16:  # its lines interleave their two halves
            lines = lines.view(-1, self.panel // 2, 2).transpose(1, 2)
        wide._data.view(torch.float32).view(lines.shape).copy_(lines)
        vars(self).update(vars(wide))

    def _write(self, expert: int, start: int, rows: Tensor) -> None:
        rows = rows.to(self.dtype).contiguous()
        source = address(rows, (len(rows), self.inputs), self.dtype)
        self._library.write_floats(self.struct, expert, start, len(rows), source, torch.get_num_threads())


class BytePanels(PanelWeight):
    """A weight of one byte a value. For integer dot products, FP8 values are rounded again, to int8 by row."""

    def __init__(self, library: ctypes.CDLL, shape: tuple[int, ...], storage: str, integer_dots: bool) -> None:
        self.takes = FORMATS[storage]
        format, columns = Format.INT8_DOT if integer_dots else Format[storage.upper()], shape[-1]
        self._scales_shape = (-(-columns // fp8.GROUP),) if format is Format.FP8_BLOCK else ()
        extra = -columns % DOT_STEP if integer_dots else 4 * sum(self._scales_shape)
        super().__init__(library, shape, format, columns + extra, scaled=not self._scales_shape)

    def _write(self, expert: int, start: int, rows: Int8Tensor | FP8Tensor | BlockFP8Tensor) -> None:
        if self.format is Format.INT8_DOT and not isinstance(rows, Int8Tensor):
            rows = Int8Tensor.of(rows.dequantize())
        count, (codes, scales) = rows.shape[0], (tensor.contiguous() for tensor in rows.tensors)
        sources = (
            address(codes.view(torch.uint8), (count, self.inputs), torch.uint8),
            address(scales, (count, *self._scales_shape)),
        )
        self._library.write_bytes(self.struct, expert, start, count, *sources, torch.get_num_threads())


class NVFP4Panels(PanelWeight):
    takes = NVFP4Tensor

    def __init__(self, library: ctypes.CDLL, shape: tuple[int, ...], integer_dots: bool) -> None:
        if shape[-1] % nvfp4.GROUP:
            raise ValueError(f"an NVFP4 weight needs a multiple of {nvfp4.GROUP} columns, not {shape[-1]}")
        format = Format.NVFP4_DOT if integer_dots else Format.NVFP4
        super().__init__(library, shape, format, shape[-1] // 2 + shape[-1] // nvfp4.GROUP, scaled=True)

    def _write(self, expert: int, start: int, rows: NVFP4Tensor) -> None:
        count, (codes, groups, scales) = rows.shape[0], (tensor.contiguous() for tensor in rows.tensors)
        sources = (
            address(codes, (count, self.inputs // 2), torch.uint8),
            address(groups, (count, self.inputs // nvfp4.GROUP), torch.uint8),
            address(scales, (count,)),
        )
        self._library.write_nvfp4(self.struct, expert, start, count, *sources, torch.get_num_threads())
