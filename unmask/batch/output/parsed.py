"""The Arrow type that a JSON schema describes, and JSON values as cells of that type."""

import json
from functools import lru_cache
from itertools import count
from typing import Any

import pyarrow

from unmask.batch.input.schema import fitted

# The type of any value that a schema leaves open. Every reader takes it for a string, and here it differs from one.
JSON_TEXT = pyarrow.large_string()
MAX_DEPTH, MAX_PARTS = 12, 2000  # a schema's deeper and further parts are JSON text
_SCALARS = {
    "string": pyarrow.string(),
    "integer": pyarrow.int64(),
    "number": pyarrow.float64(),
    "boolean": pyarrow.bool_(),
    "null": pyarrow.null(),
}
_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


@lru_cache(256)
def type_of(schema: str) -> pyarrow.DataType:
    """The type of the values that a schema, given as text, allows."""
    try:
        root = json.loads(schema)
    except (ValueError, RecursionError):
        return JSON_TEXT
    parts = count()

    def walk(node: Any, above: tuple[int, ...]) -> pyarrow.DataType:
        """`above` identifies the nodes that hold this one, which tells where a schema refers to itself."""
        if not isinstance(node, dict) or id(node) in above or len(above) > MAX_DEPTH or next(parts) > MAX_PARTS:
            return JSON_TEXT
        above += (id(node),)
        if "const" in node or "enum" in node:
            values = [node["const"]] if "const" in node else node["enum"]
            return _common([_SCALARS.get(_NAMES.get(type(value), ""), JSON_TEXT) for value in values])
        if "$ref" in node:
            return walk(_referred(root, node["$ref"]), above)
        if kinds := node.get("type") or ("object" if "properties" in node else None):
            return _common([of_kind(kind, node, above) for kind in (kinds if isinstance(kinds, list) else [kinds])])
        options = node.get("anyOf") or node.get("oneOf") or node.get("allOf") or ()
        return _common([walk(option, above) for option in options])

    def of_kind(kind: str, node: dict[str, Any], above: tuple[int, ...]) -> pyarrow.DataType:
        if kind == "array" and "prefixItems" not in node:
            return pyarrow.list_(walk(node.get("items"), above))
        is_open = node.get("additionalProperties", False) is not False or "patternProperties" in node
        if kind == "object" and node.get("properties") and not is_open:
            return pyarrow.struct({name: walk(field, above) for name, field in node["properties"].items()})
        return _SCALARS.get(kind, JSON_TEXT)

    return walk(root, ())


def _referred(root: Any, reference: str) -> Any:
    """The part of a schema that a `$ref` such as "#/$defs/Name" points to, or None."""
    node = root if reference.startswith("#") else None
    for key in reference.split("/")[1:]:
        node = node.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def _common(types: list[pyarrow.DataType]) -> pyarrow.DataType:
    """One type for the values of all these types. Any type holds null."""
    distinct = set(types) - {pyarrow.null()}
    if distinct == {pyarrow.int64(), pyarrow.float64()}:
        return pyarrow.float64()
    return distinct.pop() if len(distinct) == 1 else pyarrow.null() if types and not distinct else JSON_TEXT


def as_cell(text: str, kind: pyarrow.DataType) -> Any:
    """JSON text as a cell of this type. It raises `ValueError` if the type cannot hold all of the value."""
    try:
        return text if kind == JSON_TEXT else _checked(json.loads(text), kind)
    except (OverflowError, RecursionError) as error:
        raise ValueError(error) from None


def _checked(value: Any, kind: pyarrow.DataType) -> Any:
    if value is None:
        return None
    if kind == JSON_TEXT:
        return fitted(json.dumps(value, ensure_ascii=False), kind)
    if isinstance(value, dict) and pyarrow.types.is_struct(kind) and value.keys() <= set(kind.names):
        return {name: _checked(item, kind.field(name).type) for name, item in value.items()}
    if isinstance(value, list) and pyarrow.types.is_list(kind):
        return [_checked(item, kind.value_type) for item in value]
    if type(value) in (int, float) and kind == pyarrow.float64():
        return float(value)
    if type(value) in (int, float) and kind == pyarrow.int64() and value == int(value) and -(2**63) <= value < 2**63:
        return int(value)
    if type(value) is bool and kind == pyarrow.bool_():
        return value
    if type(value) is str and kind == pyarrow.string():
        return value.encode().decode()  # refuses a lone surrogate
    raise ValueError(f"{json.dumps(value)[:80]} is no {str(kind)[:80]}")
