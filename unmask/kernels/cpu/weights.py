"""A weight in the panel layout of csrc/panels.h, still in the type that its checkpoint stores."""

import ctypes
import struct

import torch
from torch import Tensor

from unmask.kernels.cpu.library import FORMATS, address
from unmask.kernels.interface import Matrix, Storage, Weight
from unmask.kernels.nvfp4 import GROUP, NVFP4Tensor

PIECE = 1 << 18  # elements converted at a time


class PanelWeight(Weight):
    def __init__(self, library: ctypes.CDLL, shape: tuple[int, ...], storage: Storage) -> None:
        self._library = library
        self.shape, self.panel = shape, library.panel_width()
        self.storage = storage if storage in FORMATS else torch.float32
        self.experts, self.outputs, self.inputs = shape if len(shape) == 3 else (1, *shape)
        if isinstance(self.storage, torch.dtype):
            row_bytes = self.inputs * self.storage.itemsize
        elif self.inputs % GROUP:
            raise ValueError(f"an NVFP4 weight needs a multiple of {GROUP} columns, not {self.inputs}")
        else:
            row_bytes = self.inputs // 2 + self.inputs // GROUP
        panels = -(-self.outputs // self.panel)
        self._data = torch.empty(self.experts, panels, self.panel * row_bytes, dtype=torch.uint8)
        self._row_scales = torch.zeros(
            self.experts, panels * self.panel if storage == "nvfp4" else 0, dtype=torch.float32
        )
        if self.outputs % self.panel:
            self._data[:, -1] = 0  # the padding is multiplied too, and stray subnormals there would be slow
        pointers = self._data.data_ptr(), self._row_scales.data_ptr()
        sizes = self.experts, self.outputs, self.inputs, panels, self.panel * row_bytes
        self.struct = struct.pack("2P6q", *pointers, FORMATS[self.storage], *sizes)  # Weight in csrc/api.h

    @property
    def nbytes(self) -> int:
        return self._data.nbytes + self._row_scales.nbytes

    def write(self, start: int, rows: Matrix, expert: int = 0) -> None:
        count = rows.shape[0]
        if not (0 <= start <= self.outputs - count and 0 <= expert < self.experts):
            raise ValueError(f"rows {start} to {start + count} of expert {expert} are outside {list(self.shape)}")
        step = self.panel * max(1, PIECE // self.panel // self.inputs)
        for first in range(0, count, step):
            piece = rows[first : first + step]
            if isinstance(piece, NVFP4Tensor) and self.storage == "nvfp4":
                self._write_nvfp4(expert, start + first, piece)
            elif isinstance(piece, Tensor) and isinstance(self.storage, torch.dtype):
                piece = piece.to(self.storage).contiguous()
                source = address(piece, (len(piece), self.inputs), self.storage)
                self._library.write_floats(
                    self.struct, expert, start + first, len(piece), source, torch.get_num_threads()
                )
            else:
                raise ValueError(f"a weight stored as {self.storage} cannot take a {type(piece).__name__}")

    def _write_nvfp4(self, expert: int, start: int, rows: NVFP4Tensor) -> None:
        count = rows.shape[0]
        codes, groups, scales = rows.codes.contiguous(), rows.group_scales.contiguous(), rows.row_scales.contiguous()
        sources = (
            address(codes, (count, self.inputs // 2), torch.uint8),
            address(groups, (count, self.inputs // GROUP), torch.uint8),
            address(scales, (count,)),
        )
        self._library.write_nvfp4(self.struct, expert, start, count, *sources, torch.get_num_threads())
