"""NVFP4 weights in the panels that csrc/nvfp4.h decodes."""

import ctypes

import torch

from unmask.kernels.cpu.library import Format, address
from unmask.kernels.cpu.weights import PanelWeight
from unmask.kernels.formats.nvfp4 import GROUP, NVFP4Tensor
from unmask.kernels.interface import Matrix


class NVFP4Panels(PanelWeight):
    def __init__(self, library: ctypes.CDLL, shape: tuple[int, ...], integer_dots: bool) -> None:
        if shape[-1] % GROUP:
            raise ValueError(f"an NVFP4 weight needs a multiple of {GROUP} columns, not {shape[-1]}")
        format = Format.NVFP4_DOT if integer_dots else Format.NVFP4
        super().__init__(library, shape, format, shape[-1] // 2 + shape[-1] // GROUP, scaled=True)

    def _write(self, expert: int, start: int, rows: Matrix) -> None:
        if not isinstance(rows, NVFP4Tensor):
            raise ValueError(f"an NVFP4 weight cannot take a {type(rows).__name__}")
        count, (codes, groups, scales) = rows.shape[0], (tensor.contiguous() for tensor in rows.tensors)
        sources = (
            address(codes, (count, self.inputs // 2), torch.uint8),
            address(groups, (count, self.inputs // GROUP), torch.uint8),
            address(scales, (count,)),
        )
        self._library.write_nvfp4(self.struct, expert, start, count, *sources, torch.get_num_threads())
