"""What prompts, decoders, grammars and outputs all have to know of a model's thoughts."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ThoughtTags:
    """How a chat model marks the thought with which it may begin a turn."""

    opener: str
    closer: str
    label: str = ""  # follows the opener, and is no part of the thought
    opened: bool = False  # the prompt ends with the opener
    call: str = ""  # if the chat has tools: the tag that opens a call, which ends the thought too


@dataclass(slots=True)
class Thinking:
    """The thoughts of a decoder that lays them out itself. Each is given as its size and the tokens of its text."""

    tokens: int  # how many of the answer's tokens so far are thinking
    finished: list[tuple[int, list[int]]]  # since the last report
    open: tuple[int, list[int]] | None = None
