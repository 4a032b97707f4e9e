"""The collectives between tensor-parallel ranks: NCCL on GPUs and gloo on a CPU, both on loopback."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from unmask.errors import GenerationError
from unmask.models.loading.loader import Shard

TIMEOUT = timedelta(minutes=10)  # for a rank that hangs; one that dies is noticed at once


class Group:
    """Apart from torch.distributed's default group, which is the user's. It can be pickled until it connects."""

    def __init__(self, rank: int, size: int, device: torch.device, store_file: str) -> None:
        self.shard = Shard(rank, size, self.all_reduce)
        self.device = device
        self._store_file = store_file
        self._backend: Any = None

    def connect(self) -> None:
        rank, size = self.shard.rank, self.shard.size
        store = dist.FileStore(self._store_file, size)
        if self.device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            torch.cuda.set_device(self.device)
            self._backend = dist.ProcessGroupNCCL(store, rank, size, TIMEOUT)  # type: ignore[arg-type]
        else:
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._devices, options._timeout = [dist.ProcessGroupGloo.create_device("127.0.0.1")], TIMEOUT
            self._backend = dist.ProcessGroupGloo(store, rank, size, options)
        self.min(0)  # NCCL sets up its communicator in the first collective, and cannot be aborted until it has

    def all_reduce(self, x: Tensor) -> Tensor:
        _run(self._backend.allreduce, [x])
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """From rank 0."""
        _run(self._backend.broadcast, x, 0)
        return x

    def min(self, value: int) -> int:
        values = torch.zeros(self.shard.size, dtype=torch.int64, device=self.device)
        values[self.shard.rank] = value
        return int(self.all_reduce(values).min())

    def abort(self) -> None:
        """Makes NCCL kernels that wait for a dead rank return, with wrong sums, in a graph replay too.

        The call itself returns only once every CUDA graph that holds a collective has been freed.
        """
        if self._backend is not None:
            self._backend.abort()


def _run(collective: Callable[..., Any], *arguments: object) -> None:
    try:
        collective(*arguments).wait()
    except RuntimeError as error:
        raise GenerationError(f"a collective between the tensor-parallel ranks failed: {error}") from error
