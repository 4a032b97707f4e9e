"""`--dry-run`: shows a job's first prompts. They are made by the job's own code, from the model's small files alone."""

from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from unmask.batch.input.files import say, shown
from unmask.batch.input.listing import find_shards
from unmask.batch.input.readers import read_records
from unmask.batch.job import open_input
from unmask.batch.options import Job, RowOptions
from unmask.batch.output.lines import as_plain
from unmask.batch.rows import check_flags, open_row
from unmask.config.engine import EngineConfig
from unmask.engine.inputs.defaults import RequestDefaults
from unmask.engine.inputs.processor import InputProcessor
from unmask.entrypoints.rounds import Work
from unmask.models.loading.build import outline
from unmask.models.loading.folder import ModelFolder
from unmask.models.registry import scheme_of, tokenizer_of

ROWS = 5  # unless --limit says otherwise


def preview(job: Job, config: EngineConfig, options: RowOptions) -> int:
    """Checks the input and the flags as a run would, and prints the first prompts. Returns how many rows failed."""
    failed, output = 0, job.output or "-"
    with find_shards(job, [output, Path(output).resolve()]) as shards:
        data = open_input(job, config, options, shards)
        say(*data.notes)
        inputs, options = _input_processor(config), replace(options, openai=data.openai)
        check_flags(inputs, options)
        for record in islice(read_records(shards, options.columns), job.limit or ROWS):
            title = f"--- row {record.number}" + (f", id {record.id}" if record.id != record.number else "")
            work = Work(open_row(record, inputs, options))
            work.next_round()
            if work.done:
                failed += 1
                print(shown(f"{title} fails: {as_plain(work.result)['error']['message']}"))
            for ids in (request.prompt.token_ids for request in work.requests):
                text = inputs.tokenizer.decode(ids, skip_special_tokens=False) if inputs.tokenizer else str(ids)
                print(shown(f"{title}: {len(ids):,} tokens"), shown(text, keep="\n\t"), sep="\n")
    say(f"dry run: {min(data.rows, job.limit or ROWS):,} of {data.rows:,} rows shown, and nothing written")
    return failed


def _input_processor(config: EngineConfig) -> InputProcessor:
    """Prepares requests as an engine's does, for a model that has shapes and no weights. It needs no GPU."""
    folder = replace(ModelFolder.find(config.model, config.revision), dummy=config.load_format == "dummy")
    folder = folder.with_tokenizer(config.tokenizer, config.tokenizer_revision, config.chat_template)
    defaults = RequestDefaults(config.request_defaults(), scheme_of(folder, config.variant, config.adapter))
    model, _ = outline(folder, EngineConfig(load_format="dummy", max_model_len=config.max_model_len))
    # The sizes of the KV pool and of a forward depend on the device, so here they limit nothing.
    sizes = dict.fromkeys(("num_pages", "page_size", "slots", "max_rows", "max_requests"), 2**31)
    runner: Any = SimpleNamespace(model=model, head=SimpleNamespace(processors=()), **sizes)
    return InputProcessor(config, folder, tokenizer_of(folder), runner, defaults)
