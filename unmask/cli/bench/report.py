"""Results as tables and as JSON."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from unmask.batch.output.lines import to_line
from unmask.cli.bench.machine import Machine
from unmask.cli.bench.results import Percentiles, Result, Run, Share
from unmask.cli.bench.sweep import Point
from unmask.cli.bench.workload import Item

FORMAT_VERSION = 1  # of the JSON, and of each line of the answers


@dataclass(frozen=True, slots=True)
class Report:
    model: str
    url: str | None
    workload: str
    machine: Machine  # with `url`, the client's
    engine: dict[str, Any] | None  # its options
    sampling_params: dict[str, Any]
    matmul_flops_per_second: dict[str, float]  # the highest is the ceiling
    results: list[Result]

    def heading(self) -> str:
        where = f"at {self.url}" if self.url else f"on {self.machine}"
        lines = [f"{self.model} {where}", self.workload]
        if rates := self.matmul_flops_per_second:
            best = max(rates, key=rates.__getitem__)
            lines[-1] += f"; matmul ceiling {rates[best] / 1e9:,.0f} GFLOP/s ({best})"
        return "\n".join(lines)

    def write(self, path: Path) -> None:
        path.write_text(json.dumps({"format_version": FORMAT_VERSION} | asdict(self), indent=2, default=repr) + "\n")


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


def _milliseconds(seconds: Percentiles | None) -> str | None:
    return " / ".join(f"{value * 1e3:,.0f}" for value in (seconds.p50, seconds.p90, seconds.p99)) if seconds else None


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
