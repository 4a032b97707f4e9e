"""What happened to each request, and the figures that follow. A failed request never counts as throughput."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from unmask.cli.bench.scoring import interval
from unmask.cli.bench.sweep import Point
from unmask.cli.bench.workload import Item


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


@dataclass(frozen=True, slots=True)
class Percentiles:
    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, values: list[float]) -> "Percentiles | None":
        return cls(*np.percentile(values, [50, 90, 99]).tolist()) if values else None


@dataclass(frozen=True, slots=True)
class Share:
    """The time that a profile found in one stage of a step, or in one kernel within that stage."""

    stage: str
    kernel: str | None
    calls: int
    seconds: float
    flops: int


@dataclass(frozen=True, slots=True)
class Result:
    """The figures of one run. A figure that could not be measured is None."""

    point: Point
    requests: int
    failed: int
    errors: dict[str, int]  # how many requests failed for each reason
    seconds: float
    prompt_tokens: int
    output_tokens: int
    tokens_per_second: float | None
    requests_per_second: float | None
    tokens_per_forward: float | None
    first_token_seconds: Percentiles | None
    latency_seconds: Percentiles | None
    cache_hit_share: float | None  # of prompt tokens
    ceiling_share: float | None
    accuracy: float | None  # over the rows that have answers; one that failed is wrong
    accuracy_interval: tuple[float, float] | None  # at 95% confidence
    engine: EngineFigures | None
    profile: list[Share] = field(default_factory=list)


def scores_of(items: Sequence[Item], run: Run) -> list[float | None]:
    """For each item that can be scored, the mean over its `n` answers."""
    return [
        (0.0 if outcome.error else sum(map(item.check, outcome.texts)) / len(outcome.texts)) if item.check else None
        for item, outcome in zip(items, run.outcomes, strict=True)
    ]


def summarize(point: Point, run: Run, all_scores: Sequence[float | None], ceiling: float | None = None) -> Result:
    served = [outcome for outcome in run.outcomes if outcome.error is None]
    tokens, prompt_tokens = sum(o.tokens for o in served), sum(o.prompt_tokens for o in served)
    cached = [o.cached_tokens for o in served if o.cached_tokens is not None]
    scores = [score for score in all_scores if score is not None]
    return Result(
        point=point,
        requests=len(run.outcomes),
        failed=len(run.outcomes) - len(served),
        errors=dict(Counter(outcome.error for outcome in run.outcomes if outcome.error).most_common()),
        seconds=run.seconds,
        prompt_tokens=prompt_tokens,
        output_tokens=tokens,
        tokens_per_second=tokens / run.seconds if served else None,
        requests_per_second=len(served) / run.seconds if served else None,
        tokens_per_forward=run.tokens_per_forward if served else None,
        first_token_seconds=Percentiles.of([o.first_token for o in served if o.first_token is not None]),
        latency_seconds=Percentiles.of([o.latency for o in served]),
        cache_hit_share=sum(cached) / prompt_tokens if cached and prompt_tokens else None,
        ceiling_share=run.engine.matmul_flops / run.seconds / ceiling if served and run.engine and ceiling else None,
        accuracy=sum(scores) / len(scores) if served and scores else None,
        accuracy_interval=interval(scores) if served and scores else None,
        engine=run.engine,
    )
