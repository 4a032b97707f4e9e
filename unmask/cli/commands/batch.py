"""`unmask batch`: answers a data set, and resumes where it stopped."""

import signal
import sys
from functools import partial

import typer

from unmask import EngineConfig, SamplingParams
from unmask.batch.input.columns import Columns
from unmask.batch.options import Job, RowOptions
from unmask.cli.flags import AnswerForm, ToolFlags
from unmask.errors import require_extra
from unmask.replicas.placement import Placement

# With failed rows, the exit status is 10 plus their number, up to 110: clear of 1, 2 and the shell's own.
FAILED_ROWS, MAX_COUNTED = 10, 100


def batch(
    job: Job,
    columns: Columns,
    config: EngineConfig,
    params: SamplingParams,
    form: AnswerForm,
    tool_flags: ToolFlags,
    placement: Placement,
) -> int:
    """Answer a data set. After a crash, the same command does only the missing rows."""
    if not job.input:
        raise typer.BadParameter("it is missing", param_hint="'--input'")
    if job.output is None and not job.dry_run:
        raise typer.BadParameter("it is missing", param_hint="'--output'")
    if job.limit is not None and job.limit < 1:
        raise typer.BadParameter("it must be at least 1", param_hint="'--limit'")
    options = RowOptions(form.onto(params), columns, job.served_model_name, tool_flags.fields())
    if job.dry_run:
        from unmask.batch.preview import preview  # imports torch, which a driver of replicas does without

        return _status(preview(job, config, options))
    from unmask.batch.job import Start, run_job, start_worker

    start: Start = start_worker
    if placement.count:
        require_extra("ray", "ray")
        from unmask.replicas.batch import start_replicas

        start = partial(start_replicas, placement)
    on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _status(run_job(job, config, options, start))
    except KeyboardInterrupt:
        saved = "" if job.output == "-" else ". Finished rows are saved, and the same command resumes the job"
        print(f"unmask: stopped{saved}", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)


def _status(failed: int) -> int:
    return FAILED_ROWS + min(failed, MAX_COUNTED) if failed else 0
