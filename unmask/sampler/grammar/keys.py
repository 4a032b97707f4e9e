"""Keeps a model from hiding a key from its schema by spelling it with `\\u` escapes.

llguidance knows one spelling of each listed key. In an object that allows other keys too, it takes any other spelling
for such another key, whose value is then not checked. So an answer may not close a key that is spelled in that way.
"""

import json
import re
from dataclasses import dataclass

from unmask.sampler.grammar.schema import MAX_WHITESPACE

_OPEN_KEY = rb'[{,]\s*+("(?:[^"\\\0-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+'
_KEY = re.compile(rb"(?=" + _OPEN_KEY + rb'"))')  # Matches may overlap, since text in a string can look like a key.
_UNFINISHED_KEY = re.compile(_OPEN_KEY + rb"(?:\\(?:u[0-9a-fA-F]{0,3})?)?)\Z")


@dataclass(frozen=True, slots=True)
class Keys:
    names: frozenset[str]  # those of objects that allow other keys too
    reach: int  # the most bytes from a comma to the end of such a key

    @classmethod
    def of(cls, names: set[str]) -> "Keys":
        return cls(frozenset(names), len(r"\u0000") * max(map(len, names), default=0) + MAX_WHITESPACE + 3)

    def may_hide(self, tail: bytes) -> bool:
        """Whether text that ends with `tail` may be within a key that has an escape."""
        return b"\\u" in tail and any(b"\\u" in key for key in _UNFINISHED_KEY.findall(tail))

    def disguise_ends(self, tail: bytes, text: bytes) -> list[int]:
        """The places in `text`, which follows `tail`, where a string ends that spells a name with needless escapes."""
        strings = (found for found in _KEY.finditer(tail + text) if found.end(1) > len(tail) and b"\\u" in found[1])
        return [found.end(1) - len(tail) for found in strings if self._is_disguise(found[1].decode(errors="replace"))]

    def _is_disguise(self, spelling: str) -> bool:
        name = json.loads(spelling)
        return name in self.names and spelling != json.dumps(name, ensure_ascii=False)
