"""Sends several small arrays to a device in one copy, from pinned memory."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

DTYPES = {np.float32: torch.float32, np.int32: torch.int32, np.int64: torch.int64, np.bool_: torch.bool}
ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is less aligned


class StagingBuffer:
    """Gathers arrays for one copy: call `clear`, then `put` for each, then `upload`.

    The first array always gets the same address, which CUDA graphs need.
    """

    def __init__(self, device: torch.device, nbytes: int) -> None:
        self._pinned = torch.empty(nbytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._bytes = self._pinned.numpy()
        self._target = self._pinned.to(device)  # on a CPU, the same memory
        self._uploaded = torch.cuda.Event() if device.type == "cuda" else None
        self._used = 0

    def clear(self) -> None:
        if self._uploaded:  # The last copy must be over. This does not wait for the kernels that were queued after it.
            self._uploaded.synchronize()
        self._used = 0

    def put(self, array: NDArray[Any]) -> Tensor:
        """The tensor that holds the array from `upload` until the next `clear`."""
        place = slice(self._used, self._used + array.nbytes)
        if place.stop > len(self._bytes):  # rare: many long prompts have arrived at once
            return torch.from_numpy(array.copy()).to(self._target.device, non_blocking=True)
        self._bytes[place].view(array.dtype)[:] = array.ravel()
        self._used = place.stop + -place.stop % ALIGNMENT
        return self._target[place].view(DTYPES[array.dtype.type]).view(array.shape)

    def upload(self) -> None:
        if self._target is not self._pinned:
            self._target[: self._used].copy_(self._pinned[: self._used], non_blocking=True)
        if self._uploaded:
            self._uploaded.record()
