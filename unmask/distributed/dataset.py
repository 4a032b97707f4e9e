"""Generation as a stage of a Ray Data pipeline."""

import json
from typing import Any

import numpy as np

from unmask.batch.columns import DECISION, has_decision_columns, is_carried, is_openai, prompt_columns
from unmask.batch.readers import Record
from unmask.batch.rows import RowOptions, free_name
from unmask.engine.config import EngineConfig
from unmask.errors import ParameterError
from unmask.options import construct
from unmask.sampler.params import SamplingParams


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
        **options: Any,
    ) -> None:
        from unmask.batch.worker import SharedWorker, Worker  # imports torch, which the driver does without

        self._prompt_column = prompt_column
        row_options = RowOptions(sampling_params or SamplingParams(), prompt_column, chat)
        self._shared = SharedWorker(Worker(construct(EngineConfig, {"model": str(model), **options}), row_options))

    async def __call__(self, batch: Any) -> Any:
        """Takes any `batch_format`, and returns an Arrow table, whose types hold even if every value is null."""
        import pyarrow
        from ray.data.block import BlockAccessor

        table = BlockAccessor.for_block(BlockAccessor.batch_to_block(batch)).to_arrow()
        names = table.column_names
        openai, wanted = is_openai(dict.fromkeys(names)), prompt_columns(self._prompt_column)
        decision = DECISION if has_decision_columns(names) else ()
        if not openai and not decision and set(names).isdisjoint(wanted):
            raise ParameterError("prompt_column", f"the dataset has {names} and not {wanted[0]!r}; set prompt_column")
        read = [name for name in names if openai or name in decision or not is_carried(name, self._prompt_column)]
        # A dataset's rows have no numbers, and batches fall differently each time, so only `id` varies the seed.
        records = [Record(0, 0, _plain(fields), from_arrow=True) for fields in table.select(read).to_pylist()]
        answers = [json.loads(result.line) for result in await self._shared.answer(records)]
        for answer in answers:
            del answer["row"]
        text, count = pyarrow.string(), pyarrow.int64()
        added = {
            **{name: (text, [a.get(name) for a in answers]) for name in ("text", "reasoning", "finish_reason")},
            **{
                name: (count, [(a.get("usage") or {}).get(name) for a in answers])
                for name in ("prompt_tokens", "completion_tokens")
            },
            "error": (text, [a["error"] and a["error"]["message"] for a in answers]),
            "output": (text, [json.dumps(a) for a in answers]),
        }
        table = table.rename_columns([free_name(name, added, names) for name in names])
        for name, (kind, values) in added.items():
            table = table.append_column(name, pyarrow.array(values, kind))
        return table


def _plain(value: Any) -> Any:
    """Ray stores lists of equal length as tensors, which read back as arrays."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value
