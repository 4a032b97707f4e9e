"""A job whose seed is the engine's."""

from tests.batch.support import by_row, shuffles
from unmask import EngineConfig, SamplingParams
from unmask.batch.input.columns import Columns
from unmask.batch.job import run_job, start_worker
from unmask.batch.options import Job, RowOptions


def test_a_resumed_job_draws_as_an_unbroken_one(tmp_path):
    options = RowOptions(SamplingParams(temperature=1.5, max_tokens=16), Columns(chat=True))
    config, output = EngineConfig(device="cpu", seed=7), tmp_path / "out.jsonl"
    job = Job(input=str(shuffles(tmp_path / "in.jsonl", 20)), output=str(output))
    run_job(job, config, options, start_worker)
    whole = [line["text"] for line in by_row(output)]
    output.write_text("".join(output.read_text().splitlines(keepends=True)[:10]))
    run_job(job, config, options, start_worker)
    assert [line["text"] for line in by_row(output)] == whole
    assert len(set(whole)) > 5
