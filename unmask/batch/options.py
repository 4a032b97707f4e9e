"""What a job tells its workers about its rows. It imports no torch, so that a driver of replicas starts quickly."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from unmask.batch.input.columns import Columns
from unmask.config.sampling import SamplingParams

if TYPE_CHECKING:
    from unmask.batch.output.manifest import Manifest


@dataclass(frozen=True, slots=True)
class RowOptions:
    params: SamplingParams = field(default_factory=SamplingParams)  # a row's own settings override these
    columns: Columns = field(default_factory=Columns)
    model_name: str | None = None  # what OpenAI Batch lines call the model
    openai: bool = False  # whether a line that cannot be read is reported in OpenAI's Batch format
    # `tools`, `tool_choice` and `parallel_tool_calls`, for the rows that do not give their own.
    tool_fields: dict[str, Any] = field(default_factory=dict)
    # Whether lines are for a typed table, which takes the input's columns from the input and needs each row's schema.
    for_table: bool = False
    resumed: "Manifest | None" = None  # the record of the job, if an earlier run began it
