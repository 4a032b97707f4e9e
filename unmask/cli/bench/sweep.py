"""The points that a benchmark measures: every load under every decoding setting."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, product
from typing import Any

from unmask.batch.input.columns import SETTINGS, from_cell
from unmask.cli.bench.workload import Item
from unmask.config.options import construct
from unmask.config.sampling import SamplingParams
from unmask.errors import ParameterError

MAX_POINTS = 1000
MAX_CONCURRENCY = 4096


@dataclass(frozen=True, slots=True)
class Load:
    concurrency: int | None = None  # the most requests in flight; None is no limit
    rate: float | None = None  # arrivals per second; None sends a request as soon as there is room

    def arrivals(self, count: int) -> Sequence[float | None]:
        """Poisson arrival times, in seconds from the start. Latency counts from arrival, so it includes queueing."""
        if self.rate is None:
            return [None] * count
        rng = random.Random(0)
        gaps = [rng.expovariate(1) for _ in range(count - 1)]
        stretch = len(gaps) / self.rate / (sum(gaps) or 1)  # so that even a short run has the given mean rate
        return list(accumulate((gap * stretch for gap in gaps), initial=0.0))


@dataclass(frozen=True, slots=True)
class Point:
    load: Load = Load()
    settings: dict[str, Any] = field(default_factory=dict)  # the swept fields of `SamplingParams`
    series: str = ""  # the sweep that it came from

    @property
    def label(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.settings.items())

    def apply(self, items: Sequence[Item], base: SamplingParams) -> list[Item]:
        """The items with their final settings. A shared seed is varied by item, so that their draws differ."""
        if clash := {name for item in items for name in item.params.given()} & self.settings.keys():
            raise ParameterError("sweep", f"{min(clash)} cannot be swept, since rows of the input set their own")
        shared = replace(base, **self.settings)
        seeded = (shared if shared.seed is None else replace(shared, seed=shared.seed ^ n) for n in range(len(items)))
        return [replace(item, params=item.params.over(own)) for item, own in zip(items, seeded, strict=True)]


def points_of(concurrency: str | None, rate: str | None, sweeps: Sequence[str]) -> list[Point]:
    """Parses the flags. A sweep is `name=a,b other=c`, and stands for every combination."""
    counts = _numbers("concurrency", concurrency, int, 1, MAX_CONCURRENCY)
    rates = _numbers("rate", rate, float, 1e-3, 1e6)
    parsed = [(sweep, _choices(sweep)) for sweep in sweeps] or [("", {})]
    if len(counts) * len(rates) * sum(math.prod(map(len, choices.values())) for _, choices in parsed) > MAX_POINTS:
        raise ParameterError("sweep", f"the sweep has more than {MAX_POINTS} runs")
    return [
        Point(Load(count, each), dict(zip(choices, values, strict=True)), sweep)
        for sweep, choices in parsed
        for values, count, each in product(product(*choices.values()), counts, rates)
    ]


def words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _numbers(name: str, text: str | None, kind: type, low: float, high: float) -> list[Any]:
    if text is None:
        return [None]
    try:
        numbers = [kind(word) for word in words(text)]
    except ValueError:
        numbers = []
    if not numbers or not all(low <= number <= high for number in numbers):
        raise ParameterError(name, f"--{name} takes numbers from {low:g} to {high:.0f}, such as 1,8,32; got {text!r}")
    return numbers


def _choices(sweep: str) -> dict[str, list[Any]]:
    choices: dict[str, list[Any]] = {}
    name, valid = "", True
    for word in words(sweep.replace(" =", "=").replace("=", "= ")):
        if word.endswith("="):
            name = word[:-1].replace("-", "_")
            valid &= name not in choices
            choices[name] = []
        elif valid := valid and bool(name):
            choices[name].append(from_cell(word, SETTINGS.get(name, str)))
            construct(SamplingParams, {name: choices[name][-1]})
    if not (valid and choices and all(choices.values())):
        raise ParameterError("sweep", f"--sweep names each setting once, as in 'threshold=0.5,0.9'; got {sweep!r}")
    return choices
