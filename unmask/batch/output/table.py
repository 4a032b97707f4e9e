"""Parquet output. Format 2 has the input's columns as they are, and the answer's fields as typed columns."""

import json
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow
from pyarrow import parquet

from unmask.batch.input.arrow import common_features
from unmask.batch.input.data_set import DataSet
from unmask.batch.input.files import digest
from unmask.batch.input.schema import TEXT, fitted
from unmask.batch.input.survey import windows
from unmask.batch.options import Job
from unmask.batch.output.answers import ALWAYS, FLAT, OF_EACH_ANSWER, Cells, Types, answer_types, cells_of
from unmask.batch.output.lines import Outcome, id_in
from unmask.batch.output.manifest import Manifest
from unmask.batch.output.packed import Packed
from unmask.batch.output.parsed import JSON_TEXT, as_cell, type_of
from unmask.batch.output.remote import Mirror

logger = logging.getLogger(__name__)

FORMAT_VERSION = "2"
_ANSWER_COLUMNS = b"unmask.answer_columns"  # in the file's metadata, since an input's column may have such a name
_FORMAT_1 = pyarrow.schema([("row", pyarrow.int64()), ("id", TEXT), *FLAT], metadata={"unmask.format_version": "1"})


class _Answer(NamedTuple):
    cells: Cells
    parsed_type: pyarrow.DataType | None  # what the row's JSON schema describes, if it has one


class Table(Packed):
    """Joins the answers to the input's rows, which it reads again. So the journal's lines copy no columns."""

    def __init__(self, target: Path, data: DataSet, job: Job, mirror: Mirror | None, job_schema: str | None) -> None:
        super().__init__(target, data, job, mirror)
        self._job_schema = job_schema

    def read(self, manifest: Manifest) -> None:
        super().read(manifest)
        if self.done < self._data.rows:
            _ = self._data.schema  # an input that makes no table is refused now, and not once it is answered

    def _outcomes(self) -> Iterator[Outcome]:
        if digest(self.target) not in self.manifest.tables:
            raise ValueError("it has been edited, or is another job's")
        for cells in self._stored_cells({"row", "error", "finish_reason", "completion_tokens", "choices"}):
            yield Outcome.of(cells | {"usage": cells})

    def _stored_cells(self, only: set[str] | None = None) -> Iterator[Cells]:
        with parquet.ParquetFile(self.target) as file:
            names = json.loads(file.schema_arrow.metadata[_ANSWER_COLUMNS])
            for batch in file.iter_batches(256, columns=[name for name in names if not only or name in only]):
                yield from batch.to_pylist()

    def _stored_answers(self) -> Iterator[tuple[int, _Answer]]:
        schema = parquet.read_schema(self.target)
        has_parsed = "parsed" in json.loads(schema.metadata[_ANSWER_COLUMNS])
        parsed_type = schema.field("parsed").type if has_parsed else None
        for cells in self._stored_cells():
            for answer in (cells, *(cells.get("choices") or ())):
                if answer.get("parsed") is not None:
                    answer["parsed"] = answer["text"]
            yield cells["row"], _Answer({name: cell for name, cell in cells.items() if cell is not None}, parsed_type)

    def _new_answers(self) -> Iterator[tuple[int, _Answer]]:
        for row, text in self._journal_lines():
            line = json.loads(text)
            schema = self._job_schema if line.get("schema") is True else line.get("schema")
            yield row, _Answer(cells_of(line), type_of(schema) if schema else None)

    def _answers(self) -> Iterator[_Answer]:
        return self._merged(self._stored_answers(), self._new_answers())

    def _choose_types(self) -> Types:
        """The answer's columns. `parsed` has the type that the rows' schemas agree on, if it holds all their values."""
        filled: set[str] = set()
        chosen = None
        for cells, own in self._answers():
            answers = [cells, *cells.get("choices", ())]
            filled.update(*answers)
            if own is None or chosen == JSON_TEXT:
                continue
            try:
                if chosen is not None and own != chosen:
                    raise ValueError("its schema differs from an earlier row's")
                for answer in answers:
                    _with_parsed(answer, own)
                chosen = own
            except ValueError as error:
                logger.warning("The column `parsed` holds JSON text, because of row %d: %s", cells["row"], error)
                chosen = JSON_TEXT
        if chosen is None and self._job_schema:
            chosen = type_of(self._job_schema)
        return answer_types(filled, chosen)

    def _pack(self, path: Path) -> None:
        types = self._choose_types()
        sources = self._sources(types)
        schema = self._schema(sources, types)
        answers = (answer.cells for answer in self._answers())
        with parquet.ParquetWriter(path, schema, compression="zstd") as writer:
            for rows in self._input_rows():
                for window in windows(islice(answers, len(rows)), _size):
                    cells = [_as_stored(each, types) for each in window]
                    added = pyarrow.Table.from_pylist(cells, pyarrow.schema(types))
                    own, rows = rows.slice(0, len(window)), rows.slice(len(window))
                    given = [added["row"] if source is None else own[source] for source in sources.values()]
                    writer.write_table(pyarrow.Table.from_arrays([*given, *added.columns], schema=schema))
        next(answers, None)  # reading to the journal's end checks that it has not changed
        # The present target stays on record, since a crash may come before the new one takes its place.
        present = [digest(self.target)] if self._stamp else []
        self.record(replace(self.manifest, tables=[*present, digest(path)]))

    def _sources(self, answer: Collection[str]) -> dict[str, str | None]:
        """The columns before the answer's, each with its name in the input. None stands for the row's number.

        No name may differ from an added one by case alone, since DuckDB would take one column for the other.
        """
        names = self._data.schema.names
        sources: dict[str, str | None] = {}
        if "id" in names:
            sources["id"] = "id"
        elif "id" not in map(str.lower, names):
            sources["id"] = "custom_id" if self._data.openai and "custom_id" in names else None
        taken = {name.lower() for name in (*names, *answer)}
        for name in names:
            own = name
            if name.lower() in answer:
                while own.lower() in taken:
                    own = f"input_{own}"
                taken.add(own.lower())
                logger.warning("The answer has a column %r, so the input's %r is %r", name.lower(), name, own)
            sources[own] = name
        return sources

    def _schema(self, sources: dict[str, str | None], types: Types) -> pyarrow.Schema:
        given = self._data.schema
        fields = {name: pyarrow.int64() if own is None else given.field(own).type for name, own in sources.items()}
        metadata = {"unmask.format_version": FORMAT_VERSION, _ANSWER_COLUMNS: json.dumps(list(types))}
        if noted := common_features(self._data.shards):
            features = {name: noted[own] for name, own in sources.items() if own in noted}
            metadata["huggingface"] = json.dumps({"info": {"features": features}})
        return pyarrow.schema(fields | types, metadata)

    def _input_rows(self) -> Iterator[pyarrow.Table]:
        """The input's rows that are done, in order."""
        is_done = self._states[1:] != 0
        for table in self._data.tables():
            mask, is_done = np.split(is_done, [len(table)])
            yield table if mask.all() else table.filter(mask)
            if not is_done.any():
                return


def _as_stored(cells: Cells, types: Types) -> Cells:
    """A row's cells in the table's types. In a table that has `choices`, a single answer is a list of one."""
    kind = types.get("parsed")
    if "choices" in types and "text" in cells:
        choices = cells.get("choices") or [{name: cells[name] for name in cells if name in OF_EACH_ANSWER}]
        cells = cells | {"choices": [_with_parsed(choice, kind) for choice in choices]}
    return _with_parsed(cells, kind)


def _with_parsed(answer: Cells, kind: Any) -> Cells:
    return answer if answer.get("parsed") is None else answer | {"parsed": as_cell(answer["parsed"], kind)}


def _size(cells: Cells) -> int:
    """Roughly the bytes that a row's cells take in memory."""
    scores = len(cells.get("prompt_logprobs", ())) + len(cells.get("logprobs", ()))
    return 16 * cells.get("completion_tokens", 0) + 1024 * scores


class FlatTable(Packed):
    """Parquet in format 1, for the jobs that began in it: a few flat columns beside each row's whole line."""

    def _write_lines(self, lines: Iterable[bytes], path: Path) -> None:
        with parquet.ParquetWriter(path, _FORMAT_1, compression="zstd") as writer:
            for group in windows(lines, len):
                writer.write_table(_flat_table(group))

    def _read_lines(self) -> Iterator[bytes]:
        with parquet.ParquetFile(self.target) as file:
            if not (file.schema_arrow.metadata or {}).items() >= _FORMAT_1.metadata.items():
                raise ValueError("it has another format version, or none")
            for batch in file.iter_batches(batch_size=256):
                lines = [text.encode() + b"\n" for text in batch["output"].to_pylist()]
                for stored, row in zip(batch.to_pylist(), _flat_table(lines).to_pylist(), strict=True):
                    # An earlier release left out the finish reason of a /v1/responses line.
                    if stored not in (row, row | {"finish_reason": None}):
                        raise ValueError("it has been edited")  # writing it again would lose the edit
                yield from lines


def _flat_table(lines: Sequence[bytes]) -> pyarrow.Table:
    rows = []
    for text in (line.decode().removesuffix("\n") for line in lines):
        id = id_in(fields := json.loads(text))
        key = {"row": fields["row"], "id": fitted(id if isinstance(id, str) else json.dumps(id), TEXT)}
        rows.append(key | cells_of(fields, ALWAYS) | {"output": text})
    return pyarrow.Table.from_pylist(rows, _FORMAT_1)
