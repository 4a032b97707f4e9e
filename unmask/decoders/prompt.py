"""A prompt, tokenized and ready for a decoder."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Prompt:
    token_ids: list[int]
    text: str | None = None
    turn_end_ids: frozenset[int] = frozenset()  # a chat turn also stops at these
    gaps: tuple[int, ...] = ()  # for infilling: the positions to generate, ascending
