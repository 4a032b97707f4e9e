"""Reads JSON that a person wrote. It refuses a repeated key, which `json` would let replace the first silently."""

import json
import reprlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

from unmask.errors import ParameterError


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
