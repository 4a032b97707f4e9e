"""Tensor parallelism on one machine. This process is rank 0; Ray actors hold the other shards and mirror its forwards.

Only the layers are split. Scheduling, the head and sampling run on rank 0 alone.
"""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from unmask import cluster
from unmask.engine.config import EngineConfig
from unmask.engine.worker.packing import Packed
from unmask.engine.worker.runner import Runner
from unmask.errors import GenerationError, ModelError, ParameterError
from unmask.kernels.interface import Kernels
from unmask.kernels.select import select_kernels
from unmask.models.base import Model
from unmask.models.loading.build import LoadOptions, dry_run, load_model, open_source
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Shard

logger = logging.getLogger(__name__)

TIMEOUT = timedelta(minutes=10)  # for a rank that hangs; gloo notices one that dies at once


class _Group:
    """A process group of its own, so that engines and the user's torch.distributed do not meet."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.shard = Shard(rank, size, self.all_reduce)
        self._device = device

    def connect(self, meeting_file: str) -> None:
        rank, size = self.shard.rank, self.shard.size
        store = dist.FileStore(meeting_file, size)
        self._backend: Any
        if self._device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            self._backend = dist.ProcessGroupNCCL(store, rank, size, TIMEOUT)  # type: ignore[arg-type]
        else:
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._devices, options._timeout = [dist.ProcessGroupGloo.create_device("127.0.0.1")], TIMEOUT
            self._backend = dist.ProcessGroupGloo(store, rank, size, options)

    def all_reduce(self, x: Tensor) -> Tensor:
        _wait(self._backend.allreduce([x]))
        return x

    def from_first(self, x: Tensor) -> Tensor:
        _wait(self._backend.broadcast(x, 0))
        return x

    def smallest(self, value: int) -> int:
        values = torch.zeros(self.shard.size, dtype=torch.int64, device=self._device)
        values[self.shard.rank] = value
        return int(self.all_reduce(values).min())


def _wait(work: Any) -> None:
    try:
        work.wait()
    except RuntimeError as error:
        raise GenerationError("a tensor-parallel rank has died or hangs, perhaps for lack of memory") from error


class _Rank:
    """An actor's side."""

    def load(self, config: EngineConfig, folder: ModelFolder, options: LoadOptions, rank: int, threads: int) -> None:
        torch.set_num_threads(threads)
        kernels = select_kernels(config.device, config.dtype, config.backend)
        if kernels.device.type == "cuda":
            torch.cuda.set_device(kernels.device)
        self._config = config
        self._group = _Group(rank, config.tensor_parallel_size, kernels.device)
        self._model = load_model(folder, kernels, replace(options, shard=self._group.shard))

    def start(self, meeting_file: str) -> None:
        with self._or_die():
            self._group.connect(meeting_file)
            self._runner = Runner(self._model, self._config, banned=-1, min_across_ranks=self._group.smallest)

    def execute(self, packed: Packed, runs: list[tuple[int, int]]) -> None:
        """`runs` has the first row and the length of each run of vectors that rank 0 is about to send."""
        model, lengths = self._model, [length for _, length in runs]
        packed = replace(packed, buffer=packed.buffer.copy())  # Ray's arrays are read-only, which a tensor cannot be
        with self._or_die(), torch.inference_mode():
            if runs:
                kernels = model.kernels
                room = torch.empty(sum(lengths), model.hidden_size, dtype=kernels.dtype, device=kernels.device)
                parts = self._group.from_first(room).split_with_sizes(lengths)
                packed = replace(packed, vectors=[(row, part) for (row, _), part in zip(runs, parts, strict=True)])
            self._runner.execute(packed)

    @contextmanager
    def _or_die(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            logger.exception("Tensor-parallel rank %d failed", self._group.shard.rank)
            os._exit(1)  # the other ranks are waiting for this one, and only its death wakes them


class ParallelRunner(Runner):
    def __init__(
        self, folder: ModelFolder, kernels: Kernels, options: LoadOptions, config: EngineConfig, banned: int
    ) -> None:
        size, device = config.tensor_parallel_size, kernels.device
        if device.type == "cuda" and device.index + size > torch.cuda.device_count():
            message = f"tensor_parallel_size={size} needs that many GPUs, from {device} on"
            raise ParameterError("tensor_parallel_size", message)
        self._group = _Group(0, size, device)
        own = replace(options, shard=self._group.shard)
        dry_run(folder, open_source(folder, own, device), own)  # refuse a bad split before Ray starts
        with ExitStack() as stack:
            model = self._start_ranks(stack, folder, kernels, options, config)
            meeting_file = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "store")
            for rank in self._ranks:
                rank.start.remote(meeting_file)
            self._group.connect(meeting_file)
            super().__init__(model, config, banned, min_across_ranks=self._group.smallest)
            self._resources = stack.pop_all()

    def execute(self, packed: Packed) -> Tensor:
        import ray

        if not (self._ranks and ray.is_initialized()):  # a call to an actor would start a Ray with the defaults
            raise GenerationError("the tensor-parallel ranks have ended; load the model again")
        runs = [(row, len(values)) for row, values in packed.vectors]
        try:
            for rank in self._ranks:
                rank.execute.remote(replace(packed, vectors=()), runs)
            if runs:
                self._group.from_first(torch.cat([values for _, values in packed.vectors]).to(self.kernels.dtype))
            return super().execute(packed)
        except BaseException:  # Ctrl-C too: the others are in mid-forward, and would add its sums to the next one's
            self.close()
            raise

    def close(self) -> None:
        self._resources.close()
        self._ranks.clear()

    def _start_ranks(
        self, stack: ExitStack, folder: ModelFolder, kernels: Kernels, options: LoadOptions, config: EngineConfig
    ) -> Model:
        """Loads every shard at once, and returns this rank's."""
        stack.enter_context(cluster.connect())
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        size, device = config.tensor_parallel_size, kernels.device
        threads = max(1, torch.get_num_threads() // size)
        if device.type == "cpu":
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        # The ranks use this process's cores and GPUs, so they ask Ray for none and see the same devices.
        environment = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        environment |= {name: os.environ[name] for name in ("CUDA_VISIBLE_DEVICES",) if name in os.environ}
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor = ray.remote(_Rank).options(num_cpus=0, scheduling_strategy=here, runtime_env={"env_vars": environment})
        self._ranks: list[Any] = [actor.remote() for _ in range(1, size)]
        stack.callback(lambda: [ray.kill(rank) for rank in self._ranks if ray.is_initialized()])
        found = ModelFolder(folder.name, folder.path.absolute())  # its weights have been fetched
        loading = []
        for number, rank in enumerate(self._ranks, 1):
            place = f"cuda:{device.index + number}" if device.type == "cuda" else "cpu"
            loading.append(
                rank.load.remote(replace(config, device=place, sampler_mixins=()), found, options, number, threads)
            )
        model = load_model(folder, kernels, replace(options, shard=self._group.shard))
        try:
            ray.get(loading)
        except ray.exceptions.RayError as error:
            raise ModelError(
                f"a tensor-parallel rank could not load its shard: {str(error).splitlines()[-1]}"
            ) from error
        return model
