"""Reads a regex in Rust's syntax into a tree. Only llguidance is asked what a class or an escape stands for."""

import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, lru_cache

from unmask.sampler.grammar.gbnf.syntax import Character, Node, Sequence
from unmask.sampler.grammar.lark.syntax import read_choice
from unmask.sampler.grammar.limits import NO_FORCING, Bytes, new_matcher

_PIECE = re.compile(
    r"(?P<open>\((?:\?P?<[^>]+>|\?(?P<flags>[\w-]*)[:)])?)"
    r"|(?P<close>\))"
    r"|(?P<operator>\||[*+?]|\{[\d\s,]+\})(?:(?<!\|)\?)?"  # A lazy count matches the same texts.
    r"|(?P<anchor>[$^]|\\[Az])"
    r"|\[\^?\]?(?:\\.|\[[^\]]*\]|[^\]])*+\]"  # a class
    r"|\\[pPxuU]\{[^}]*\}|\\[pP].|\\x..|\\u.{4}|\\U.{8}|\\?.",  # any other character
    re.DOTALL,
)
_VERBOSE = re.compile(r"\(\?\w*x[^x]*$")  # settings that leave the flag x on
_BLANK = re.compile(r"\s|#.*")  # what that flag skips
LITERAL = re.compile(r"/(\w|[^\0-\x7f])/")
# What may make a regex tell apart two characters beyond ASCII: such a character, the flag i, or such an escape.
_UNICODE = re.compile(r"[^\0-\x7f]|\(\?\w*i|\\[dDsSwWpPxuU]")

_SHORT, _BLOCK = 2**11, 2**12  # the characters of up to two bytes, and those that differ only in their last two


def read_regex(pattern: str, flags: str, character: Callable[[str], Node]) -> Node:
    """`character` gives the node of a regex for one character. Raises a `ValueError` for what it cannot read."""
    tokens: deque[str | Node] = deque()
    settings, start = [f"(?{flags})" if flags else ""], 0  # of each open group
    while found := _PIECE.match(pattern, start):
        start = found.end()
        if _VERBOSE.search(settings[-1]) and (blank := _BLANK.match(pattern, found.start())):
            start = blank.end()
        elif found["open"]:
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
            tokens.append(Sequence(()) if found["anchor"] else character(f"/{settings[-1]}{found[0]}/"))
    return read_choice(tokens)


@lru_cache(4096)
def character_of(written: str) -> Character:
    """The node of a Lark regex or range for one character, with its ranges in order."""
    if literal := LITERAL.fullmatch(written):  # To ask takes far longer.
        return Character(((ord(literal[1]), ord(literal[1])),))
    flags, ranges, end = "".join(_flags(written)) + "0", [], 0
    while (first := flags.find("1", end)) >= 0:  # A regex would take ten times as long.
        end = flags.index("0", first)
        ranges.append((first, end - 1))
    return Character(tuple(ranges))


def _flags(written: str) -> Iterator[str]:
    """A 0 or 1 for each code point, from llguidance's masks over the tokens of `_endings`."""
    start = new_matcher(_endings().compiled, f"start: {written}{NO_FORCING}")
    if start.is_error():
        raise ValueError(f"{written} is not one character")

    def allowed(lead: bytes, first: int, count: int) -> str:
        matcher = start.deep_copy()
        if matcher.try_consume_tokens(_endings()(lead)) < len(lead):
            return "0" * count
        mask = int.from_bytes(matcher.compute_bitmask(), "little") >> 1 + first & (1 << count) - 1
        return f"{mask:0{count}b}"[::-1]

    yield allowed(b"", 0, 128) + (short := allowed(b"", 256, _SHORT - 128))
    if not _UNICODE.search(written):
        yield short[0] * (sys.maxunicode + 1 - _SHORT)
        return
    for last in range(_BLOCK - 1, sys.maxunicode + 1, _BLOCK):
        block = allowed(chr(last).encode(errors="surrogatepass")[:-2], 128 + _SHORT, _BLOCK)
        yield block[_SHORT:] if last < _BLOCK else block


@cache
def _endings() -> Bytes:
    """After the single bytes, it has each character of two bytes, and then each last two bytes of a longer one."""
    pairs = (bytes([0x80 | number >> 6, 0x80 | number & 63]) for number in range(_BLOCK))
    return Bytes(1, {0: "</s>"}, [*(chr(code).encode() for code in range(128, _SHORT)), *pairs])
