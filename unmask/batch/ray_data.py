"""Generation as a stage of a Ray Data pipeline."""

import json
import weakref
from typing import Any

from unmask.batch.input.columns import DECISION, Columns, has_decision_columns, is_openai
from unmask.batch.input.readers import Record
from unmask.batch.options import RowOptions
from unmask.config.engine import EngineConfig
from unmask.config.options import construct
from unmask.config.sampling import SamplingParams
from unmask.errors import ParameterError


class Generate:
    """A class for `Dataset.map_batches`. Its other keywords are the fields of `EngineConfig`.

    Rows are read as by `unmask batch`. They keep their columns, and gain `text`, `reasoning`, `finish_reason`,
    `prompt_tokens`, `completion_tokens`, `error`, and `output`: all of the answer, as JSON.
    Calls are asynchronous, so Ray overlaps batches and the engine does not drain between them.
    """

    def __init__(
        self,
        model: str = "demo",
        sampling_params: SamplingParams | None = None,
        *,
        prompt_column: str | None = None,
        chat: bool = False,
        template: str | None = None,
        system: str | None = None,
        row_params: bool = True,
        **options: Any,
    ) -> None:
        from unmask.batch.worker import SharedWorker  # imports torch, which the driver does without

        self._columns = Columns(
            prompt_column=prompt_column, chat=chat, template=template, system=system, row_params=row_params
        )
        row_options = RowOptions(sampling_params or SamplingParams(), self._columns)
        self._shared = SharedWorker(construct(EngineConfig, {"model": str(model), **options}), row_options)
        weakref.finalize(self, self._shared.close)  # Ray Data never says when it is done with a stage

    async def __call__(self, batch: Any) -> Any:
        """Answers a batch in any `batch_format`. It returns an Arrow table, so a column of nulls keeps its type."""
        import pyarrow
        from ray.data.block import BlockAccessor

        from unmask.batch.output.flat import ANSWER, answer_cells
        from unmask.batch.output.lines import free_name

        table = BlockAccessor.for_block(BlockAccessor.batch_to_block(batch)).to_arrow()
        names = table.column_names
        read = self._columns_to_read(names)
        # A dataset's rows have no numbers, and batches fall differently each time, so only `id` varies the seed.
        records = [Record(0, 0, _plain(fields), from_arrow=True) for fields in table.select(read).to_pylist()]
        answers = [json.loads(result.line) for result in await self._shared.answer(records)]
        for answer in answers:
            del answer["row"]
        added = pyarrow.Table.from_pylist([answer_cells(answer, json.dumps(answer)) for answer in answers], ANSWER)
        table = table.rename_columns([free_name(name, ANSWER.names, names) for name in names])
        for name in ANSWER.names:
            table = table.append_column(name, added[name])
        return table

    def _columns_to_read(self, names: list[str]) -> list[str]:
        columns = self._columns
        if columns.template is not None:
            if missing := sorted(columns.jinja.columns - set(names)):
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
    import numpy as np  # `--help` imports this module

    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value
