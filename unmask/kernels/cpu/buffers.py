"""Memory for the CPU kernels: large results are reused, and weights and KV lie on huge pages."""

import threading
import weakref
from collections import defaultdict, deque
from math import prod

import numpy as np
import torch
from torch import Tensor

SMALL = 1 << 15  # floats; the allocator reuses smaller buffers by itself
SPARES = 4  # idle buffers kept of each size
SLAB = 1 << 26  # bytes
ALIGNMENT = 64


_slab = threading.local()  # `rest`: a weak reference to this thread's latest slab, and the bytes taken from it


def lasting(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An uninitialized tensor for weights or KV, on huge pages.

    It is cut from a slab of memory so large that NumPy asks Linux for huge pages, from which a small model's weights
    stream about a fifth faster. A slab is freed with the last of its tensors.
    """
    nbytes = prod(shape) * dtype.itemsize
    latest, taken = vars(_slab).get("rest", (lambda: None, 0))
    if (slab := latest()) is None or taken + nbytes + ALIGNMENT > len(slab):
        slab, taken = np.empty(max(SLAB, nbytes + ALIGNMENT), np.uint8), 0
    start = taken + -(slab.ctypes.data + taken) % ALIGNMENT
    _slab.rest = weakref.ref(slab), start + nbytes
    return torch.from_numpy(slab[start : start + nbytes]).view(dtype).view(shape)


class Buffers:
    """Reuses the memory of large results. The allocator would return it to the system, and pay page faults again."""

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
