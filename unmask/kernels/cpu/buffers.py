"""Reuses the memory of large results, which the allocator would hand back to the system and fault in again."""

import weakref
from collections import defaultdict, deque
from math import prod

import numpy as np
import torch
from torch import Tensor

SMALL = 1 << 15  # floats; the allocator reuses these by itself
SPARES = 4  # idle buffers kept of each size


class Buffers:
    def __init__(self, small: int = SMALL, spares: int | None = SPARES) -> None:
        self._small = small
        self._idle: defaultdict[int, deque[np.ndarray]] = defaultdict(lambda: deque(maxlen=spares))

    def empty(self, *shape: int) -> Tensor:
        """An uninitialized float32 tensor. Its memory is used again only after it and all its views are gone."""
        count = prod(shape)
        if count < self._small:
            return torch.empty(*shape, dtype=torch.float32)
        capacity = 1 << (count - 1).bit_length()  # the part never touched takes no memory
        idle = self._idle[capacity]
        try:
            buffer = idle.pop()
        except IndexError:
            buffer = torch.empty(capacity, dtype=torch.float32).numpy()
        lease = buffer[:count].reshape(shape)  # the tensor's storage holds the only reference to this array
        weakref.finalize(lease, idle.append, buffer)
        return torch.from_numpy(lease)
