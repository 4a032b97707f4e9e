"""Speeds up small forwards with tapes, which do on a CPU what CUDA graphs do on a GPU.

A tape is the recorded list of a forward's calls into the C library. One call into C replays it, with no Python in
between.
"""

import ctypes
import struct
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from unmask.kernels.cpu.backend import CpuKernels
from unmask.kernels.cpu.buffers import Buffers
from unmask.kernels.cpu.library import MAX_ARGUMENTS, REPLAYED, SIGNATURES

MAX_ROWS = 64  # past this, Python's share of a forward is too small to matter
MAX_SHAPES = 128  # the most shapes that are remembered, recorded or not
EAGER_RUNS = 2  # plain runs of a shape before it is recorded, since recording is slow

# What a forward may ask of torch and still be replayed: nothing that reads or writes a tensor's values.
DESCRIBING = {"__get__", "__len__", "data_ptr", "is_contiguous", "numel", "stride"}
VIEWING = {"__getitem__", "contiguous", "split_with_sizes", "view"}


class Recorder(TorchFunctionMode):
    """Stands in for the C library and records the calls. `complete` turns false if torch computes anything too."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.calls, self.complete = bytearray(), True
        self.kept: list[object] = []  # what the calls point to
        self._library = library
        self._buffers = Buffers(small=0, spares=None)  # it frees nothing, and reuses memory as a replay then will
        self._allocating = False

    def empty(self, *shape: int) -> Tensor:
        self._allocating = True
        out = self._buffers.empty(*shape)
        self._allocating = False
        return out

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, name)

    def _call(self, name: str, *arguments: Any) -> Any:
        if name in REPLAYED:
            self.kept += [argument for argument in arguments if isinstance(argument, bytes)]
            values = [ctypes.cast(a, ctypes.c_void_p).value if isinstance(a, bytes) else a or 0 for a in arguments]  # type: ignore[arg-type]
            kinds = "".join("d" if letter == "f" else "q" for letter in SIGNATURES[name][2:])
            self.calls += struct.pack(f"q{kinds}{8 * (MAX_ARGUMENTS - len(kinds))}x", REPLAYED.index(name), *values)
        else:
            self.complete = False
        return getattr(self._library, name)(*arguments)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.__name__ in VIEWING:
            view = result[0] if isinstance(result, tuple | list) else result
            self.complete &= view.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()
        elif func.__name__ not in DESCRIBING and not self._allocating:
            self.complete = False
        return result


class Tape:
    def __init__(self, library: ctypes.CDLL, recorder: Recorder, result: Tensor) -> None:
        self.result, self._recorder = result, recorder
        count = len(recorder.calls) // (8 + 8 * MAX_ARGUMENTS)
        self.replay: Callable[[], bool] = partial(library.replay, bytes(recorder.calls), count)


class Tapes:
    """Records and replays the tapes of one model.

    Work that computes anything in torch, such as routing to experts, is never replayed.
    """

    def __init__(self, kernels: CpuKernels) -> None:
        self.replays = 0
        self._kernels = kernels
        self._known: OrderedDict[Hashable, Tape | int] = OrderedDict()  # a tape, or the count of plain runs
        self._replayable = True

    def clear(self) -> None:
        """Forgets every tape, since a weight or the KV cache has moved."""
        self._known.clear()

    def run(self, key: Hashable, rows: int, work: Callable[[], Tensor]) -> Tensor:
        """Runs `work`, or replays its tape. The result is valid until the next run.

        All work under the same key must have its inputs at the same addresses.
        """
        if rows > MAX_ROWS or not self._replayable:
            return work()
        key = key, rows, torch.get_num_threads()
        known = self._known.pop(key, 0)
        if len(self._known) >= MAX_SHAPES:
            self._known.popitem(last=False)
        if isinstance(known, Tape):
            self._known[key] = known
            self.replays += 1
            return known.result if known.replay() else work()  # a plain run raises the replay's error
        if known < EAGER_RUNS:
            self._known[key] = known + 1
            return work()
        recorder = Recorder(self._kernels.library)
        with self._kernels.calling(recorder, recorder.empty), recorder:
            result = work()
        self._replayable = recorder.complete
        if recorder.complete:
            self._known[key] = Tape(self._kernels.library, recorder, result)
        return result
