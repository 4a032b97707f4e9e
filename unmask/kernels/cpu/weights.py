"""Weights in the panel layout of csrc/panels.h, still in the type that their checkpoint stores."""

import ctypes
import struct
from abc import abstractmethod

import torch
from torch import Tensor

from unmask.kernels.cpu.buffers import lasting
from unmask.kernels.cpu.library import FLOATS, Format, address
from unmask.kernels.interface import Matrix, Weight

PIECE = 1 << 18  # elements converted at a time


class PanelWeight(Weight):
    """A weight whose rows are stored in panels: groups of as many outputs as the kernels compute side by side."""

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
        count = rows.shape[0]
        if not (0 <= start <= self.outputs - count and 0 <= expert < self.experts):
            raise ValueError(f"rows {start} to {start + count} of expert {expert} are outside {list(self.shape)}")
        step = self.panel * max(1, PIECE // self.panel // self.inputs)
        for first in range(0, count, step):
            self._write(expert, start + first, rows[first : first + step])

    @abstractmethod
    def _write(self, expert: int, start: int, rows: Matrix) -> None: ...


class FloatPanels(PanelWeight):
    def __init__(self, library: ctypes.CDLL, shape: tuple[int, ...], dtype: torch.dtype, dots: bool = False) -> None:
        """With `dots`, the columns are stored in pairs, as the CPU's BF16 dot-product instruction reads them."""
        self.dtype = dtype if dtype in FLOATS else torch.float32
        format, columns = Format.BFLOAT16_DOT if dots else FLOATS[self.dtype], shape[-1] + dots * shape[-1] % 2
        super().__init__(library, shape, format, columns * self.dtype.itemsize, scaled=False)
        if columns > self.inputs:
            self._data.zero_()

    def _write(self, expert: int, start: int, rows: Matrix) -> None:
        if not isinstance(rows, Tensor):
            raise ValueError(f"a weight stored as {self.dtype} cannot take a {type(rows).__name__}")
        rows = rows.to(self.dtype).contiguous()
        source = address(rows, (len(rows), self.inputs), self.dtype)
        self._library.write_floats(self.struct, expert, start, len(rows), source, torch.get_num_threads())
