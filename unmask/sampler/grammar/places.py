"""Finds an answer's place in its JSON schema, so that answers at the same place can share a mask.

llguidance does not say which state it is in. But under most schemas, what may come next depends only on the keys and
brackets so far, and on the value that is being written. Of a string with no pattern, at most its length matters.
"""

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from unmask.sampler.grammar.subschemas import Schema, as_list, children, subschemas

# Past these, no other answer is likely to come to the same place.
MAX_TEXT = 32  # bytes of a key, a number, white space or a string with a pattern
MAX_SKELETON = 2048  # bytes
MAX_BRACKETS = 16

_CHARACTER = re.compile(
    rb'[^"\\\x80-\xff]|[\xc0-\xdf].|[\xe0-\xef]..|[\xf0-\xff]...'  # in UTF-8
    rb"|\\[^u]|\\u(?![dD][89abAB])....|\\u....\\u....",  # escaped
    re.DOTALL,
)
_CHARACTERS = re.compile(rb"(?:" + _CHARACTER.pattern + rb")*+", re.DOTALL)
_PLAIN = re.compile(rb'[^"\\\x80-\xff]*+')
_PIECE = re.compile(rb'(\s++)|([^\s"{}\[\],:]++)|.', re.DOTALL)  # white space, a number or a literal, or a mark
_VALUE = b"#"  # stands for any value that has ended
_CONTAINERS = ("object", "array")
_OTHER_KEYS = ("additionalProperties", "patternProperties")
_NOT_THE_SAME_KEY = ("properties", *_OTHER_KEYS, "$defs", "definitions")


class Matters(IntEnum):
    """What a schema may ask of a string."""

    NOTHING = 0
    LENGTH = 1
    TEXT = 2


class Place(NamedTuple):
    """Valid beginnings of JSON that have equal places have the same continuations."""

    matters: Matters  # about a string that would be a value here
    skeleton: bytes = b""  # the text without white space, and without what values have ended
    brackets: tuple[tuple[int, Matters], ...] = ()  # where each open one is in `skeleton`, and what mattered before it
    string: Matters | None = None  # about the open string, if there is one
    length: int = 0  # of the open string, if that matters
    text: bytes = b""  # likewise
    unfinished: bytes = b""  # white space, a number or a literal that may go on, or a part of a character


@dataclass(frozen=True, slots=True)
class Outline:
    """What matters about a schema's strings, by the last key before them."""

    listed: dict[bytes, Matters]
    unlisted: Matters
    top: Matters  # outside any object

    @property
    def start(self) -> Place:
        return Place(self.top)

    def key(self, place: Place) -> Hashable | None:
        is_long = len(place.text) + len(place.unfinished) > MAX_TEXT or len(place.skeleton) > MAX_SKELETON
        return None if is_long or len(place.brackets) > MAX_BRACKETS else place

    def after(self, place: Place, more: bytes) -> Place:
        matters, skeleton, brackets, string, length, text, rest = place
        if string is not None and string is not Matters.TEXT and not rest and _PLAIN.fullmatch(more):  # the usual case
            return Place(matters, skeleton, brackets, string, length + len(more)) if string is Matters.LENGTH else place
        rest += more
        while rest:
            if string is not None:
                characters = _match(_CHARACTERS, rest)[0]
                rest = rest[len(characters) :]
                length += len(_CHARACTER.findall(characters)) if string is Matters.LENGTH else 0
                text += characters if string is Matters.TEXT else b""
                if not rest.startswith(b'"'):
                    break
                if _wants_key(skeleton, brackets):
                    matters = Matters.TEXT if b"\\" in text else self.listed.get(text, self.unlisted)
                    skeleton = b'%s"%s"' % (skeleton, text)
                else:
                    skeleton += _VALUE
                string, length, text, rest = None, 0, b"", rest[1:]
                continue
            piece, blank, scalar = _match(_PIECE, rest).group(0, 1, 2)
            if (blank or scalar) and piece == rest:
                break
            rest = rest[len(piece) :]
            if piece == b'"':
                string = Matters.TEXT if _wants_key(skeleton, brackets) else matters
            elif piece in (b"{", b"["):
                brackets, skeleton = (*brackets, (len(skeleton), matters)), skeleton + piece
            elif piece in (b"}", b"]"):
                (start, matters), brackets = brackets[-1], brackets[:-1]
                skeleton = skeleton[:start] + _VALUE
            elif not blank:
                skeleton += _VALUE if scalar else piece
        return Place(matters, skeleton, brackets, string, length, text, rest)


def outline_of(root: Any) -> Outline | None:
    """None if a value that has ended may decide what can follow it, as in a choice between two objects."""
    nodes = list(subschemas(root)) if isinstance(root, dict) else []
    if not nodes or any(_ties_values(node) or _hides_targets(node, root) for node in nodes):
        return None
    unlisted = _matters([child for node in nodes for way, child in children(node, root) if way in _OTHER_KEYS], root)
    by_name = defaultdict(list)
    for node in nodes:
        for name, child in node.get("properties", {}).items():
            by_name[name.encode()].append(child)
    # A key that one object lists may be an unlisted one in another.
    listed = {name: max(_matters(own, root), unlisted) for name, own in by_name.items()}
    return Outline(listed, unlisted, _matters([root], root))


def _matters(schemas: list[Any], root: Schema) -> Matters:
    """The most that these schemas ask of a string, in any branch and within any array."""
    keywords = {keyword for node in subschemas(root, schemas, _NOT_THE_SAME_KEY) for keyword in node}
    if keywords & {"pattern", "format", "enum", "const"}:
        return Matters.TEXT
    return Matters.LENGTH if keywords & {"minLength", "maxLength"} else Matters.NOTHING


def _ties_values(node: Schema) -> bool:
    if any(isinstance(value, dict | list) for value in (node.get("const"), *as_list(node.get("enum")))):
        return True
    return any(sum(map(_may_hold_values, as_list(node.get(way, [])))) > 1 for way in ("anyOf", "oneOf"))


def _may_hold_values(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return bool(schema)
    is_listed = "enum" in schema or "const" in schema
    return not is_listed and any(kind in _CONTAINERS for kind in as_list(schema.get("type", "object")))


def _hides_targets(node: Schema, root: Schema) -> bool:
    """Whether a `$ref` may lead somewhere else than `children` says."""
    has_own_base = node is not root and ("$id" in node or "id" in node)
    return has_own_base or any(way == "$ref" and child is True for way, child in children(node, root))


def _wants_key(skeleton: bytes, brackets: tuple[tuple[int, Matters], ...]) -> bool:
    return skeleton.endswith((b"{", b",")) and skeleton.startswith(b"{", brackets[-1][0])


def _match(pattern: re.Pattern[bytes], text: bytes) -> re.Match[bytes]:
    found = pattern.match(text)
    assert found
    return found
