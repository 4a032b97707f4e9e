"""Reads JSON that a person wrote. It refuses a repeated key, which `json` would let replace the first silently."""

import json
import reprlib
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import Any

from unmask.errors import ParameterError

MAX_NESTING = 64
_CONTAINERS = list | dict


def most_repeated(names: Iterable[str]) -> str:
    return reprlib.repr(Counter(names).most_common(1)[0][0])


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that refuses a repeated key."""
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"an object has the key {most_repeated(key for key, _ in pairs)} twice")
    return fields


def read_json(name: str, text: str | bytes) -> Any:
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise ParameterError(name, f"{name} is not valid JSON: {error}") from None


def all_within(value: Any) -> list[Any]:
    """A JSON value and every key and value inside it. Past `MAX_NESTING` levels, raises `RecursionError`."""
    found, level = [value], [value]
    for _ in range(MAX_NESTING + 1):
        if not (containers := [item for item in level if isinstance(item, _CONTAINERS)]):
            return found
        level = list(chain(*containers, *(item.values() for item in containers if isinstance(item, dict))))
        found += level
    raise RecursionError
