"""Finds the result that a reply puts in a LaTeX box."""

import re

_TOKENS = re.compile(r"\\boxed\s*\{|\\.|[{}]", re.DOTALL)


def boxed_answer(text: str) -> str | None:
    r"""What the last complete `\boxed{...}` holds, nested braces and all."""
    found = None
    starts: list[int | None] = []  # of the groups that are open; None for one that is not a box
    for token in _TOKENS.finditer(text):
        if token[0] == "{" or token[0].startswith(r"\boxed"):
            starts.append(None if token[0] == "{" else token.end())
        elif token[0] == "}" and starts and (start := starts.pop()) is not None:
            found = text[start : token.start()].strip()
    return found
