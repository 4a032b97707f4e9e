"""Finds an answer's place in the arguments of the tool call that it begins with, so that answers can share a mask.

A grammar for tools has a note before each function's rule. It gives the call's *head*: the text that leads to the
function's arguments, and to nothing else.
"""

import json
import re
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass

from unmask.sampler.grammar.lark.syntax import GENERATED
from unmask.sampler.grammar.places import Outline, Place, outline_of

MAX_HEAD = 256  # bytes, since masks are kept under it

_NOTED_RULE = re.compile(r'^// after (".*")\n\w+: %json (.*)$', re.MULTILINE)
_AFTER_BRACE = re.compile(rb"(?<=})")

CallPlace = tuple[bytes, Place | None]  # the head or its start, and the place in the arguments once they have begun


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
            if not (head := next(filter(text.startswith, self.outlines), b"")):
                return (text, None) if any(each.startswith(text) for each in self.outlines) else None
            inner, more = self.outlines[head].start, text[len(head) :]
        with suppress(IndexError):  # The text is not JSON, as under a note that somebody else has written.
            for piece in _AFTER_BRACE.split(more) if b"}" in more else (more,):
                inner = self.outlines[head].after(inner, piece)
                if inner.skeleton and not inner.brackets:
                    return None
            return head, inner
        return None

    def key(self, place: CallPlace) -> Hashable | None:
        head, inner = place
        return place if inner and self.outlines[head].key(inner) else None


def calls_of(grammar: str | None) -> Calls | None:
    """None unless it is a grammar for tools, of which some have an outline."""
    rules = _NOTED_RULE.findall(grammar) if grammar and grammar.startswith(GENERATED) else []
    outlines = {json.loads(head).encode("latin-1"): outline_of(json.loads(schema)) for head, schema in rules}
    known = {head: outline for head, outline in outlines.items() if outline and len(head) <= MAX_HEAD}
    return Calls(known) if known else None
