"""The input as one Arrow table: a schema that holds every shard's columns, and the rows in that schema.

Values that have no common type are held as strings: text as it is, and anything else as JSON.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import chain
from typing import Any, TypeAlias

import pyarrow
from pyarrow import types

from unmask.batch.input.arrow import is_list, open_table, values_of
from unmask.batch.input.cells import value_of
from unmask.batch.input.columns import Columns
from unmask.batch.input.files import TABLES, Shard
from unmask.batch.input.readers import read_records
from unmask.batch.input.survey import MAX_COLUMNS, size_of, windows

logger = logging.getLogger(__name__)

Type: TypeAlias = pyarrow.DataType
Piece: TypeAlias = pyarrow.Table | list[dict[str, Any]]  # a few thousand rows, of a table or of a text file
TEXT, NULL = pyarrow.string(), pyarrow.null()
MAX_FIELDS = 256  # objects with more keys than this between them are held as JSON
FLOAT_DIGITS = 15  # a float holds any decimal number of this many digits
_SCALARS = {str: TEXT, bool: pyarrow.bool_(), int: pyarrow.int64(), float: pyarrow.float64()}
_WITHOUT_VIEWS = {pyarrow.string_view(): pyarrow.large_string(), pyarrow.binary_view(): pyarrow.large_binary()}


def schema_of(shards: Sequence[Shard], columns: Columns) -> pyarrow.Schema:
    found: dict[str, Type] = {}
    doubtful: set[str] = set()  # columns with values that are converted, and so may not fit
    for shard in shards:
        for name, kind in _column_types(shard, columns):
            name = _valid(name)
            before = found.get(name, NULL)
            found[name] = _common(before, kind)
            may_hide_integers = shard.format not in TABLES and _has_floats(kind)
            if may_hide_integers or (kind != NULL and before not in (NULL, kind)) or _storable(kind) != kind:
                doubtful.add(name)
            if len(found) > MAX_COLUMNS:
                raise shard.unreadable(f"it has more than {MAX_COLUMNS:,} columns, too many for a table")
    found = {name: _storable(kind) for name, kind in found.items()}
    doubtful = {name for name in doubtful if found[name] != TEXT}
    for shard in shards if doubtful else ():
        for piece in _pieces(shard, columns):
            for name in sorted(doubtful):
                try:
                    _column(shard, piece, name, found[name])
                except (pyarrow.ArrowException, ValueError, TypeError, OverflowError) as error:
                    logger.warning("The column %r is text, as %s cannot hold all of it: %s", name, found[name], error)
                    found[name] = TEXT
                    doubtful.remove(name)
    return pyarrow.schema(found)


def tables_of(shard: Shard, columns: Columns, schema: pyarrow.Schema) -> Iterator[pyarrow.Table]:
    """A shard's rows, in order. The columns that it lacks are null."""
    for piece in _pieces(shard, columns):
        yield pyarrow.table([_column(shard, piece, field.name, field.type) for field in schema], schema=schema)


def _pieces(shard: Shard, columns: Columns) -> Iterator[Piece]:
    if shard.format in TABLES:
        with open_table(shard) as (_, batches):
            groups = windows(batches, lambda batch: max(batch.nbytes, 2**21))  # so at most 32 batches in each
            yield from map(pyarrow.Table.from_batches, groups)
    else:
        records = read_records([shard], columns)
        yield from windows(({_valid(name): cell for name, cell in each.fields.items()} for each in records), size_of)


def _column(shard: Shard, piece: Piece, name: str, kind: Type) -> pyarrow.Array | pyarrow.ChunkedArray:
    """One of a piece's columns in this type. It raises an error if that would lose anything."""
    if isinstance(piece, list):
        return _array([row.get(name) for row in piece], kind)
    if name not in piece.schema.names:
        return _array([shard.partition.get(name)] * len(piece), kind)
    try:
        return piece[name].cast(kind)
    except pyarrow.ArrowException:  # such as from an object to its JSON
        return _array(values_of(piece[name]), kind)


def _column_types(shard: Shard, columns: Columns) -> Iterator[tuple[str, Type]]:
    """The name and type of each column. A text file's come again for each window of its rows."""
    if shard.format in TABLES:
        with open_table(shard) as (schema, _):
            yield from zip(schema.names, schema.types, strict=True)
        yield from ((name, _type_of([value])) for name, value in shard.partition.items() if name not in schema.names)
    else:
        for rows in _pieces(shard, columns):
            yield from ((name, _type_of(values)) for name, values in _by_key(rows).items())


def _by_key(objects: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    values = defaultdict(list)
    for name, value in chain.from_iterable(each.items() for each in objects):
        values[name].append(value)
    return values


def _type_of(values: Iterable[Any]) -> Type:
    """The type that holds these JSON values. Arrow's own inference fails on a column of mixed types."""
    by_class = defaultdict(list)
    for value in map(value_of, values):
        if value is not None:
            by_class[float if isinstance(value, float) else type(value)].append(value)
    return reduce(_common, (_type_of_alike(cls, alike) for cls, alike in by_class.items()), NULL)


def _type_of_alike(cls: type, values: list[Any]) -> Type:
    if cls is list:
        return pyarrow.list_(_type_of(chain.from_iterable(values)))
    if cls is dict:
        fields = _by_key(values)
        fits = len(fields) <= MAX_FIELDS and all(name == _valid(name) for name in fields)
        return pyarrow.struct({name: _type_of(each) for name, each in fields.items()}) if fits else TEXT
    if cls is int and max(map(abs, values)) >= 2**63:
        return TEXT
    return _SCALARS.get(cls, TEXT)


def _common(one: Type, other: Type) -> Type:
    """The type that holds the values of both."""
    if one == other or NULL in (one, other):
        return other if one == NULL else one
    if types.is_struct(one) and types.is_struct(other):
        fields = {field.name: field.type for field in one}
        fields |= {field.name: _common(fields.get(field.name, NULL), field.type) for field in other}
        return pyarrow.struct(fields) if len(fields) <= MAX_FIELDS else TEXT
    if is_list(one) and is_list(other):
        return pyarrow.list_(_common(one.value_type, other.value_type))
    plain = [kind.value_type if types.is_dictionary(kind) else kind for kind in (one, other)]
    has_long_decimals = any(types.is_decimal(kind) and kind.precision > FLOAT_DIGITS for kind in plain)
    if has_long_decimals and any(map(types.is_floating, plain)):
        return TEXT
    with suppress(pyarrow.ArrowException):
        schemas = [pyarrow.schema({"": kind}) for kind in plain]
        return pyarrow.unify_schemas(schemas, promote_options="permissive")[0].type
    return TEXT


def _has_floats(kind: Type) -> bool:
    return types.is_floating(kind) or any(_has_floats(kind.field(index).type) for index in range(kind.num_fields))


def _storable(kind: Type) -> Type:
    """Replaces the types that Parquet lacks, and the views that Polars writes, which Arrow cannot filter or store."""
    if types.is_union(kind) or types.is_interval(kind) or (types.is_struct(kind) and not kind.num_fields):
        return TEXT
    if types.is_run_end_encoded(kind):
        return _storable(kind.value_type)
    if types.is_dictionary(kind) and kind.value_type == pyarrow.string_view():
        return pyarrow.dictionary(kind.index_type, TEXT, kind.ordered)
    if types.is_map(kind):
        return pyarrow.map_(_storable(kind.key_type), _storable(kind.item_type), kind.keys_sorted)
    if types.is_struct(kind):
        return pyarrow.struct([field.with_type(_storable(field.type)) for field in kind])
    if is_list(kind) and (inner := _storable(kind.value_type)) != kind.value_type:
        return pyarrow.list_(inner)
    return next((plain for view, plain in _WITHOUT_VIEWS.items() if kind == view), kind)


def _array(values: list[Any], kind: Type) -> pyarrow.Array:
    if all(value is None for value in values):
        return pyarrow.nulls(len(values), kind)
    return pyarrow.array([fitted(value, kind) for value in values], kind)


def fitted(value: Any, kind: Type) -> Any:
    """A value as Arrow needs it for a column of this type. In a column of text, any other value becomes JSON."""
    if value is None:
        return None
    if types.is_string(kind) or types.is_large_string(kind):
        return _valid(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
    value = value_of(value)
    if types.is_struct(kind):
        return {field.name: fitted(value.get(field.name), field.type) for field in kind}
    if is_list(kind):
        return [fitted(item, kind.value_type) for item in value]
    if types.is_floating(kind) and isinstance(value, int) and float(value) != value:
        raise ValueError(f"{value} would be rounded")
    return float(value) if types.is_floating(kind) else value


def _valid(text: str) -> str:
    """Escapes any lone surrogate, which JSON allows and Arrow refuses."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
