"""Reads Parquet and Arrow files, and turns their values into those that the same table has in JSON Lines."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow
from pyarrow import ipc, parquet, types

from unmask.batch.input.files import TABLES, KeyPath, Shard
from unmask.errors import ParameterError

BATCH_ROWS = 256
Decode = Callable[[Any], Any]


@contextmanager
def open_table(shard: Shard) -> Iterator[tuple[pyarrow.Schema, Iterator[pyarrow.RecordBatch]]]:
    """A file's schema, and its rows in small batches."""
    try:
        with shard.open() as file:
            if shard.format == "parquet":
                # These settings keep one page of each column in memory; the defaults keep a whole row group.
                table = parquet.ParquetFile(file, buffer_size=shard.buffer_size, pre_buffer=False)
                schema, batches = table.schema_arrow, table.iter_batches(BATCH_ROWS, use_threads=False)
            else:
                schema, batches = _open_ipc(file)
            shard.check_names(schema.names)
            yield schema, batches
    except ParameterError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError, RecursionError) as error:
        cause = f"it is damaged, is not {shard.format.title()}, or holds a value that cannot be read: {error}"
        raise shard.unreadable(cause) from None


def _open_ipc(file: Any) -> tuple[pyarrow.Schema, Iterator[pyarrow.RecordBatch]]:
    """Arrow has a file format (Feather) and a stream format, which `datasets` writes. Both go by `.arrow`."""
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    reader = ipc.open_stream(file) if is_stream else ipc.open_file(file)
    stored = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    batches = (batch.slice(start, BATCH_ROWS) for batch in stored for start in range(0, len(batch), BATCH_ROWS))
    return reader.schema, batches


def common_features(shards: Sequence[Shard]) -> dict[str, Any]:
    """What `datasets` has noted about each column, such as a label's names, if every shard has the same note."""
    common: dict[str, Any] = {}
    for shard in shards:
        own = {}
        if shard.format in TABLES:
            with open_table(shard) as (schema, _), suppress(ValueError, LookupError, TypeError):
                own = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
        common = own if shard is shards[0] else {name: note for name, note in own.items() if common.get(name) == note}
        if not common:
            break
    return common


def rows_of(table: pyarrow.Table | pyarrow.RecordBatch, decoded: Collection[str] | None = None) -> list[dict[str, Any]]:
    """A table's rows. With `decoded`, the other columns are left as Arrow gives them."""
    names = table.schema.names
    columns = [
        values_of(column) if decoded is None or name in decoded else column.to_pylist(maps_as_pydicts="strict")
        for name, column in zip(names, table.columns, strict=True)
    ]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def values_of(column: pyarrow.Array | pyarrow.ChunkedArray) -> list[Any]:
    values = column.to_pylist(maps_as_pydicts="strict")
    return [_decoded(value, decode) for value in values] if (decode := _decoder(column.type)) else values


def struct_paths(fields: pyarrow.Schema | pyarrow.StructType, above: KeyPath = ()) -> frozenset[KeyPath]:
    """Where the rows have structs. Such an object has lost its nulls, and has its keys in its whole column's order."""
    found: set[KeyPath] = set()
    for field in fields:
        kind, path = field.type, (*above, field.name)
        while is_list(kind) or types.is_map(kind):
            kind = kind.item_type if types.is_map(kind) else kind.value_type
        if types.is_struct(kind):
            found |= {path, *struct_paths(kind, path)}
    return frozenset(found)


def is_list(kind: pyarrow.DataType) -> bool:
    tests = (types.is_list, types.is_large_list, types.is_fixed_size_list, types.is_list_view, types.is_large_list_view)
    return any(test(kind) for test in tests)


def _decoder(kind: pyarrow.DataType) -> Decode | None:
    """What undoes Arrow's encoding of a value of this type, or None if there is nothing to undo."""
    if isinstance(kind, pyarrow.JsonType):
        return json.loads
    if types.is_float32(kind):  # this gives 0.1 for what Python would show as 0.10000000149011612
        return lambda value: float(str(np.float32(value)))
    if types.is_struct(kind):  # Arrow pads each object with the keys of the others, set to null
        fields = {field.name: _decoder(field.type) for field in kind}
        return lambda value: {key: _decoded(item, fields[key]) for key, item in value.items() if item is not None}
    if types.is_map(kind) and (inner := _decoder(kind.item_type)):
        return lambda value: {key: _decoded(item, inner) for key, item in value.items()}
    if is_list(kind) and (each := _decoder(kind.value_type)):
        return lambda value: [_decoded(item, each) for item in value]
    return None


def _decoded(value: Any, decode: Decode | None) -> Any:
    return value if value is None or decode is None else decode(value)
