"""`unmask batch`: answers a data set, and resumes where it stopped."""

import signal
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from unmask import EngineConfig, SamplingParams
from unmask.batch.input.columns import Columns
from unmask.batch.input.files import InputOptions
from unmask.batch.storage import is_url
from unmask.cli.flags import AnswerForm, ToolFlags
from unmask.replicas.placement import Placement

# With failed rows, the exit status is 10 plus their number, up to 110: clear of 1, 2 and the shell's own.
FAILED_ROWS, MAX_COUNTED = 10, 100


def batch(
    input_options: InputOptions,
    columns: Columns,
    config: EngineConfig,
    params: SamplingParams,
    form: AnswerForm,
    tool_flags: ToolFlags,
    placement: Placement,
    output: Annotated[
        str | None,
        typer.Option(
            help="A .parquet, .jsonl, .jsonl.gz or .jsonl.zst file, local or at s3://, gs:// or hf://, or -. "
            "Only its missing rows are done."
        ),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Answer only the first N rows. The same command without it goes on.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the first prompts with their token counts, and load no weights.")
    ] = False,
    ordered: Annotated[bool, typer.Option("--ordered", help="Put the finished output in input order.")] = False,
    retry_failed: Annotated[
        bool,
        typer.Option(
            "--retry-failed",
            help="Run the output's failed rows again, and with a larger --max-tokens or --max-model-len its cut ones.",
        ),
    ] = False,
    allow_repeated_ids: Annotated[
        bool, typer.Option("--allow-repeated-ids", help="Answer every row although an id is in two.")
    ] = False,
    served_model_name: Annotated[
        str | None, typer.Option(help="What OpenAI Batch lines call the model; by default --model.")
    ] = None,
) -> int:
    """Answer a data set. After a crash, the same command does only the missing rows."""
    from unmask.batch.job import Job, run_job, start_worker
    from unmask.batch.options import RowOptions
    from unmask.replicas.batch import start_replicas

    if not input_options.input:
        raise typer.BadParameter("it is missing", param_hint="'--input'")
    if output is None and not dry_run:
        raise typer.BadParameter("it is missing", param_hint="'--output'")
    output = "-" if output is None else output
    piped = output == "-"
    job = Job(
        input=input_options,
        output=sys.stdout.buffer if piped else output if is_url(output) else Path(output),
        config=config,
        options=RowOptions(
            form.onto(params), columns.with_files_read(), served_model_name, tool_fields=tool_flags.fields()
        ),
        ordered=ordered,
        retry_failed=retry_failed,
        allow_repeated_ids=allow_repeated_ids,
        limit=limit,
    )
    if dry_run:
        from unmask.batch.preview import preview  # imports torch, which a driver of replicas does without

        return _status(preview(job, sys.stdout, sys.stderr))
    on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with redirect_stdout(sys.stderr):  # Ray prints its news to standard output
            summary = run_job(job, partial(start_replicas, placement) if placement.count else start_worker)
    except KeyboardInterrupt:
        saved = "" if piped else ". Finished rows are saved, and the same command resumes the job"
        print(f"unmask: stopped{saved}", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)
    counts = f"{summary.rows - summary.failed:,} answered, {summary.failed:,} failed"
    counts += f", {summary.cut:,} cut short" if summary.cut else ""
    repeats = f", {summary.repeated_ids:,} with a repeated id" if summary.repeated_ids else ""
    rows = f"{summary.rows:,} of {summary.rows + summary.left:,}" if summary.left else f"all {summary.rows:,}"
    print(f"{'standard output' if piped else output} has {rows} rows: {counts}{repeats}", file=sys.stderr)
    if summary.cut and not piped:
        print("to redo the cut rows, add --retry-failed and a larger --max-tokens or --max-model-len", file=sys.stderr)
    return _status(summary.failed)


def _status(failed: int) -> int:
    return FAILED_ROWS + min(failed, MAX_COUNTED) if failed else 0
