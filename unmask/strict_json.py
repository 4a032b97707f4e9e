"""Reads JSON that a person wrote, where a key that was copied and not renamed would silently replace the first."""

import json
import reprlib
from collections import Counter
from typing import Any

from unmask.errors import ParameterError


def read_json(name: str, text: str | bytes) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ParameterError(name, f"{name} is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {reprlib.repr(repeated[0])} appears twice in one object")
    return dict(pairs)
