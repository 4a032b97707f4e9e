"""`unmask bench`: measures throughput, latency and accuracy."""

from typing import Annotated

import typer

from unmask import EngineConfig, SamplingParams
from unmask.batch.input.columns import Columns
from unmask.batch.input.files import InputOptions
from unmask.cli.bench.options import BenchOptions
from unmask.cli.flags import with_flags


@with_flags(
    input_options=InputOptions, columns=Columns, options=BenchOptions, config=EngineConfig, params=SamplingParams
)
def bench(
    context: typer.Context,
    input_options: InputOptions,
    columns: Columns,
    options: BenchOptions,
    config: EngineConfig,
    params: SamplingParams,
    api_key: Annotated[str | None, typer.Option(envvar="UNMASK_API_KEY", help="The bearer token for --url.")] = None,
) -> int:
    """Measure throughput, latency and accuracy, offline or against a running server."""
    from unmask.cli.bench.job import run_benchmark

    named = context.params["model"] is not None  # `config` cannot tell `--model demo` from no flag
    report = run_benchmark(options, input_options, columns.with_files_read(), config, params, named, api_key)
    return int(any(result.failed for result in report.results))
