"""Reads GBNF into a tree for each rule, and refuses a grammar in which an answer could get stuck.

It follows llama.cpp's parser. It also takes three things which that refuses, and whose meaning is plain: `_` in a name,
a line that begins with `|`, and left recursion.
"""

import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from unmask.sampler.grammar.graph import reachable

MAX_NESTING = 64  # of groups and repetitions within one rule
MAX_CHAIN = 512  # rules on the shortest way from `root` to any rule
OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_BLANK = re.compile(r"(?:[ \t]|#[^\r\n]*+)*+")
_BLANK_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*+)*+")
_NAME = re.compile(r"[A-Za-z0-9_-]++")
_HEAD = re.compile(rf"({_NAME.pattern})[ \t]*+::=")
_BAR = re.compile(rf"{_BLANK_LINES.pattern}\|")
_COUNTS = re.compile(r"\{\s*+([0-9]{1,9})\s*+(,\s*+([0-9]{0,9})\s*+)?\}")
_CHARACTER = re.compile(r'[^\\]|\\[tnr\\"\[\]-]|\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}')
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r"}
_UNICODE = ((0, 0xD7FF), (0xE000, sys.maxunicode))  # Surrogates are not characters.

Ranges = tuple[tuple[int, int], ...]  # of code points, each with its last


@dataclass(frozen=True, slots=True, eq=False)
class Character:
    ranges: Ranges


@dataclass(frozen=True, slots=True, eq=False)
class Reference:
    name: str


@dataclass(frozen=True, slots=True, eq=False)
class Sequence:
    items: tuple["Node", ...]


@dataclass(frozen=True, slots=True, eq=False)
class Choice:
    items: tuple["Node", ...]


@dataclass(frozen=True, slots=True, eq=False)
class Repeat:
    item: "Node"
    least: int
    most: int | None


@dataclass(frozen=True, slots=True, eq=False)
class Intersection:
    """`A & B`, which only Lark's terminals have."""

    items: tuple["Node", ...]


@dataclass(frozen=True, slots=True, eq=False)
class Complement:
    """`~A`, which only Lark's terminals have."""

    item: "Node"


Node = Character | Reference | Sequence | Choice | Repeat | Intersection | Complement
Rules = dict[str, Node]


def is_gbnf(grammar: str) -> bool:
    """Whether it begins as a rule of GBNF does. No rule of Lark begins so."""
    return bool(_HEAD.match(_BLANK_LINES.sub("", grammar, count=1)))


def read_rules(grammar: str) -> Rules:
    """The rules that `root` uses, nearest first. Raises a `ValueError` that names the rule at fault."""
    rules = _used(_Reader(grammar).rules())
    refuse_endless(rules, "root")
    return rules


def refuse_endless(rules: Rules, first: str) -> None:
    """Raises a `ValueError` if the rule `first` leads to one that cannot end. A name that has no rule can end."""
    used = {name: rules[name] for name in _distances(rules, first) if name in rules}
    ending = rules_where(used, lambda rule, found: _can_end(rule, lambda name: name in found or name not in used))
    if endless := [name for name in used if name not in ending]:
        raise ValueError(f"the rule {endless[-1]} can never end: each of its alternatives leads back into a recursion")


def walk(node: Node) -> Iterator[Node]:
    """The node and all those within it."""
    nodes = [node]
    for each in nodes:
        yield each
        nodes += children(each)


def children(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Character | Reference):
        return ()
    return (node.item,) if isinstance(node, Repeat | Complement) else node.items


def references(node: Node) -> list[str]:
    return [each.name for each in walk(node) if isinstance(each, Reference)]


def rules_where(rules: Rules, holds: Callable[[Node, set[str]], bool]) -> set[str]:
    """The rules that have a property which depends on the rules that are already known to have it."""
    found: set[str] = set()
    count = -1
    while count < len(found):
        count = len(found)
        found.update(name for name in reversed(rules) if name not in found and holds(rules[name], found))
    return found


def _can_end(node: Node, ends: Callable[[str], bool]) -> bool:
    match node:
        case Reference(name):
            return ends(name)
        case Sequence(items):
            return all(_can_end(item, ends) for item in items)
        case Choice(items):
            return any(_can_end(item, ends) for item in items)
        case Repeat(item, least):
            return least == 0 or _can_end(item, ends)
    return True


def _used(rules: Rules) -> Rules:
    if "root" not in rules:
        raise ValueError("GBNF needs a rule named root")
    distances = _distances(rules, "root")
    for name, distance in distances.items():
        if distance > MAX_CHAIN:
            raise ValueError(f"it is too large: the rule {name} lies more than {MAX_CHAIN} rules deep")
        if missing := [used for used in references(rules[name]) if used not in rules]:
            raise ValueError(f"the rule {name} uses {missing[0]}, which is not defined")
    return {name: rules[name] for name in distances}


def _distances(rules: Rules, first: str) -> dict[str, int]:
    """The names that a rule leads to, nearest first."""
    return reachable([first], lambda name: references(rules[name]) if name in rules else ())


def gaps(ranges: list[tuple[int, int]], end: int) -> list[tuple[int, int]]:
    """The numbers from 0 to `end` that lie in none of the ranges. Some of the gaps may be empty."""
    found, start = [], 0
    for first, last in sorted(pair for pair in ranges if pair[0] <= pair[1]):
        found.append((start, first - 1))
        start = max(start, last + 1)
    return [*found, (start, end)]


def _characters(ranges: list[tuple[int, int]], negated: bool = False) -> Ranges:
    """The characters that lie in the ranges, or outside them."""
    ranges = gaps(ranges, sys.maxunicode) if negated else ranges
    clipped = ((max(first, low), min(last, high)) for first, last in ranges for low, high in _UNICODE)
    return tuple((first, last) for first, last in clipped if first <= last)


class _Reader:
    """A recursive descent. `depth` counts the open groups, in which a line break does not end the rule."""

    def __init__(self, text: str) -> None:
        self._text, self._at, self._rule = text, 0, ""

    def rules(self) -> Rules:
        """Of two rules with one name, the later holds."""
        rules: Rules = {}
        self._match(_BLANK_LINES)
        while self._next:
            if not (head := self._match(_HEAD)):
                raise self._error("expected a rule, as in name ::= ...")
            self._rule = head[1]
            rules[head[1]] = self._choice(0)
            if self._next not in ("", "\r", "\n"):
                raise self._error("expected the end of the line")
            self._match(_BLANK_LINES)
        return rules

    def _choice(self, depth: int) -> Node:
        options = [self._sequence(depth)]
        while self._match(_BAR):
            options.append(self._sequence(depth))
        return options[0] if len(options) == 1 else Choice(tuple(options))

    def _sequence(self, depth: int) -> Node:
        blank, items = _BLANK_LINES if depth else _BLANK, []
        self._match(_BLANK_LINES)
        while item := self._item(depth):
            nesting = depth
            while self._match(blank) and (counts := self._counts()):
                nesting = self._deeper(nesting)
                item = Sequence(()) if counts[1] == 0 else Repeat(item, *counts)
            items.append(item)
        return items[0] if len(items) == 1 else Sequence(tuple(items))

    def _item(self, depth: int) -> Node | None:
        if name := self._match(_NAME):
            return Reference(name[0])
        if self._take('"'):
            return self._string()
        if self._take("["):
            return self._class()
        if self._take("."):
            return Character(_UNICODE)
        if self._take("("):
            group = self._choice(self._deeper(depth))
            if not self._take(")"):
                raise self._error("expected )")
            return group
        if self._next in ("<", "!"):
            raise self._error("GBNF cannot name a token here, but Lark can")
        return None

    def _string(self) -> Node:
        items = []
        while not self._take('"'):
            code = self._code_point()
            if not (ranges := _characters([(code, code)])):
                raise self._error(f"U+{code:04X} is not a character")
            items.append(Character(ranges))
        return Sequence(tuple(items))

    def _class(self) -> Node:
        negated, listed = self._take("^"), []
        while not self._take("]"):
            first = self._code_point()
            is_range = not self._text.startswith("-]", self._at) and self._take("-")
            listed.append((first, self._code_point() if is_range else first))
        if not (listed and (ranges := _characters(listed, negated))):
            raise self._error("the class before this holds no character")
        return Character(ranges)

    def _code_point(self) -> int:
        if not (found := self._match(_CHARACTER)):
            raise self._error("this escape is not known" if self._next else "a string or class is not closed")
        written = found[0]
        if len(written) > 2:
            return int(written[2:], 16)
        return ord(written if len(written) == 1 else _CONTROLS.get(written[1], written[1]))

    def _counts(self) -> tuple[int, int | None] | None:
        for operator, counts in OPERATORS.items():
            if self._take(operator):
                return counts
        if self._next != "{":
            return None
        if not (found := self._match(_COUNTS)):
            raise self._error("expected {m}, {m,} or {m,n}, with at most 9 digits each")
        least = int(found[1])
        most = int(found[3]) if found[3] else None if found[2] else least
        if most is not None and most < least:
            raise self._error(f"the counts {found[0]} are in the wrong order")
        return least, most

    def _deeper(self, depth: int) -> int:
        if depth == MAX_NESTING:
            raise self._error(f"groups and repetitions are nested more than {MAX_NESTING} deep")
        return depth + 1

    @property
    def _next(self) -> str:
        return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._text.startswith(character, self._at)
        self._at += found
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _error(self, problem: str) -> ValueError:
        line, near = self._text.count("\n", 0, self._at) + 1, self._text[self._at : self._at + 20]
        return ValueError(f"GBNF's rule {self._rule}, on line {line} at {near!r}: {problem}")
