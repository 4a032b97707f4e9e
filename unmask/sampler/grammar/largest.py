"""Guesses the costliest part of a form, so that a refusal for its size or time can name a rule or keyword."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress

from unmask.config.structured import StructuredOutputsParams
from unmask.sampler.grammar.subschemas import Schema, as_list, subschemas

_RULE = re.compile(r"^[ \t]*+[?!]?([\w-]++)[ \t]*+(?:\[[^\]\n]*+\])?:", re.MULTILINE)  # in GBNF and in Lark
_COUNT = re.compile(r"(?:\{|~)(?:\s*+\d*+\s*+(?:,|\.\.))?\s*+(\d{1,12})(?:\s*+,?\s*+\})?")  # with its larger number
_SUBSCHEMA = 20  # characters that weigh about as much as one subschema

Part = tuple[float, str]  # its weight, in characters, and its name


def largest_part(params: StructuredOutputsParams) -> str:
    """It is empty if the form has no parts with names."""
    parts: list[Part] = []
    if params.regex is not None:
        parts = [(int(found[1]), f"the count {found[0]}") for found in _COUNT.finditer(params.regex)]
    elif params.grammar is not None:
        _, *pieces = _RULE.split(params.grammar_text)
        parts = [(_weight(body), f"the rule {name}") for name, body in zip(pieces[::2], pieces[1::2], strict=True)]
    elif params.json is not None:
        with suppress(ValueError, RecursionError):  # It will be refused for that.
            if isinstance(root := json.loads(params.json), dict):
                parts = [part for node in subschemas(root) for part in _keywords(node)]
    return max(parts, default=(0, ""))[1][:100]


def _weight(text: str) -> float:
    """At least the text's length with its repetitions written out."""
    return len(text) * math.prod(max(float(count), 1) for count in _COUNT.findall(text))


def _keywords(node: Schema) -> Iterator[Part]:
    for keyword, value in node.items():
        if keyword == "pattern":
            yield _weight(str(value)), f"the pattern {value}"
        elif keyword in ("enum", "const"):
            yield len(str(value)), keyword
        elif keyword == "allOf":  # Each way to choose among its members' branches is compiled.
            branches = (as_list(each.get("anyOf", each.get("oneOf"))) for each in as_list(value) if type(each) is dict)
            yield _SUBSCHEMA * math.prod(max(2.0, len(each)) for each in branches), keyword
        elif keyword in ("properties", "patternProperties", "prefixItems", "anyOf", "oneOf", "$defs", "definitions"):
            yield _SUBSCHEMA * len(value if isinstance(value, dict) else as_list(value)), keyword
        elif isinstance(value, int) and keyword.startswith(("min", "max")) and not keyword.endswith("imum"):
            is_cheap = keyword.endswith("Length") and node.keys().isdisjoint({"pattern", "format"})
            yield 0 if is_cheap else value, f"{keyword}: {value}"
