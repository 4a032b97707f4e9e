"""Tensor parallelism on one machine. This process is rank 0; child processes hold the other shards.

Only the layers are split. Scheduling, the head and sampling run on rank 0 alone.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from multiprocessing import Pipe
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor

from unmask.config.engine import EngineConfig
from unmask.engine.worker.packing import Packed
from unmask.engine.worker.read_rows import ReadRows
from unmask.engine.worker.runner import Begun, Runner
from unmask.engine.worker.warm_up import make_ready
from unmask.errors import GenerationError, ModelError
from unmask.kernels.interface import Kernels
from unmask.models.loading.build import load_model
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Shard

TIMEOUT = timedelta(minutes=10)  # for a rank that hangs; one that dies is noticed at once
GRACE_SECONDS = 2  # for a watcher to name the rank that has died, or to abort the communicator
ENDED = "the tensor-parallel ranks have ended"


class Group:
    """The collectives between the ranks: NCCL on GPUs and gloo on a CPU, both on loopback.

    It is apart from torch.distributed's default group, which is the user's. It can be pickled until it connects.
    """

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


class Rank:
    """A child process that runs rank.py. Multiprocessing's own would import the user's script again."""

    def __init__(self, number: int) -> None:
        self._name = f"tensor-parallel rank {number}"
        self._link, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "unmask.engine.worker.rank", str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for rank 0, which may have requests to finish
            )

    def send(self, message: bytes) -> None:
        with suppress(ConnectionError):  # it has died, which `receive` reports
            self._link.send_bytes(message)

    def receive(self) -> str | None:
        """Waits until the rank has loaded, which gives None, or has failed, which gives the reason."""
        try:
            cause = self._link.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            return f"{self._name} has died ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"
        return cause and f"{self._name} has failed: {cause}"


class Ranks:
    """The ranks above 0, with a thread that watches each. When one ends, all do."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self.groups = [
            Group(rank, size, _nth_device(device, rank), os.path.join(self._folder.name, "store"))
            for rank in range(size)
        ]
        self.members: list[Rank] = []
        self.ended: Future[str] = Future()  # with the first reason
        self._watchers: list[threading.Thread] = []
        self._aborting = threading.Lock()

    def start(self, config: EngineConfig, folder: ModelFolder, threads: int) -> None:
        # The lists in a config hold the user's classes, which only rank 0 runs and a child may be unable to import.
        lists: dict[str, Any] = {name: () for name, value in vars(config).items() if isinstance(value, list | tuple)}
        config = replace(config, **lists)
        # The ranks need no tokenizer, and a copy of the folder leaves behind what it has cached.
        folder = replace(folder, path=folder.path.absolute(), on_hub=False, tokenizer_folder=None)
        for group in self.groups[1:]:
            self.members.append(rank := Rank(group.shard.rank))
            rank.send(cloudpickle.dumps((group, config, folder, threads)))

    def connect(self) -> None:
        """Waits until every rank has loaded and joined the group."""
        for rank in self.members:
            if reason := rank.receive():
                raise ModelError(reason)
        for rank in self.members:
            self._watchers.append(_spawn(self._watch, rank))
        self.send(None)
        connected: Future[str] = Future()

        def join() -> None:  # on a thread, since nothing interrupts it if a rank dies meanwhile
            try:
                self.groups[0].connect()
            except Exception as error:  # noqa: BLE001 - raised by `check`
                return self.end(f"the tensor-parallel ranks could not connect: {error}")
            connected.set_result("")

        _spawn(join)
        wait([connected, self.ended], return_when=FIRST_COMPLETED)
        self.check()

    def send(self, message: object) -> None:
        pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for rank in self.members:
            rank.send(pickled)

    def check(self) -> None:
        if self.ended.done():
            raise GenerationError(self.ended.result())

    def end(self, reason: str) -> None:
        with suppress(InvalidStateError):
            self.ended.set_result(reason)
        for rank in self.members:
            rank.process.kill()

    def close(self) -> None:
        self.end(ENDED)
        for rank in self.members:
            rank.process.wait()
        for watcher in set(self._watchers) - {threading.current_thread()}:
            watcher.join(GRACE_SECONDS)
        self._folder.cleanup()

    def _watch(self, rank: Rank) -> None:
        self.end(rank.receive() or ENDED)  # first, so that nobody trusts the sums of an aborted collective
        if self._aborting.acquire(blocking=False):
            self.groups[0].abort()


class ParallelRunner(Runner):
    def __init__(self, folder: ModelFolder, kernels: Kernels, config: EngineConfig, banned: int) -> None:
        size, device = config.tensor_parallel_size, kernels.device
        self.ranks = Ranks(size, device)
        self._group = self.ranks.groups[0]
        self._close = weakref.finalize(self, self.ranks.close)  # an engine that is dropped ends its ranks too
        threads = torch.get_num_threads()
        share = max(1, threads // size)
        if device.type == "cpu":
            torch.set_num_threads(share)
        self._restore_threads = weakref.finalize(self, torch.set_num_threads, threads)
        with self._in_lockstep(ModelError):
            self.ranks.start(config, folder, share)
            model = load_model(folder, kernels, config, self._group.shard)
            self.ranks.connect()
            super().__init__(model, config, banned)
            make_ready(self, config, self._group.min)
        if self.graphs and not config.enforce_eager:  # as in `close`; the latest finalizer runs first
            weakref.finalize(self, self.graphs.clear)

    @property
    def failure(self) -> str | None:  # type: ignore[override]
        return self.ranks.ended.result() if self.ranks.ended.done() else None

    def execute(self, packed: Packed) -> Begun:
        with self._in_lockstep(GenerationError):
            self.ranks.send((replace(packed, vectors=()), {row: len(values) for row, values in packed.vectors}))
            if packed.vectors:
                whole = [values.expand(-1, self.model.hidden_size) for _, values in packed.vectors]
                self._group.broadcast(torch.cat(whole).to(self.device, self.kernels.dtype))
            return super().execute(packed)

    def execute_rest(self, begun: Begun, read: ReadRows | None) -> Tensor:
        with self._in_lockstep(GenerationError):
            self.ranks.send(read)
            return super().execute_rest(begun, read)

    @contextmanager
    def with_other_ranks(self, call: Callable[..., object]) -> Iterator[None]:
        with self._in_lockstep(GenerationError):
            self.ranks.send(call)
            yield
            self._group.min(0)

    def check(self) -> None:
        with self._in_lockstep(GenerationError):
            pass  # a GPU forward ends after `execute` has returned, and its sums are wrong if a rank died meanwhile

    def close(self) -> None:
        if self.graphs:  # NCCL cannot free a communicator that a CUDA graph still holds
            self.graphs.clear()
        self._close()
        self._restore_threads()

    @contextmanager
    def _in_lockstep(self, kind: type[Exception]) -> Iterator[None]:
        """Raises `kind` if a rank has ended. Any exception, Ctrl-C too, leaves the ranks out of step and ends them."""
        try:
            self.ranks.check()
            yield
            self.ranks.check()
        except GenerationError as error:
            wait([self.ranks.ended], GRACE_SECONDS)
            self.ranks.end(str(error))
            raise kind(f"{self.failure}; load the model again") from error
        except BaseException:
            self.ranks.end(ENDED)
            raise
        finally:
            if self.failure:
                self.close()


def _nth_device(first: torch.device, number: int) -> torch.device:
    return torch.device("cuda", first.index + number) if first.type == "cuda" else first


def _spawn(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name="unmask-ranks", daemon=True)
    thread.start()
    return thread
