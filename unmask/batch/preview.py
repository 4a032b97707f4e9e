"""`--dry-run`: shows a job's first prompts. They are made by the job's own code, from the model's small files alone."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from unmask.batch.input.files import say, shown
from unmask.batch.input.listing import find_shards
from unmask.batch.input.readers import Record, read_records
from unmask.batch.input.survey import Survey
from unmask.batch.job import check_input
from unmask.batch.options import Job, RowOptions
from unmask.batch.output.lines import as_plain
from unmask.batch.rows import check_flags, open_row
from unmask.config.engine import EngineConfig
from unmask.engine.engine import Engine
from unmask.engine.inputs.defaults import RequestDefaults
from unmask.engine.inputs.processor import InputProcessor
from unmask.entrypoints.rounds import Work
from unmask.models.loading.build import LoadOptions, outline
from unmask.models.loading.folder import ModelFolder
from unmask.models.registry import scheme_of, tokenizer_of

ROWS = 5  # unless --limit says otherwise
_AMPLE = 2**31


class _PromptsOnly(Engine):
    """An engine that prepares requests and cannot run them. Its model has shapes and no weights, and needs no GPU."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        folder = replace(ModelFolder.find(config.model, config.revision), dummy=config.load_format == "dummy")
        self.folder = folder.with_tokenizer(config.tokenizer, config.tokenizer_revision, config.chat_template)
        self.scheme = scheme_of(self.folder, config.variant, config.adapter)
        self.tokenizer = tokenizer_of(self.folder)
        shapes = LoadOptions(dummy=True, max_model_len=config.max_model_len)
        self.model, _ = outline(self.folder, shapes)
        # The sizes of the KV pool and of a forward depend on the device, so here they limit nothing.
        sizes = dict.fromkeys(("num_pages", "page_size", "slots", "max_rows", "max_requests"), _AMPLE)
        device: Any = SimpleNamespace(model=self.model, head=SimpleNamespace(processors=()), **sizes)
        self.pool = device
        defaults = RequestDefaults(config.request_defaults(), self.scheme)
        self.input_processor = InputProcessor(config, self.folder, self.tokenizer, device, defaults)


def preview(job: Job, config: EngineConfig, options: RowOptions) -> int:
    """Checks the input and the flags as a run would, and prints the first prompts. Returns how many rows failed."""
    failed, output = 0, job.output or "-"
    with find_shards(job, [output, Path(output).resolve()]) as shards:
        data = Survey(shards, options.columns)
        check_input(data, job, config, options)
        say(*data.notes)
        engine, options = _PromptsOnly(config), replace(options, openai=data.openai)
        check_flags(engine, options)
        for record in islice(read_records(shards, options.columns), job.limit or ROWS):
            work = Work(open_row(record, engine, options))
            work.next_round()
            failed += work.done
            for line in _described(record, work, engine):
                print("\t".join(map(shown, line.split("\t"))))
    say(f"dry run: {min(data.rows, job.limit or ROWS):,} of {data.rows:,} rows shown, and nothing written")
    return failed


def _described(record: Record, work: Work, engine: Engine) -> Iterator[str]:
    """The lines that show a row's prompts, decoded from their tokens, or why it has none."""
    title = f"--- row {record.number}" + (f", id {record.id}" if record.id != record.number else "")
    if work.done:
        yield f"{title} fails: {as_plain(work.result)['error']['message']}"
    for request in work.requests:
        ids = request.prompt.token_ids
        yield f"{title}: {len(ids):,} tokens"
        text = engine.tokenizer.decode(ids, skip_special_tokens=False) if engine.tokenizer else str(ids)
        yield from text.split("\n")
