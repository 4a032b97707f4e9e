"""Keeps text that spells a marker, such as <|im_end|>, from becoming that marker's token.

Users' text is escaped before a template puts its own markers around it: a character goes inside each marker, so that
the tokenizer does not match it. The tokenizer drops that character before it splits the text into words, so the marker
gets the tokens of ordinary text.
"""

import re
from collections.abc import Collection, Mapping
from itertools import groupby
from typing import Any

# Unicode keeps these two code points for a program's internal use.
ESCAPE = "\ufdd0"
LITERAL = "\ufdd1"  # follows an ESCAPE that was in the text already
INSERTED = f"{ESCAPE}(?!{LITERAL})|(?<={ESCAPE}){LITERAL}"  # a pattern for all that escaping adds

# Tags that stand inside a turn, around a thought or a call. They cannot change who is speaking.
_THOUGHT_TAGS = ("<think>", "</think>", "<|think|>", "<|channel>", "<channel|>")
CALL_TAGS = (("<|tool_call>", "<tool_call|>", '<|"|>'), ("<tool_call>", "</tool_call>"))  # Gemma's, and Qwen's
INNER_TAGS = frozenset(_THOUGHT_TAGS).union(*CALL_TAGS)


class Markers:
    """A set of special tokens' spellings, and the means to escape them in text."""

    def __init__(self, spellings: Collection[str]) -> None:
        markers = _any_of([spelling for spelling in spellings if len(spelling) > 1])
        self.pattern = re.compile(markers or "(?!)")

    def escape(self, text: str) -> str:
        """Puts ESCAPE after the first character of each marker in the text."""
        text = text.replace(ESCAPE, ESCAPE + LITERAL)
        pieces, copied = [], 0
        while marker := self.pattern.search(text, copied):  # one marker may begin inside another
            pieces.append(text[copied : marker.start() + 1])
            copied = marker.start() + 1
        return ESCAPE.join([*pieces, text[copied:]]) if pieces else text

    def escape_all(self, value: Any) -> Any:
        """A copy of nested lists and mappings, with every string escaped, keys included."""
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, Mapping):
            return {self.escape_all(key): self.escape_all(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.escape_all, value))
        return value


def unescape(text: str) -> str:
    return re.sub(INSERTED, "", text) if ESCAPE in text else text


def _any_of(words: list[str]) -> str:
    """A pattern for the longest of the words. It reads a shared start once, since there can be a thousand words."""
    groups = groupby(sorted(filter(None, words)), key=lambda word: word[0])
    branches = [re.escape(first) + _any_of([word[1:] for word in group]) for first, group in groups]
    if not branches:
        return ""
    return f"(?:{'|'.join(branches)})" + ("?" if "" in words else "")
