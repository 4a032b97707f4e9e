"""Several engines as Ray actors. Each gets chunks of rows as it has room, and Ray restarts and retries what dies."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import ray

from unmask.batch.input.readers import Record
from unmask.batch.options import RowOptions
from unmask.batch.output.lines import Result
from unmask.batch.output.manifest import Identity
from unmask.config.engine import EngineConfig
from unmask.errors import GenerationError, ModelError
from unmask.replicas.cluster import REFUSALS, place
from unmask.replicas.placement import Placement

if TYPE_CHECKING:
    from unmask.batch.worker import SharedWorker

CHUNK_ROWS = 16
BATCHES_AHEAD = 4  # a chunk is answered only when its longest row ends, so one batch of rows would not fill the engine
# How often a replica may restart. Calls are retried without limit, or Ray would give up before it sees a lost machine.
RESTARTS = 10


class Replica:
    """The Ray actor that runs one engine. A call depends only on its rows, so Ray may repeat it after a restart."""

    def __init__(self, config: EngineConfig, options: RowOptions, threads: int) -> None:
        self._config, self._options, self._threads = config, options, threads

    @cached_property
    def _shared(self) -> "SharedWorker":
        """Loaded in the first call, since an error in a constructor reaches the caller only as the actor's death."""
        import torch

        from unmask.batch.worker import SharedWorker

        torch.set_num_threads(self._threads)  # the engine's thread takes this over
        return SharedWorker(self._config, self._options)

    async def identify(self) -> Identity:
        return self._shared.identify()

    async def answer(self, records: list[Record]) -> list[Result]:
        return await self._shared.answer(records)


class Replicas:
    """Does for N engines what `Worker` does for one."""

    def __init__(self, actors: list[Any], max_num_seqs: int) -> None:
        self.actors = actors
        self._chunk_rows = min(CHUNK_ROWS, max_num_seqs)
        self._free = actors * (BATCHES_AHEAD * max_num_seqs // self._chunk_rows)  # an entry for each chunk that fits
        self._calls: dict[Any, Any] = {}  # those not yet answered, each with its actor

    def identify(self) -> Identity:
        first, *others = ray.get([actor.identify.remote() for actor in self.actors])
        if any(other.model != first.model for other in others):
            raise ModelError("the model's files differ between the cluster's machines")
        if any(other.decoding != first.decoding for other in others):
            raise ModelError("the model's folder has names that give different decodings on the cluster's machines")
        return first._replace(description=f"{len(self.actors)} x {first.description}")

    def run(self, records: Iterable[Record]) -> Iterator[list[Result]]:
        remaining = iter(records)
        while chunk := list(islice(remaining, self._chunk_rows)):
            if not self._free:
                yield self._next_answered()
            actor = self._free.pop()
            self._calls[actor.answer.remote(chunk)] = actor
        while self._calls:
            yield self._next_answered()

    def _next_answered(self) -> list[Result]:
        (call,), _ = ray.wait(list(self._calls))
        self._free.append(self._calls.pop(call))
        return ray.get(call)


@contextmanager
def start_replicas(placement: Placement, config: EngineConfig, options: RowOptions) -> Iterator[Replicas]:
    with ExitStack() as afterwards, place(config, placement) as (cpus, gpus):
        actor: Any = ray.remote(num_cpus=cpus, num_gpus=gpus, max_restarts=RESTARTS, max_task_retries=-1)(Replica)
        actors = [actor.remote(config, options, cpus) for _ in range(placement.count)]
        # They end with the connection, unless that is the caller's own.
        afterwards.callback(lambda: [ray.kill(each) for each in actors if ray.is_initialized()])
        try:
            yield Replicas(actors, config.max_num_seqs)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, (*REFUSALS, GenerationError)):
                raise error.cause from None
            raise
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise ChildProcessError(f"a replica keeps dying ({cause}); the same command resumes the job") from None
