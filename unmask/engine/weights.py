"""Changes a running engine's weights, puts it to sleep and wakes it, on all its ranks."""

import logging
import tempfile
import time
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from operator import methodcaller
from pathlib import Path
from typing import Literal, get_args

import torch

from unmask.engine.worker.kv_pools import PoolSizes
from unmask.engine.worker.runner import Runner
from unmask.engine.worker.warm_up import warm_up
from unmask.errors import EngineDeadError, EngineSleepingError, ParameterError
from unmask.models.loading.new_weights import NewWeights
from unmask.models.loading.update import plan_update
from unmask.scheduler.page_manager import PageManager

logger = logging.getLogger(__name__)

Tag = Literal["weights", "kv_cache"]
TAGS: tuple[Tag, ...] = get_args(Tag)
MAX_VERSION_LENGTH = 256
CLOSED = "the engine was closed"


class WeightControl:
    """Changes are made on the engine's thread, while it has no requests. Any thread may read the state.

    Every rank has one. The first rank's has the engine's `pool` and `requests`, and makes the others repeat its calls.
    """

    def __init__(self, runner: Runner, pool: PageManager | None = None, requests: Sized = ()) -> None:
        self.version = "0"
        self._runner, self._record, self._pool, self._requests = runner, runner.model.load_record, pool, requests
        self._gpu = runner.device if runner.device.type == "cuda" else None
        self._asleep: frozenset[Tag] = frozenset()
        self._unwritten: str | None = None  # the name of a tensor that the last change left without values
        self._updates = 0
        self._closed = False

    @property
    def is_sleeping(self) -> bool:
        return bool(self._asleep)

    def check_ready(self) -> None:
        """Raises if a request could not run now."""
        if self._closed:
            raise EngineDeadError(CLOSED)
        if asleep := self._asleep:
            raise EngineSleepingError(f"the engine is asleep ({' and '.join(sorted(asleep))}); call wake_up first")
        if name := self._unwritten:
            cause = "a level 2 sleep or an unfinished update"
            raise EngineSleepingError(f"{name} has no values after {cause}; give them with update_weights")

    def update(self, new: NewWeights, version: str | None = None) -> str:
        """Writes new weights, and returns their version: the given one, or else the number of updates so far."""
        if version is not None and not (isinstance(version, str) and 0 < len(version) <= MAX_VERSION_LENGTH):
            message = f"weight_version must be a string of 1 to {MAX_VERSION_LENGTH} characters"
            raise ParameterError("weight_version", message)
        started = time.perf_counter()
        with self._changing():
            if "weights" in self._asleep:
                raise EngineSleepingError('the weights are asleep; call wake_up(tags=["weights"]) first')
            tensors = new
            if isinstance(new, Path) and not self._runner.has_head and new.is_file():  # the first rank has saved them
                tensors = torch.load(new, "cpu", weights_only=True, mmap=True)
            update = plan_update(self._record, tensors)  # No other rank hears of one that is refused.
            self._forget_prefixes()
            with self._to_send(new) as sent, self._runner.with_other_ranks(methodcaller("update", sent)):
                self._updates += 1
                self.version = version or str(self._updates)
                update.apply(self._runner.tapes.clear if self._runner.tapes else lambda: None)
                self._record_graphs()
                self._wait_for_device()  # The caller may now change its tensors.
        logger.info("updated the weights to version %r in %.2f s", self.version, time.perf_counter() - started)
        return self.version

    def sleep(self, level: int = 1) -> None:
        """Frees the KV pages and the weights. At level 1 the host keeps the weights, so on a CPU they stay put."""
        if type(level) is not int or level not in (1, 2):
            raise ParameterError("level", f"level must be 1 or 2; got {level!r}")
        with self._changing(), self._runner.with_other_ranks(methodcaller("sleep", level)):
            self._forget_prefixes()
            self._free(level)
        logger.info("asleep at level %d", level)

    def wake_up(self, tags: Sequence[Tag] | None = None) -> None:
        """Allocates what is asleep of `tags`. If memory runs out, a later call goes on from there."""
        if tags is not None and not (isinstance(tags, list | tuple) and all(tag in TAGS for tag in tags)):
            raise ParameterError("tags", f"tags must be a list of {' and '.join(map(repr, TAGS))}, or of one of them")
        if not (waking := [tag for tag in tags or TAGS if tag in self._asleep]):
            return
        with self._changing(), self._runner.with_other_ranks(methodcaller("wake_up", waking)):
            if "weights" in waking:
                self._record.allocate()
                self._asleep -= {"weights"}
            if "kv_cache" in waking:
                self._runner.use_pages(PoolSizes(self._runner.num_pages, self._runner.num_sliding_pages))
                self._asleep -= {"kv_cache"}
            self._record_graphs()
        logger.info("woke up %s", " and ".join(waking))

    def close(self) -> None:
        """Frees this rank's weights and pages for good."""
        self._closed = True
        with torch.cuda.device(self._gpu or -1):
            self._free(2)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        if self._closed:
            raise EngineDeadError(CLOSED)
        if self._requests:
            raise RuntimeError("the engine still has requests; finish or close the stream first")
        try:
            with torch.inference_mode(), torch.cuda.device(self._gpu or -1):  # -1 is no GPU
                yield
        finally:
            self._unwritten = min(self._record.unwritten.values(), default=None)

    @contextmanager
    def _to_send(self, new: NewWeights) -> Iterator[NewWeights]:
        """Tensors reach other ranks through a file, which they all map."""
        if isinstance(new, Path) or self._runner.num_ranks == 1:
            yield new
        else:
            with tempfile.TemporaryDirectory() as folder:
                torch.save(new, file := Path(folder, "tensors"))
                yield file

    def _forget_prefixes(self) -> None:
        if self._pool:
            self._pool.forget()

    def _free(self, level: int) -> None:
        self._asleep = frozenset(TAGS)
        self._wait_for_device()
        for recorded in (self._runner.graphs, self._runner.tapes):  # They hold the addresses of what is freed.
            if recorded:
                recorded.clear()
        self._runner.caches = []
        if level == 2 or self._runner.device.type != "cpu":
            self._record.free(back_up=level == 1)
        if self._gpu:
            torch.cuda.empty_cache()

    def _record_graphs(self) -> None:
        """Records them again after a sleep. That runs the model, so it waits until every weight has its values."""
        graphs = self._runner.graphs
        if graphs and not graphs.captures and not (self._asleep or self._record.unwritten):
            warm_up(self._runner, show_progress=False)

    def _wait_for_device(self) -> None:
        if self._gpu:
            torch.cuda.synchronize(self._gpu)
