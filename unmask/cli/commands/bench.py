"""`unmask bench`: measures throughput, latency and accuracy."""

from typing import Annotated

import typer

from unmask import EngineConfig, SamplingParams
from unmask.benchmark.options import BenchOptions
from unmask.cli.flags import with_flags


@with_flags(options=BenchOptions, config=EngineConfig, params=SamplingParams)
def bench(
    options: BenchOptions,
    config: EngineConfig,
    params: SamplingParams,
    api_key: Annotated[str | None, typer.Option(envvar="UNMASK_API_KEY", help="The bearer token for --url.")] = None,
) -> int:
    """Measure throughput, latency and accuracy, offline or against a running server."""
    from unmask.benchmark.job import run_benchmark

    report = run_benchmark(options, config, params, api_key)
    return int(any(result.failed for result in report.results))
