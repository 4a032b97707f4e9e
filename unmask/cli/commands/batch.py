"""`unmask batch`: answers a file of prompts, and resumes where it stopped."""

import signal
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from unmask import EngineConfig, SamplingParams
from unmask.cli.flags import with_flags
from unmask.cli.forms import AnswerForm, ToolFlags
from unmask.distributed.placement import Placement

# With failed rows, the exit status is 10 plus their number, up to 110: clear of 1, 2 and the shell's own.
FAILED_ROWS, MAX_COUNTED = 10, 100


@with_flags(config=EngineConfig, params=SamplingParams, form=AnswerForm, tool_flags=ToolFlags, placement=Placement)
def batch(
    config: EngineConfig,
    params: SamplingParams,
    form: AnswerForm,
    tool_flags: ToolFlags,
    placement: Placement,
    input: Annotated[Path, typer.Option(help="JSON Lines, Parquet, CSV, or text with a prompt on each line.")],
    output: Annotated[Path, typer.Option(help="JSON Lines. If it exists, only its missing rows are done.")],
    input_format: Annotated[
        Literal["jsonl", "parquet", "csv", "text"] | None, typer.Option(help="By default from the input's name.")
    ] = None,
    prompt_column: Annotated[str | None, typer.Option(help="By default `prompt` or `messages`.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each text prompt as a user's turn.")] = False,
    ordered: Annotated[bool, typer.Option("--ordered", help="Put the finished output in input order.")] = False,
    served_model_name: Annotated[
        str | None, typer.Option(help="What OpenAI Batch lines call the model; by default --model.")
    ] = None,
) -> int:
    """Answer a file of prompts. After a crash, the same command does only the missing rows."""
    from unmask.batch.job import Job, run_job, start_worker
    from unmask.batch.rows import RowOptions
    from unmask.distributed.batch import start_replicas

    job = Job(
        input=input,
        output=output,
        format=input_format,
        config=config,
        options=RowOptions(form.onto(params), prompt_column, chat, served_model_name, tool_fields=tool_flags.fields()),
        ordered=ordered,
    )
    on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with redirect_stdout(sys.stderr):  # Ray prints its news to standard output
            summary = run_job(job, partial(start_replicas, placement) if placement.count else start_worker)
    except KeyboardInterrupt:
        print("unmask: stopped. Finished rows are saved, and the same command resumes the job", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)
    counts = f"{summary.rows - summary.failed:,} answered, {summary.failed:,} failed"
    repeats = f", {summary.repeated_ids:,} with a repeated id" if summary.repeated_ids else ""
    print(f"{output} has all {summary.rows:,} rows: {counts}{repeats}", file=sys.stderr)
    return FAILED_ROWS + min(summary.failed, MAX_COUNTED) if summary.failed else 0
