"""Several engines as Ray actors. Ray's pool routes chunks of rows, and Ray restarts and retries what dies."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from unmask.batch.input.readers import Record
from unmask.batch.options import RowOptions
from unmask.batch.output.lines import Result
from unmask.batch.output.manifest import Identity
from unmask.config.engine import EngineConfig
from unmask.errors import GenerationError, ModelError
from unmask.replicas.placement import REFUSALS, Placement, place

if TYPE_CHECKING:
    from unmask.batch.worker import SharedWorker

CHUNK_ROWS = 16
BATCHES_AHEAD = 4  # a chunk is answered only when its longest row ends, so one batch of rows would not fill the engine
# Of each replica. Calls are retried without limit, since Ray would use up any limit before it notices a lost machine.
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
        self._chunks_each = BATCHES_AHEAD * max_num_seqs // self._chunk_rows
        self._calls: dict[int, Any] = {}  # those not yet answered, by their first row

    def identify(self) -> Identity:
        import ray

        first, *others = ray.get([actor.identify.remote() for actor in self.actors])
        if any(other.model != first.model for other in others):
            raise ModelError("the model's files differ between the cluster's machines")
        if any(other.decoding != first.decoding for other in others):
            raise ModelError(
                "the model's path leads to folders whose names give different decodings on the cluster's machines"
            )
        return first._replace(description=f"{len(self.actors)} x {first.description}")

    def run(self, records: Iterable[Record]) -> Iterator[list[Result]]:
        from ray.util import ActorPool

        pool = ActorPool(self.actors * self._chunks_each)  # it gives each entry one call at a time
        remaining = iter(records)

        def call(actor: Any, chunk: list[Record]) -> Any:
            return self._calls.setdefault(chunk[0].number, actor.answer.remote(chunk))

        def next_answered() -> list[Result]:
            results = pool.get_next_unordered()
            del self._calls[results[0].row]
            return results

        while chunk := list(islice(remaining, self._chunk_rows)):
            if not pool.has_free():
                yield next_answered()
            pool.submit(call, chunk)
        while pool.has_next():
            yield next_answered()

    def close(self) -> None:
        """Cancels the open calls, or Ray would log that it will retry each."""
        import ray

        for call in self._calls.values():
            ray.cancel(call)


@contextmanager
def start_replicas(placement: Placement, config: EngineConfig, options: RowOptions) -> Iterator[Replicas]:
    with ExitStack() as afterwards, place(config, placement) as (cpus, gpus):
        import ray

        actor: Any = ray.remote(Replica).options(
            num_cpus=cpus, num_gpus=gpus, max_restarts=RESTARTS, max_task_retries=-1
        )
        actors = [actor.remote(config, options, cpus) for _ in range(placement.count)]
        # They end with the connection, unless that is the caller's own.
        afterwards.callback(lambda: [ray.kill(each) for each in actors if ray.is_initialized()])
        try:
            with closing(Replicas(actors, config.max_num_seqs)) as replicas:
                yield replicas
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, (*REFUSALS, GenerationError)):
                raise error.cause from None
            raise
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise ChildProcessError(f"a replica keeps dying ({cause}); the same command resumes the job") from None
