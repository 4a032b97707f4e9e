"""Changes a running engine's weights, puts it to sleep and wakes it, on all its ranks."""

import logging
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import methodcaller
from pathlib import Path
from typing import get_args

import torch

from unmask.engine.request import RequestTable
from unmask.engine.worker.residency import Residency, Tag
from unmask.engine.worker.runner import Runner
from unmask.errors import EngineDeadError, EngineSleepingError, ParameterError
from unmask.models.loading.new_weights import NewWeights
from unmask.models.loading.update import plan_update
from unmask.scheduler.page_manager import PageManager

logger = logging.getLogger(__name__)

TAGS: tuple[Tag, ...] = get_args(Tag)
MAX_VERSION_LENGTH = 256
CLOSED = "the engine was closed"


class WeightControl:
    """Changes are made on the engine's thread, while it has no requests. Any thread may read the state."""

    def __init__(self, runner: Runner, pool: PageManager, requests: RequestTable) -> None:
        self.version = "0"
        self._runner, self._pool, self._requests = runner, pool, requests
        self._residency = Residency(runner)
        self._updates = 0
        self._closed = False

    @property
    def is_sleeping(self) -> bool:
        return bool(self._residency.asleep)

    def check_ready(self) -> None:
        """Raises if a request could not run now."""
        if self._closed:
            raise EngineDeadError(CLOSED)
        if asleep := self._residency.asleep:
            raise EngineSleepingError(f"the engine is asleep ({' and '.join(sorted(asleep))}); call wake_up first")
        if name := self._residency.unwritten:
            cause = "a level 2 sleep or an unfinished update"
            raise EngineSleepingError(f"{name} has no values after {cause}; give them with update_weights")

    def update(self, new: NewWeights, version: str | None = None) -> str:
        """Writes new weights, and returns their version: the given one, or else the number of updates so far."""
        if version is not None and not (isinstance(version, str) and 0 < len(version) <= MAX_VERSION_LENGTH):
            message = f"weight_version must be a string of 1 to {MAX_VERSION_LENGTH} characters"
            raise ParameterError("weight_version", message)
        started = time.perf_counter()
        with self._changing():
            if "weights" in self._residency.asleep:
                raise EngineSleepingError('the weights are asleep; call wake_up(tags=["weights"]) first')
            update = plan_update(self._runner.model.load_record, new)  # No other rank hears of one that is refused.
            self._pool.forget()
            with self._as_path(new) as path, self._runner.with_other_ranks(methodcaller("update_from", path)):
                self._updates += 1
                self.version = version or str(self._updates)
                self._residency.apply(update)
        logger.info("updated the weights to version %r in %.2f s", self.version, time.perf_counter() - started)
        return self.version

    def sleep(self, level: int = 1) -> None:
        if type(level) is not int or level not in (1, 2):
            raise ParameterError("level", f"level must be 1 or 2; got {level!r}")
        with self._changing(), self._runner.with_other_ranks(methodcaller("sleep", level)):
            self._pool.forget()
            self._residency.sleep(level)
        logger.info("asleep at level %d", level)

    def wake_up(self, tags: Sequence[Tag] | None = None) -> None:
        """Tags that are awake already are left alone."""
        if tags is not None and not (isinstance(tags, list | tuple) and all(tag in TAGS for tag in tags)):
            raise ParameterError("tags", f"tags must be a list of {' and '.join(map(repr, TAGS))}, or of one of them")
        if not (waking := [tag for tag in tags or TAGS if tag in self._residency.asleep]):
            return
        with self._changing(), self._runner.with_other_ranks(methodcaller("wake_up", waking)):
            self._residency.wake_up(waking)
        logger.info("woke up %s", " and ".join(waking))

    def close(self) -> None:
        """Frees this rank's weights and pages for good."""
        self._closed = True
        with self._on_device():
            self._residency.sleep(2)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        if self._closed:
            raise EngineDeadError(CLOSED)
        if self._requests.parents:
            raise RuntimeError("the engine still has requests; finish or close the stream first")
        with torch.inference_mode(), self._on_device():
            yield

    def _on_device(self) -> torch.cuda.device:
        device = self._runner.device
        return torch.cuda.device(device if device.type == "cuda" else -1)

    @contextmanager
    def _as_path(self, new: NewWeights) -> Iterator[NewWeights]:
        """For other ranks, tensors go through a file, which they all map."""
        if isinstance(new, Path) or self._runner.num_ranks == 1:
            yield new
        else:
            with tempfile.TemporaryDirectory() as folder:
                torch.save(new, file := Path(folder, "tensors"))
                yield file
