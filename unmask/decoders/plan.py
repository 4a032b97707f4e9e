"""What a decoder asks of the next forward."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from unmask.decoders.prompt import Image
from unmask.sampler.batch import OpenBlock
from unmask.scheduler.layout import Layout


class RowMode(IntEnum):
    TOKEN = 0  # the vector is not read
    EMBEDDING = 1  # the vector takes the place of the token's embedding
    CANVAS = 2  # the row is being denoised, and the vector is what the last step expected there
    DRAFT = 3  # the row is drafting, so a draft adapter applies to it. The vector is not read
    SOFT = 4  # the token is mixed with the mask, and every element of the vector is the mask's share


@dataclass(slots=True, eq=False)
class Insert:
    """Positions [start, end) whose rows give the model more than a token: a mode, and a vector each."""

    start: int
    end: int
    mode: RowMode
    vectors: Tensor | None = None  # [end - start, hidden] on the device, or one column for all; None is zeros
    image: Image | None = None  # the runner makes `vectors` from it, and only if the rows are not in the cache


class Plan(NamedTuple):
    """The window of rows to run, the blocks that want proposals from them, and the KV that outlasts the forward.

    Before the window, the scheduler also runs any rows for which the request has no KV, such as a new prompt's.
    A decoder may rewrite the window's tokens and update its blocks in place. For any other change it makes a new plan,
    so the engine can skip most of its work for a request whose plan is still the same object.
    """

    tokens: list[int]  # the prompt, the settled output, and then tokens that may still change
    layout: Layout  # which positions see which
    window_start: int  # the window's rows run in one forward, and never come from a cache
    shareable: int  # tokens before this never change and see nothing past it, so their KV can serve other requests
    blocks: Sequence[OpenBlock] = ()  # with none, the window runs only for its KV or for `scored`
    shift: int = 0  # 1 when the row before a position predicts it
    inserts: Sequence[Insert] = ()
    window_end: int | None = None  # None is len(tokens). A row past it must have `reusable` KV, or be unseen
    reusable: int = 0  # KV before this is kept for the request's own next step, even if it is only approximate
    # Runs first if the request has lost its pages, to compute again the KV that this plan reuses. It may have its own.
    if_preempted: "Plan | None" = None
    guidance: float = 0.0  # set in the unconditional branch of classifier-free guidance: the scale
    # If set, only these positions of the window run, in ascending order. The others keep the KV that an earlier step
    # left in the request's own pages, which is never shared. Such a plan has no spans or inserts.
    rows: Sequence[int] = ()
    scored: Sequence[int] = ()  # positions of the window whose hidden states score given tokens

    def trimmed(self) -> "Plan":
        """The plan with its window cut after the last row that is kept, or seen by one that proposes or scores."""
        proposed = (position for block in self.blocks for position in (*block.candidates[-1:], *block.editable[-1:]))
        last_read = max([self.window_start, *self.scored, *(position - self.shift for position in proposed)])
        needed = max(self.layout.reach(last_read), self.shareable, self.reusable)
        end = needed if needed < len(self.tokens) else None
        return self if end == self.window_end else self._replace(window_end=end)
