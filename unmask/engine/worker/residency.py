"""What a rank keeps on its device: it replaces the weights, frees them and the KV pages, and brings them back."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal

import torch

from unmask.engine.worker.kv_pools import PoolSizes
from unmask.engine.worker.runner import Runner
from unmask.engine.worker.warm_up import warm_up
from unmask.models.loading.update import Update, plan_update

Tag = Literal["weights", "kv_cache"]


class Residency:
    """Every rank calls the same methods in the same order, since recording a graph runs collectives."""

    def __init__(self, runner: Runner) -> None:
        self.asleep: frozenset[Tag] = frozenset()
        self.unwritten: str | None = None  # the name of a tensor that the last change left without values
        self._runner, self._record = runner, runner.model.load_record

    def update_from(self, path: Path) -> None:
        """From a folder of safetensors, or from the file of tensors that rank 0 has saved for the other ranks."""
        new = path if path.is_dir() else torch.load(path, "cpu", weights_only=True, mmap=True)
        self.apply(plan_update(self._record, new))

    def apply(self, update: Update) -> None:
        try:
            update.apply(self._forget_tapes)
        finally:
            self.unwritten = min(self._record.unwritten.values(), default=None)
        self._record_graphs()
        self._wait_for_device()  # The caller may now change its tensors.

    def sleep(self, level: int) -> None:
        """Frees the KV pages and the weights. At level 1 the host keeps the weights, so on a CPU they stay put."""
        runner = self._runner
        self.asleep = frozenset({"weights", "kv_cache"})
        self._wait_for_device()
        for recorded in (runner.graphs, runner.tapes):  # They hold the addresses of what is freed.
            if recorded:
                recorded.clear()
        runner.caches = []
        try:
            if level == 2 or runner.device.type != "cpu":
                self._record.free(back_up=level == 1)
        finally:
            self.unwritten = min(self._record.unwritten.values(), default=None)
        if runner.device.type == "cuda":
            torch.cuda.empty_cache()

    def wake_up(self, tags: Collection[Tag]) -> None:
        """If memory runs out, what has not been allocated stays asleep, and a later call goes on from there."""
        runner = self._runner
        if "weights" in tags:
            self._record.allocate()
            self.asleep -= {"weights"}
        if "kv_cache" in tags and "kv_cache" in self.asleep:
            runner.use_pages(PoolSizes(runner.num_pages, runner.num_sliding_pages))
            self.asleep -= {"kv_cache"}
        self._record_graphs()

    def _forget_tapes(self) -> None:
        if self._runner.tapes:
            self._runner.tapes.clear()

    def _record_graphs(self) -> None:
        """Records them again after a sleep. That runs the model, so it waits until every weight has its values."""
        graphs = self._runner.graphs
        if graphs and not graphs.captures and not (self.asleep or self.unwritten):
            warm_up(self._runner, show_progress=False)

    def _wait_for_device(self) -> None:
        if self._runner.device.type == "cuda":
            torch.cuda.synchronize(self._runner.device)
