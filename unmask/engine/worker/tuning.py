"""Finds the fastest tiles for one model on the GPU at hand, for `unmask tune`.

The model runs on random weights at each power of two of rows. Every call of a kernel that asks for a tile is then
repeated with each candidate. The fastest one that agrees with the reference goes into the chip's table.
"""

import timeit
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from unmask.config.engine import EngineConfig
from unmask.engine.worker.graphs import Graphs
from unmask.engine.worker.kernel_check import check_at_real_shapes
from unmask.engine.worker.start import kernels_for
from unmask.errors import ParameterError
from unmask.kernels.lockstep import Call, Lockstep
from unmask.kernels.triton import TritonKernels
from unmask.kernels.triton.candidates import candidates
from unmask.kernels.triton.compiling import CompileError
from unmask.kernels.triton.launch import Launcher
from unmask.kernels.triton.tables import Entry, Problem, Table, Tile, write_tuned
from unmask.kernels.triton.tiles import power_of_two
from unmask.models.loading.build import find_model

MARGIN = 0.97  # A candidate must take at most this share of the untuned time. Smaller gains are mostly noise.


@dataclass(frozen=True, slots=True)
class Outcome:
    problems: tuple[Problem, ...]  # those of one call. The experts' two products share a tile
    tile: Tile | None  # None if no candidate beat the untuned tile
    untuned_seconds: float
    seconds: float
    refused: int  # candidates that were faster still, but disagreed with the reference


@torch.inference_mode()
def tune(config: EngineConfig) -> tuple[list[Outcome], Path]:
    """Tunes for the model of `config`, and stores the chip's table. What it held for other shapes is kept."""
    folder = find_model(config)
    kernels = kernels_for(config, folder)
    if not isinstance(kernels, TritonKernels):
        message = (
            f"only the triton backend has tiles to tune, and here {kernels.device} runs the {kernels.name} backend"
        )
        raise ParameterError("backend", message)
    chip, tuner = kernels.launch.target, Tuner(kernels)
    with torch.cuda.device(kernels.device if kernels.device.type == "cuda" else -1):
        with tuner.using(()):
            check_at_real_shapes(folder, kernels, config, lockstep=tuner.lockstep)
        outcomes = [tuner.best(*each) for each in track(tuner.work.items(), "Tuning", console=Console(stderr=True))]
    measured = [problem for outcome in outcomes for problem in outcome.problems]
    kept = [entry for entry in chip.tuned if not any(map(entry.covers, measured))]
    found = [entry for outcome in outcomes if outcome.tile for entry in _table(outcome.problems, outcome.tile)]
    return outcomes, write_tuned(chip.name, [*found, *kept])


class Tuner:
    def __init__(self, kernels: TritonKernels) -> None:
        self._kernels = kernels
        # For each set of problems, with rows rounded up to a power of two, the first call that had it.
        self.work: dict[tuple[Problem, ...], Call] = {}
        self.lockstep = Lockstep(kernels, observe=self._observe)

    def using(self, table: Table) -> AbstractContextManager[None]:
        """Meanwhile the kernels run as they would after a start that found this table."""
        own = self._kernels.launch
        return self._launching(replace(own, target=replace(own.target, tuned=table)))

    @contextmanager
    def _launching(self, launch: Launcher) -> Iterator[None]:
        own, self._kernels.launch = self._kernels.launch, launch
        try:
            yield
        finally:
            self._kernels.launch = own

    def best(self, problems: tuple[Problem, ...], call: Call) -> Outcome:
        tables = {tile: _table(problems, tile) for tile in candidates(problems[0])}
        self._compile(call, list(tables.values()))
        untuned = self._seconds(call, ())
        times = {tile: self._seconds(call, table) for tile, table in tables.items()}
        faster = sorted((tile for tile in times if times[tile] <= MARGIN * untuned), key=times.__getitem__)
        for refused, tile in enumerate(faster):
            with self.using(tables[tile]):
                _, finding = self.lockstep.compare(call.copy())
            if not finding.fault:
                return Outcome(problems, tile, untuned, times[tile], refused)
        return Outcome(problems, None, untuned, untuned, len(faster))

    def _observe(self, call: Call) -> None:
        with self.using(()):
            call.copy().on(self._kernels)
            asked = self._kernels.launch.target.asked
        if asked and candidates(asked[0]):
            self.work.setdefault(tuple(replace(each, rows=power_of_two(each.rows)) for each in asked), call.copy())

    def _compile(self, call: Call, tables: list[Table]) -> None:
        """Compiles the candidates side by side. After one that fails, the rest are compiled as they are timed."""
        own, call = self._kernels.launch, call.copy()
        if own.device.type == "cuda":
            with suppress(CompileError), own.ahead() as ahead, self._launching(replace(ahead, device=own.device)):
                for table in tables:
                    with self.using(table):
                        call.on(self._kernels)

    def _seconds(self, call: Call, table: Table) -> float:
        """Infinite for a tile that does not fit the chip, or does not compile."""
        with self.using(table), suppress(OutOfResources, CompileError):
            return seconds_of(partial(call.copy().on, self._kernels), self._kernels.device)
        return float("inf")


def seconds_of(work: Callable[[], None], device: torch.device) -> float:
    """On a GPU, the median time of the work as a graph, from an L2 cache that holds other data, as in a forward."""
    if device.type != "cuda":
        return timeit.timeit(work, number=1)
    graphs = Graphs(device, capture=True)
    graphs.record("work", work)
    return do_bench(partial(graphs.run, "work", work), warmup=1, rep=5, return_mode="median") / 1000


def _table(problems: tuple[Problem, ...], tile: Tile) -> Table:
    """Gives the tile to these problems, and to those with down to half of their rows."""
    return tuple(
        Entry((each.operation,), (each.stored,), each.inputs, (each.rows // 2 + 1, each.rows), tile, each.shape)
        for each in problems
    )
