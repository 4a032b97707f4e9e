"""What happened to each request, and the figures that follow, as tables and as JSON.

A failed request never counts as throughput.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from unmask.batch.output.lines import to_line
from unmask.cli.bench.machine import Machine
from unmask.cli.bench.scoring import interval
from unmask.cli.bench.workload import Item, Point

FORMAT_VERSION = 1  # of the JSON, and of each line of the answers


@dataclass(frozen=True, slots=True)
class Outcome:
    error: str | None = None
    texts: Sequence[str] = ()  # one per `n`
    token_ids: Sequence[list[int]] = ()  # the same, offline only
    tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    first_token: float | None = None  # seconds from its arrival; None for an empty answer
    latency: float = 0.0


@dataclass(frozen=True, slots=True)
class EngineFigures:
    """Figures that only an engine in this process provides, and a server does not."""

    forwards: int
    rows: int
    preemptions: int
    median_step_seconds: float
    matmul_flops: int
    peak_memory_bytes: int
    peak_kv_tokens: int


@dataclass(frozen=True, slots=True)
class Run:
    outcomes: list[Outcome]  # in the items' order
    seconds: float
    tokens_per_forward: float | None = None
    engine: EngineFigures | None = None


@dataclass(slots=True)
class Share:
    """The time that a profile found in one stage of a step, or in one kernel within that stage."""

    stage: str
    kernel: str | None
    calls: int = 0
    seconds: float = 0.0
    flops: int = 0


class Result:
    """The figures of one run, under the names that the JSON has. A figure that could not be measured is None."""

    def __init__(self, point: Point, run: Run, scores: Sequence[float | None], ceiling: float | None) -> None:
        served = [outcome for outcome in run.outcomes if outcome.error is None]
        cached = [o.cached_tokens for o in served if o.cached_tokens is not None]
        known = [score for score in scores if score is not None] if served else []
        flops = run.engine.matmul_flops if served and run.engine else None
        self.point = point
        self.requests = len(run.outcomes)
        self.failed = len(run.outcomes) - len(served)
        self.errors = dict(Counter(outcome.error for outcome in run.outcomes if outcome.error).most_common())
        self.seconds = run.seconds
        self.prompt_tokens = sum(o.prompt_tokens for o in served)
        self.output_tokens = sum(o.tokens for o in served)
        self.tokens_per_second = self.output_tokens / run.seconds if served else None
        self.requests_per_second = len(served) / run.seconds if served else None
        self.tokens_per_forward = run.tokens_per_forward if served else None
        self.first_token_seconds = _percentiles([o.first_token for o in served if o.first_token is not None])
        self.latency_seconds = _percentiles([o.latency for o in served])
        self.cache_hit_share = sum(cached) / self.prompt_tokens if cached and self.prompt_tokens else None
        self.ceiling_share = flops / run.seconds / ceiling if flops and ceiling else None
        self.accuracy = sum(known) / len(known) if known else None
        self.accuracy_interval = interval(known) if known else None
        self.engine = run.engine
        self.profile: list[Share] = []


def score_of(item: Item, outcome: Outcome) -> float | None:
    """The mean score of a request's `n` answers, or None if it has no right answer. A failed request is wrong."""
    if item.check is None:
        return None
    return 0.0 if outcome.error else sum(map(item.check, outcome.texts)) / len(outcome.texts)


def _percentiles(values: list[float]) -> dict[str, float] | None:
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 90, 99)} if values else None


@dataclass(frozen=True, slots=True)
class Report:
    model: str
    url: str | None
    workload: str
    machine: Machine  # with `url`, the client's
    engine: dict[str, Any] | None  # its options
    sampling_params: dict[str, Any]
    matmul_flops_per_second: dict[str, float]  # the highest is the ceiling
    results: list[Result] = field(default_factory=list)

    def heading(self) -> str:
        where = f"at {self.url}" if self.url else f"on {self.machine}"
        lines = [f"{self.model} {where}", self.workload]
        if rates := self.matmul_flops_per_second:
            best = max(rates, key=rates.__getitem__)
            lines[-1] += f"; matmul ceiling {rates[best] / 1e9:,.0f} GFLOP/s ({best})"
        return "\n".join(lines)

    def show(self) -> None:
        print(results_table(self.results))
        if any(result.latency_seconds for result in self.results):
            print("\nTimes are the 50th / 90th / 99th percentiles.")
        for number, result in enumerate(self.results, 1):
            if result.profile:
                print(f"\nProfile of run {number}\n\n{profile_table(result.profile)}")

    def write(self, path: Path) -> None:
        report = replace(self, results=list(map(vars, self.results)))  # type: ignore[arg-type]
        path.write_text(json.dumps({"format_version": FORMAT_VERSION} | asdict(report), indent=2, default=repr) + "\n")


def answer_lines(
    number: int, point: Point, items: Sequence[Item], run: Run, scores: Sequence[float | None]
) -> Iterator[bytes]:
    """A line for each request of the run with this number."""
    common = {"format_version": FORMAT_VERSION, "run": number, "settings": point.settings, **asdict(point.load)}
    for row, (item, outcome, score) in enumerate(zip(items, run.outcomes, scores, strict=True), 1):
        request = {"row": row, "id": row if item.id is None else item.id, "prompt": item.prompt}
        answer = {"expected": item.expected, "texts": outcome.texts, "score": score, "error": outcome.error}
        yield to_line(common | request | answer)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown that also lines up in a terminal. The first column is on the left, and the figures on the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [
        [cell.rjust(width) if n else cell.ljust(width) for n, (cell, width) in enumerate(zip(row, widths, strict=True))]
        for row in (header, ["-" * width for width in widths], *rows)
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def results_table(results: Sequence[Result]) -> str:
    """A row for each run, without the columns that no run has."""
    cells = {name: [cell(result) for result in results] for name, cell in _COLUMNS.items()}
    shown = {name: [cell or "-" for cell in column] for name, column in cells.items() if any(column)}
    return table(list(shown), list(zip(*shown.values(), strict=True)))


def profile_table(shares: Sequence[Share]) -> str:
    total = sum(share.seconds for share in shares if not share.kernel)
    steps = next(share.calls for share in shares if share.stage == "schedule")
    rows = [
        [
            f"  {share.kernel}" if share.kernel else share.stage,
            f"{share.calls:,}",
            f"{share.seconds / steps * 1e3:.3f}",
            f"{share.seconds / total:.1%}",
            f"{share.flops / share.seconds / 1e9:,.0f}" if share.flops else "",
        ]
        for share in shares
    ]
    return table(["stage, and its kernels", "calls", "ms per step", "share", "GFLOP/s"], rows)


def _figure(value: float | None, form: str) -> str | None:
    return None if value is None else format(value, form)


def _milliseconds(seconds: dict[str, float] | None) -> str | None:
    return " / ".join(f"{value * 1e3:,.0f}" for value in seconds.values()) if seconds else None


_COLUMNS: dict[str, Callable[[Result], str | None]] = {
    "settings": lambda r: r.point.label,
    "concurrency": lambda r: str(r.point.load.concurrency or "all"),
    "arrivals/s": lambda r: _figure(r.point.load.rate, "g"),
    "failed": lambda r: f"{r.failed} of {r.requests}" if r.failed else None,
    "tokens/s": lambda r: _figure(r.tokens_per_second, ",.1f"),
    "tokens/forward": lambda r: _figure(r.tokens_per_forward, ".2f"),
    "first token ms": lambda r: _milliseconds(r.first_token_seconds),
    "latency ms": lambda r: _milliseconds(r.latency_seconds),
    "cache hits": lambda r: _figure(r.cache_hit_share, ".0%"),
    "peak GB": lambda r: f"{r.engine.peak_memory_bytes / 1e9:.2f}" if r.engine else None,
    "of ceiling": lambda r: _figure(r.ceiling_share, ".0%"),
    "accuracy": lambda r: _figure(r.accuracy, ".1%"),
    "95% interval": lambda r: "{:.1%} to {:.1%}".format(*r.accuracy_interval) if r.accuracy_interval else None,
}
