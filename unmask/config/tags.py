"""The tags around a chat model's thought, which prompts, grammars and outputs all have to know."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ThoughtTags:
    """How a chat model marks the thought with which it may begin a turn."""

    opener: str
    closer: str
    label: str = ""  # follows the opener, and is no part of the thought
    opened: bool = False  # the prompt ends with the opener
    call: str = ""  # if the chat has tools: the tag that opens a call, which ends the thought too
