"""Finds an answer's place in the arguments of the tool call that it begins with, so that answers can share a mask.

A grammar for tools has a note before each function's rule. It gives the call's *head*: the text that leads to the
function's arguments, and to nothing else. Lark that is only a schema between literal strings counts as one call.
"""

import json
import re
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass

from unmask.config.structured import StructuredOutputsParams
from unmask.sampler.grammar.places import Outline, Place, outline_of

MAX_HEAD = 256  # bytes, since masks are kept under it

_NOTED_RULE = re.compile(r'^// after (".*")\n\w+: %json (.*)$', re.MULTILINE)
_STRING = r'"(?:[^"\\]|\\.)*+"'
_LONE_SCHEMA = re.compile(rf"\s*+start\s*+:((?:\s|{_STRING})*+)%json((?s:.*)\}})(?:\s|{_STRING})*+")

CallPlace = tuple[bytes, Place | None]  # the head or its start, and the place in the arguments once they have begun


class CallsForm(StructuredOutputsParams):
    """A grammar that unmask wrote for tools, so its notes are true and it needs no check for dead ends.

    It is a type, and not a mark in the text, so that no request can claim to be one.
    """


def note(head: bytes) -> str:
    """The line to put before a rule. The head's tokens are spelled as in `Vocabulary.tokens`."""
    return f"// after {json.dumps(head.decode('latin-1'))}\n"


@dataclass(frozen=True, slots=True)
class Calls:
    """The outline of a grammar for tools."""

    outlines: dict[bytes, Outline]  # by head

    @property
    def start(self) -> CallPlace:
        return b"", None

    def after(self, place: CallPlace, more: bytes) -> CallPlace | None:
        """None for text that begins with no head, and once the arguments have ended."""
        head, inner = place
        if inner is None:
            text = head + more
            if not (heads := list(filter(text.startswith, self.outlines))):
                return (text, None) if any(each.startswith(text) for each in self.outlines) else None
            head, inner, more = heads[0], self.outlines[heads[0]].start, text[len(heads[0]) :]
        with suppress(IndexError):  # The text runs past the arguments, and closes a bracket around them.
            inner = self.outlines[head].after(inner, more)
            return (head, inner) if inner.skeleton[:1] in (b"", b"{", b"[") else None
        return None

    def key(self, place: CallPlace) -> Hashable | None:
        head, inner = place
        return place if inner and self.outlines[head].key(inner) else None


def calls_of(params: StructuredOutputsParams) -> Calls | None:
    """None unless some call in the grammar has an outline."""
    rules = _NOTED_RULE.findall(params.grammar_text) if isinstance(params, CallsForm) else []
    outlines = {json.loads(head).encode("latin-1"): outline_of(json.loads(schema)) for head, schema in rules}
    if lone := _LONE_SCHEMA.fullmatch(params.grammar_text):
        with suppress(ValueError):  # There is more than one schema between the strings.
            head = "".join(map(json.loads, re.findall(_STRING, lone[1])))
            outlines = {head.encode(): outline_of(json.loads(lone[2]))}
    known = {head: outline for head, outline in outlines.items() if outline and len(head) <= MAX_HEAD}
    return Calls(known) if known else None
