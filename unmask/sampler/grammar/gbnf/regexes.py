"""Writes a plain regex as GBNF, for `Stacks` to follow. That only serves to share masks: llguidance enforces it."""

import re

# The syntax that Rust's regexes and Python's read alike.
_ESCAPE = r"\\[!-/:;=?@\[-`{-~nrt]"
_CLASS = r"\\[dDsSwW]"
_MEMBER = rf"(?:[^\\\[\]&~|-]|[&~|](?![&~|])|{_ESCAPE})"
_SET = rf"\[\^?+-?+(?:{_MEMBER}-{_MEMBER}|{_MEMBER}|{_CLASS})++-?\]"
_PIECE = re.compile(
    rf"(?P<character>[^\\+*?()|\[\]{{}}^$]|{_ESCAPE}|{_CLASS}|{_SET})"
    r"|(?P<mark>\((?!\?)|[)|]|(?:[*+?]|\{[0-9]+(?:,[0-9]*)?\})(?![*+?{]))"
    r"|(?P<group>\(\?:)|\A\^|\$\Z"
)
_ASCII = "".join(map(chr, range(128)))


def regex_to_gbnf(regex: str) -> str:
    """Raises a `ValueError` unless it has only ASCII characters, classes, groups, choices and greedy counts."""
    written, end = ["root ::= "], 0
    while end < len(regex):
        if not ((piece := _PIECE.match(regex, end)) and piece[0].isascii()):
            raise ValueError(f"the regex is not plain from character {end} on")
        written.append(_gbnf_class(piece[0]) if piece["character"] else "(" if piece["group"] else piece["mark"] or "")
        end = piece.end()
    return "".join(written)


def has_unicode_classes(regex: str) -> bool:
    """Whether its GBNF may be wrong about characters beyond ASCII."""
    return bool(re.search(r"\\[sSwW]", regex))


def _gbnf_class(character: str) -> str:
    """A piece that matches one character beyond ASCII is taken to match them all."""
    try:
        runs = re.compile(f"{character}+", re.ASCII)
    except re.error as error:
        raise ValueError(str(error)) from None
    listed = "".join(f"\\x{run.start():02x}-\\x{run.end() - 1:02x}" for run in runs.finditer(_ASCII))
    return f"[{listed}\\x80-\\U0010ffff]" if runs.match("é") else f"[{listed}]"
