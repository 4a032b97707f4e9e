"""Guesses which part of a form is too costly, so that a refusal for its size or time can name a rule or keyword.

A refused form leaves no time to compile its parts one by one. So each part gets a *weight*: roughly its length when it
is written out. The factors make each kind of part weigh tens of thousands where llguidance begins to refuse it.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from statistics import mode

from unmask.config.structured import StructuredOutputsParams
from unmask.sampler.grammar.gbnf.syntax import is_gbnf
from unmask.sampler.grammar.graph import reachable
from unmask.sampler.grammar.lark.syntax import pieces
from unmask.sampler.grammar.subschemas import Schema, as_list, children, subschemas

_RULE = re.compile(r"^[ \t]*+[?!]?(%ignore|[\w-]++(?=[ \t]*+(?:\[[^\]\n]*+\])?:))", re.MULTILINE)  # in GBNF and Lark
_COUNT = re.compile(r"[{~]\s*+(\d{1,12})(?:[\d\s,]*+\}|\s*+\.\.\s*+\d++)?|[*?]")  # with its smaller number
_PIECE = re.compile(rf"\\[pPxuU]\{{\w*+\}}|\\.|\[(?:\\.|[^\]])*+\]?|{_COUNT.pattern}|[\w-]++|\S")  # of a regex
_GBNF_PIECE = re.compile(rf'"(?:\\.|[^"])*+"?|#.*|{_PIECE.pattern}')
_OPENING_KEY = re.compile(r'"([\w$]{1,100})"\s*+:\s*+[{\[]')

Part = tuple[float, str]  # its weight and its name


def largest_part(params: StructuredOutputsParams) -> str:
    """It is empty if the form has no parts with names."""
    with suppress(ValueError, OverflowError, RecursionError):  # It will be refused for that.
        if params.regex is not None:
            return _regex(params.regex)[1]
        if params.grammar is not None:
            return _rule(params.grammar_text)
        if params.json is not None:
            try:
                return _schema(params.json)[1][:100]
            except RecursionError:  # It is too deep to read, so the key that opens the most brackets is named.
                return mode(_OPENING_KEY.findall(params.json) or [""])
    return ""


def _written_out(items: Iterable[str], weigh: Callable[[str], float]) -> Part:
    """The weight of a rule or regex, and its count that repeats the most."""
    groups, counts = [[[1.0]]], [(0.0, "")]  # For each open group, the weights of the items of each alternative.
    for item in [*items, ")"]:
        if count := _COUNT.fullmatch(item):
            groups[-1][-1][-1] = max(groups[-1][-1][-1] * int(count[1] or 0), 1)
            counts += [(groups[-1][-1][-1], f"the count {item}")] if count[1] else []
        elif item == "(":
            groups.append([[1.0]])
        elif item == "|":
            groups[-1].append([1.0])
        elif item == ")":
            closed = groups.pop()
            groups = groups or [[[]]]
            groups[-1][-1].append(len(closed) + max(map(sum, closed)))
        else:
            groups[-1][-1].append(weigh(item))
    return groups[-1][-1][-1], max(counts)[1]


def _regex(pattern: str) -> Part:
    return _written_out(
        (found[0] for found in _PIECE.finditer(pattern)), lambda item: len(item) if item.isalnum() else 1
    )


def _rule(grammar: str) -> str:
    """The innermost rule that holds much of the grammar's weight, unless a chain of rules weighs more."""
    _, *texts = _RULE.split(grammar)
    if is_gbnf(grammar):
        bodies = [[found[0] for found in _GBNF_PIECE.finditer(text)] for text in texts[1::2]]
    else:
        bodies = [[item for item, is_blank in pieces(text) if not is_blank] for text in texts[1::2]]
    rules = dict(zip(texts[::2], bodies, strict=True))
    depths = reachable(filter(rules.get, ["root", "start", "%ignore"]), lambda name: filter(rules.get, rules[name]))
    weights: dict[str, float] = {}

    def weigh(item: str) -> float:
        if item.startswith("%json"):
            return _schema(item.removeprefix("%json"))[0]
        return _regex(item)[0] if item.startswith("/") else weights.get(item, len(item))

    for name in reversed(depths):
        weights[name] = _written_out(rules[name], weigh)[0]
    most, farthest = max(weights.values()), max(depths, key=depths.__getitem__)
    if depths[farthest] ** 2 / 200 > most:
        return f"the chain of {depths[farthest]:,} rules that leads to the rule {farthest}"
    heavy = {name for name in weights if weights[name] >= most / 8}
    return "the rule " + max(sorted(heavy), key=lambda name: (heavy.intersection(rules[name]) <= {name}, weights[name]))


def _schema(text: str) -> Part:
    """The keyword that weighs the most over all subschemas."""
    root, weights = json.loads(text), defaultdict[str, float](float)
    branches: dict[int, float] = {}  # the alternatives that each subschema comes to
    sizes: dict[int, float] = {}  # its subschemas, with a copy for each `$ref`
    for node in reversed(list(subschemas(root, [root], skipping=("$defs", "definitions")))):
        held = list(children(node, root))
        factors = [(branches.get(id(child), 1.0), way) for way, child in held if way in ("allOf", "$ref")]
        for way in sorted(node.keys() & {"anyOf", "oneOf", "enum"}):
            factors.append((sum(branches.get(id(child), 1.0) for child in as_list(node[way])), way))
        branches[id(node)] = math.prod(count for count, _ in factors)
        least = node["minItems"] if isinstance(node.get("minItems"), int) else 1
        size = sizes[id(node)] = 1 + max(least, 1) * sum(sizes.get(id(child), 1.0) for _, child in held)
        if len(factors) > 1 or ("$ref" in node and "type" in node):  # Each way to combine them is compiled as a copy.
            weights[" with ".join(dict.fromkeys(way for _, way in factors))] += branches[id(node)] + size
        for weight, name in [*_keywords(node), (size * (least > 1), "minItems")]:
            weights[name] += weight
    return max(((weight, name) for name, weight in weights.items()), default=(0, ""))


def _keywords(node: Schema) -> Iterator[Part]:
    for keyword, value in node.items():
        count = len(value) if isinstance(value, dict | list) else 0
        if keyword == "pattern":
            yield 10 * _regex(str(value))[0], f"the pattern {value}"
        elif keyword == "patternProperties":  # Each is compared with each.
            yield count**2 / 10 + 10 * _regex("|".join(value))[0], keyword
        elif keyword in ("minProperties", "maxProperties"):
            yield len(node.get("properties", ())) ** 2 / 10, keyword
        elif keyword in ("minLength", "multipleOf"):  # Of a decimal, the digits count.
            yield 10 * float(re.sub(r"e.*|\D", "", str(value)) or 0), f"{keyword}: {value}"
        elif keyword == "format" or keyword.endswith("imum"):
            yield 20, keyword
        elif keyword in ("enum", "const", "required", "properties", "prefixItems", "anyOf", "oneOf"):
            yield count / (10 if keyword == "enum" else 1), keyword
