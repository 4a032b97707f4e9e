"""int8 and FP8 weights, a byte each, in the panels of csrc/panels.h."""

import ctypes

import torch
from torch import Tensor

from unmask.kernels.cpu.library import Format, address
from unmask.kernels.cpu.weights import PanelWeight
from unmask.kernels.formats.base import QuantizedTensor
from unmask.kernels.formats.fp8 import GROUP, BlockFP8Tensor, FP8Tensor
from unmask.kernels.formats.int8 import Int8, Int8Tensor
from unmask.kernels.interface import Matrix

DOT_STEP = 32  # inputs that the integer kernel may read at once


class BytePanels(PanelWeight):
    """A weight of one byte a value. For integer dot products, FP8 values are rounded again, to int8 by row."""

    takes: type[QuantizedTensor]
    exact: Format

    def __init__(self, library: ctypes.CDLL, shape: tuple[int, ...], integer_dots: bool) -> None:
        format, columns = Format.INT8_DOT if integer_dots else self.exact, shape[-1]
        self._scales_shape = (-(-columns // GROUP),) if format is Format.FP8_BLOCK else ()
        extra = -columns % DOT_STEP if integer_dots else 4 * sum(self._scales_shape)
        super().__init__(library, shape, format, columns + extra, scaled=not self._scales_shape)

    def _write(self, expert: int, start: int, rows: Matrix) -> None:
        if not isinstance(rows, self.takes):
            raise ValueError(f"a weight of {self.takes.__name__} cannot take a {type(rows).__name__}")
        if self.format is Format.INT8_DOT and not isinstance(rows, Int8Tensor):
            rows = _as_int8(rows.dequantize())
        count, (codes, scales) = rows.shape[0], (tensor.contiguous() for tensor in rows.tensors)
        sources = (
            address(codes.view(torch.uint8), (count, self.inputs), torch.uint8),
            address(scales, (count, *self._scales_shape)),
        )
        self._library.write_bytes(self.struct, expert, start, count, *sources, torch.get_num_threads())


def _as_int8(values: Tensor) -> Int8Tensor:
    largest = values.abs().amax(1)
    return Int8().quantize(values, largest, largest.max())


class Int8Panels(BytePanels):
    takes, exact = Int8Tensor, Format.INT8


class FP8Panels(BytePanels):
    takes, exact = FP8Tensor, Format.FP8


class BlockFP8Panels(BytePanels):
    takes, exact = BlockFP8Tensor, Format.FP8_BLOCK
