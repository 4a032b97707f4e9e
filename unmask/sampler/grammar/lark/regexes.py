"""Reads a regex in Rust's syntax into a tree. Only llguidance is asked what a class or an escape stands for."""

import re
from collections import deque
from collections.abc import Callable
from functools import lru_cache

from unmask.sampler.grammar.gbnf.syntax import Node, Ranges
from unmask.sampler.grammar.lark.syntax import read_choice
from unmask.sampler.grammar.limits import byte_matcher

_PIECE = re.compile(
    r"(?P<open>\((?:\?P?<\w+>|\?(?P<flags>[\w-]*)[:)])?)"
    r"|(?P<close>\))"
    r"|(?P<operator>\||[*+?]|\{[\d\s,]+\})(?:(?<!\|)\?)?"  # A lazy count matches the same texts.
    r"|(?P<anchor>[$^]|\\[Az])"
    r"|\[\^?\]?(?:\\.|\[[^\]]*\]|[^\]])*+\]"  # a class
    r"|\\[pPxuU]\{[^}]*\}|\\[pP].|\\x..|\\u.{4}|\\U.{8}|\\?.",  # any other character
    re.DOTALL,
)
_LITERAL = re.compile(r"/(\w|[^\0-\x7f])/")


def read_regex(pattern: str, flags: str, character: Callable[[str], Node]) -> Node:
    """`character` gives the node of a regex for one character. Raises a `ValueError` for what it cannot read."""
    tokens: deque[str | Node] = deque()
    settings = [f"(?{flags})" if flags else ""]  # of each open group
    for found in _PIECE.finditer(pattern):
        if "x" in settings[-1]:
            raise ValueError("the flag x is not read")
        if found["open"]:
            own = settings[-1] + (f"(?{found['flags']})" if found["flags"] else "")
            if found[0].endswith(")"):
                settings[-1] = own
            else:
                settings.append(own)
                tokens.append("(")
        elif found["close"] and len(settings) > 1:
            settings.pop()
            tokens.append(")")
        elif found["operator"]:
            tokens.append(found["operator"])
        else:
            tokens.append(read_choice(deque()) if found["anchor"] else character(f"/{settings[-1]}{found[0]}/"))
    return read_choice(tokens)


@lru_cache(4096)
def first_bytes(character: str) -> tuple[Ranges, Ranges]:
    """The ASCII that a regex or range for one character matches, and the bytes that begin its longer characters."""
    if literal := _LITERAL.fullmatch(character):  # To ask takes far longer.
        bits = 1 << literal[1].encode()[0]
    elif (matcher := byte_matcher(f"start: {character}")).is_error():
        raise ValueError(f"{character} is not one character")
    else:
        bits = int.from_bytes(matcher.compute_bitmask(), "little") >> 1
    flags = f"{bits:b}"[::-1]  # one for each byte
    return _runs(flags, 0, 128), _runs(flags, 128, 255)


def _runs(flags: str, start: int, end: int) -> Ranges:
    return tuple((run.start(), run.end() - 1) for run in re.compile("1+").finditer(flags, start, end))
