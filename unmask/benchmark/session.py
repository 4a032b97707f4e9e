"""Measures each point of a sweep in turn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from unmask.benchmark.client import Client
from unmask.benchmark.offline import Offline
from unmask.benchmark.probes import Profile
from unmask.benchmark.results import Result, summarize
from unmask.benchmark.sweep import Load, Point
from unmask.benchmark.workload import Item
from unmask.sampler.params import SamplingParams


@dataclass(frozen=True, slots=True)
class Session:
    target: Offline | Client
    items: Sequence[Item]
    params: SamplingParams  # under each point's settings, and each item's own
    warmup: int | None = None
    ceiling: float | None = None  # FLOP/s
    profile: bool = False

    def measure(self, points: Sequence[Point]) -> Iterator[Result]:
        """Settings that an offline model refuses are found before the first run."""
        target = self.target
        engine = target.engine if isinstance(target, Offline) else None
        for point in points:
            first = point.apply(self.items, self.params)[0]
            if engine:
                engine.input_processor.resolve(first.params)
        # A GPU compiles kernels and captures graphs as each size of batch first turns up.
        on_gpu = engine is not None and engine.kernels.device.type == "cuda"
        warmup = self.warmup if self.warmup is not None else len(self.items) if on_gpu else 1
        for point in points:
            items = point.apply(self.items, self.params)
            if warmup:
                target.run(items[:warmup], Load(point.load.concurrency))
            result = summarize(point, items, target.run(items, point.load), self.ceiling)
            if engine and self.profile and result.failed < result.requests:
                # A run of its own, since timing every kernel takes time.
                with Profile(engine).recording() as profile:
                    target.run(items, point.load)
                result = replace(result, profile=profile.shares())
            yield result
