"""Finds values that no training leaves in a weights file, which has no checksum of its own.

A download that stopped can leave a file of the right length with zeros for what never came. Sound weights have zeros
too: padding rows, biases, a new layer or adapter. But those fill whole rows, while a gap can begin anywhere.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unmask.errors import ModelError

# This many zeros at a row's end, where the row beside it has values, mean a gap. Pruning leaves them 1 time in 10**8.
CLEAR_CUT = 16


class WeightsFile:
    """Checks each tensor when it is first read, in one pass that also brings it into the page cache."""

    def __init__(self, path: Path, handle: Any) -> None:
        self._path, self._handle = path, handle
        self._checked: set[str] = set()

    def read(self, name: str, index: Any) -> Tensor:
        tensor = self._handle.get_tensor(name)  # a view of the mapped file
        if name not in self._checked:
            if tensor.numel() and (fault := self._fault(name, tensor)):
                raise ModelError(f"{self._path} is damaged: tensor {name} {fault}; download or save it again")
            self._checked.add(name)
        return tensor[index]

    def _fault(self, name: str, tensor: Tensor) -> str | None:
        rows, summary = _rows(tensor), row_summary(tensor)
        if has_unusable_values(name, tensor, summary):
            return "holds NaN or an infinity"
        zero = summary == 0
        if not zero.any():
            return None
        if _cut_within_a_row(rows, zero) or (zero.all() and not rows.any() and self._continues_a_gap(name, tensor)):
            return "has a run of zeros, as an unfinished download leaves"
        return None

    def _continues_a_gap(self, name: str, tensor: Tensor) -> bool:
        """Whether a tensor of zeros is part of a gap: it is a norm's or ends the file, and zeros come before it too."""
        weights = [each for each in self._handle.offset_keys() if self._is_weight(each)]
        if name not in weights[1:] or (tensor.ndim > 1 and name != weights[-1]):
            return False
        return not _rows(self._handle.get_tensor(weights[weights.index(name) - 1]))[-1:].any()

    def _is_weight(self, name: str) -> bool:
        """A matrix or a norm's weight, as opposed to a bias or a quantized matrix's scales."""
        return name.endswith((".weight", ".weight_packed")) or len(self._handle.get_slice(name).get_shape()) == 3


def row_summary(tensor: Tensor) -> Tensor:
    """A number for each row, which shows quickly whether the row may be all zeros or not finite."""
    rows = _rows(tensor)
    return rows.sum(1) if rows.is_floating_point() else rows.view(torch.uint8).amax(1)


def has_unusable_values(name: str, tensor: Tensor, summary: Tensor) -> bool:
    """Whether a tensor holds NaN or an infinity. A scalar may be infinite, though, and a bias minus infinity."""
    rows = _rows(tensor)
    if not rows.is_floating_point():  # The kernels decode FP8 by shifting bits, which would make a number of NaN.
        return tensor.dtype == torch.float8_e4m3fn and 0x7F in (rows.view(torch.int8).max(), summary.max() ^ 0x80)
    if not tensor.ndim:
        return bool(tensor.isnan())
    suspects = (rows[row] for row in _where(~summary.isfinite()))  # A sum is far quicker to test, but it can overflow.
    return not all((row < torch.inf if name.endswith("bias") else row.isfinite()).all() for row in suspects)


def _rows(tensor: Tensor) -> Tensor:
    """The tensor as a matrix. One-byte floats are viewed as bytes, since torch has no arithmetic for them."""
    rows = torch.atleast_2d(tensor).flatten(0, -2)
    return rows.view(torch.uint8) if rows.itemsize == 1 else rows


def _where(flags: Tensor) -> list[int]:
    return flags.nonzero().flatten().tolist()


def _cut_within_a_row(rows: Tensor, zero: Tensor) -> bool:
    """Whether a run of zero rows begins or ends partway through the row next to it."""
    for edge in _where(zero[1:] != zero[:-1]):
        inside, cut, whole = (edge + 1, edge, edge - 1) if zero[edge + 1] else (edge, edge + 1, edge + 2)
        if not 0 <= whole < len(rows) or rows[inside].any():
            continue
        filled = rows[[cut, whole]] != 0
        own, beside = filled if inside < cut else filled.flip(1)  # from the run outwards
        gap = int(own.byte().argmax())
        if beside[:gap].sum() >= CLEAR_CUT and own.sum() >= max(4, 0.75 * (len(own) - gap)):
            return True
    return False
