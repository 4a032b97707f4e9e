"""A prompt, tokenized and ready for a decoder."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from unmask.config.tags import ThoughtTags
from unmask.scheduler.layout import Span


@dataclass(frozen=True, slots=True, eq=False)
class Image:
    """An image in a prompt, resized and cut up for the vision tower."""

    span: Span  # the positions that its embedding fills
    patches: Tensor  # [patches, values], on the host
    places: Tensor  # [patches, 2]: each patch's column and row


@dataclass(frozen=True, slots=True)
class Template:
    """An answer that is given but for its slots, each of which takes one of a few tokens."""

    token_ids: list[int]
    slots: list[int]  # ascending indices into `token_ids`
    labels: list[list[int]]  # per slot
    ranges: tuple[Span, ...] = ()  # positions of the prompt that see each other


@dataclass(frozen=True, slots=True)
class Prompt:
    token_ids: list[int]
    text: str | None = None
    turn_end_ids: frozenset[int] = frozenset()  # a chat turn also stops at these
    gaps: tuple[int, ...] = ()  # for infilling: the positions to generate, ascending
    shortest_gap: int | None = None  # if set, `gaps` is one gap at its longest, and the decoder finds its length
    images: tuple[Image, ...] = ()
    is_chat: bool = False  # it came through the chat template
    thought: ThoughtTags | None = None  # set if the answer's thought is to be returned apart
    template: Template | None = None  # read its slots instead of generating
    thinking: bool | None = None  # the `enable_thinking` that a conversation was rendered with
    call_tags: tuple[str, ...] = ()  # if the chat has tools: the answer's text keeps these, even if they are special
    escaped_text: str | None = None  # `text` as it was tokenized, if users' text in it was escaped
    # Renders the conversation again with thinking on or off, if its template has that switch.
    with_thinking: Callable[[bool], "Prompt"] | None = field(default=None, compare=False)
