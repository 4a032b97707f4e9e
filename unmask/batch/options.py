"""A job's own flags, and what it tells its workers about its rows. `--help` imports this, so it imports little."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from unmask.batch.input.columns import Columns
from unmask.config.options import option, validate
from unmask.config.sampling import SamplingParams
from unmask.errors import ParameterError

if TYPE_CHECKING:
    from unmask.batch.output.manifest import Manifest

Format = Literal["jsonl", "parquet", "arrow", "csv", "text"]


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    input: Sequence[str] = option((), "A file, folder or quoted glob, also at s3://, gs:// or hf://, or -.")
    input_format: Format | None = option(None, "By default from each file's name, and jsonl for standard input.")
    delimiter: str | None = option(None, "A CSV's delimiter, or `tab`; by default the one that its header uses.")
    quoting: bool | None = option(None, "Whether double quotes enclose a CSV's cells, or are part of their text.")

    def __post_init__(self) -> None:
        validate(self)
        if "" in self.input:
            raise ParameterError("input", "--input is empty")
        if self.delimiter in ("tab", r"\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '" \r\n'):
            raise ParameterError("delimiter", f"--delimiter is one character, such as ';'; got {self.delimiter!r}")


@dataclass(frozen=True, kw_only=True)
class Job(InputOptions):
    output: str | None = option(
        None, "A .parquet, .jsonl, .jsonl.gz or .jsonl.zst file, local or at s3://, gs:// or hf://, or -."
    )
    limit: int | None = option(None, "Answer only the first N rows. The same command without it goes on.")
    dry_run: bool = option(False, "Print the first prompts with their token counts, and load no weights.")
    ordered: bool = option(False, "Put the finished output in input order.")
    retry_failed: bool = option(
        False, "Run the output's failed rows again, and with a larger --max-tokens or --max-model-len its cut ones."
    )
    allow_repeated_ids: bool = option(False, "Answer every row although an id is in two.")
    served_model_name: str | None = option(None, "What OpenAI Batch lines call the model; by default --model.")


@dataclass(frozen=True, slots=True)
class RowOptions:
    params: SamplingParams = field(default_factory=SamplingParams)  # a row's own settings override these
    columns: Columns = field(default_factory=Columns)
    model_name: str | None = None  # what OpenAI Batch lines call the model
    # `tools`, `tool_choice` and `parallel_tool_calls`, for the rows that do not give their own.
    tool_fields: dict[str, Any] = field(default_factory=dict)
    openai: bool = False  # whether a line that cannot be read is reported in OpenAI's Batch format
    has_forms: bool = True  # false if it is known that no row brings a grammar of its own
    # Whether lines are for a typed table, which takes the input's columns from the input and needs each row's schema.
    for_table: bool = False
    resumed: "Manifest | None" = None  # the record of the job, if an earlier run began it
