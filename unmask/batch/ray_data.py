"""Generation as a stage of a Ray Data pipeline."""

import json
import weakref
from typing import Any

import numpy as np
import pyarrow

from unmask.batch.input.arrow import rows_of, struct_paths
from unmask.batch.input.columns import DECISION, Columns, has_decision_columns, is_openai, is_set
from unmask.batch.input.readers import Record
from unmask.batch.options import RowOptions
from unmask.batch.output.answers import ALWAYS, FLAT, cells_of
from unmask.batch.output.lines import free_name
from unmask.config.engine import EngineConfig
from unmask.config.options import construct, options_of
from unmask.config.sampling import SamplingParams
from unmask.errors import ParameterError


class Generate:
    """A class for `Dataset.map_batches`. Its other keywords are the fields of `Columns` and of `EngineConfig`.

    Rows are read as by `unmask batch`. They keep their columns, and gain `text`, `reasoning`, `finish_reason`,
    `prompt_tokens`, `completion_tokens`, `error`, and `output`: all of the answer, as JSON.
    Calls are asynchronous, so Ray overlaps batches and the engine does not drain between them.
    """

    def __init__(self, model: str = "demo", sampling_params: SamplingParams | None = None, **options: Any) -> None:
        from unmask.batch.worker import SharedWorker  # imports torch, which the driver does without

        self._columns = Columns(**{o.name: options.pop(o.name) for o in options_of(Columns) if o.name in options})
        row_options = RowOptions(sampling_params or SamplingParams(), self._columns)
        config = construct(EngineConfig, {"model": str(model), **options})
        self._is_seeded = row_options.params.seed is not None or config.seed is not None
        self._shared = SharedWorker(config, row_options)
        weakref.finalize(self, self._shared.close)  # Ray Data never says when it is done with a stage

    async def __call__(self, batch: Any) -> Any:
        """Answers a batch in any `batch_format`. It returns an Arrow table, so a column of nulls keeps its type."""
        from ray.data.block import BlockAccessor

        table = BlockAccessor.for_block(BlockAccessor.batch_to_block(batch)).to_arrow()
        names = table.column_names
        read = self._columns_to_read(names)
        structs = struct_paths(table.schema)
        records = [Record(0, 0, _plain(fields), structs=structs) for fields in rows_of(table.select(read))]
        self._check_ids(records)
        answers = [json.loads(result.line) for result in await self._shared.answer(records)]
        for answer in answers:
            del answer["row"]
        cells = [cells_of(answer, ALWAYS) | {"output": json.dumps(answer)} for answer in answers]
        added = pyarrow.Table.from_pylist(cells, FLAT)
        table = table.rename_columns([free_name(name, FLAT.names, names) for name in names])
        for name in FLAT.names:
            table = table.append_column(name, added[name])
        return table

    def _check_ids(self, records: list[Record]) -> None:
        """Refuses a seed for rows that have no id. A dataset's rows have no numbers, so they would all draw alike."""
        for fields in (record.fields for record in records if self._is_seeded):
            if not (is_set(fields.get("id")) or is_openai(fields) or self._columns.settings_of(fields, ("seed",))):
                message = "with a seed, each row needs an `id` or its own `seed`, or equal prompts would get one sample"
                raise ParameterError("seed", message)

    def _columns_to_read(self, names: list[str]) -> list[str]:
        columns = self._columns
        if absent := sorted(set(columns.param_columns) - set(names)):
            raise ParameterError("param_columns", f"the dataset has {names} and not {absent[0]!r}")
        if columns.template is not None:
            if missing := sorted(columns.jinja().columns - set(names)):
                raise ParameterError("template", f"the dataset has {names} and not {missing[0]!r}, which template uses")
            return names
        if is_openai(dict.fromkeys(names)):
            return names
        decision = DECISION if has_decision_columns(names) else ()
        if not decision and set(names).isdisjoint(columns.prompts):
            wanted = columns.prompts[0]
            raise ParameterError("prompt_column", f"the dataset has {names} and not {wanted!r}; set prompt_column")
        return [name for name in names if name in decision or name in columns.params or not columns.is_carried(name)]


def _plain(value: Any) -> Any:
    """Turns NumPy values into Python's. Ray stores lists of equal length as tensors, which read back as arrays."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value
