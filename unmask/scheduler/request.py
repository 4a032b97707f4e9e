"""One sequence's place in the scheduler."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol
from uuid import uuid4

from unmask.scheduler.layout import Layout


class Plan(Protocol):
    """What a decoder shows of its next step: a window of rows to run, and which KV outlasts the step.

    Before the window, the scheduler runs whichever rows the request holds no KV for.
    """

    tokens: list[int]  # the prompt, the settled output, then drafts
    inputs: list[int]  # what the rows run on: `tokens` itself, unless the plan repeats an earlier forward
    layout: Layout
    window_start: int  # the window's rows run in one forward, and never come from a cache
    window_end: int | None  # None is len(tokens). Rows past it must hold KV that an earlier step left as `reusable`
    shareable: int  # tokens before this never change and see nothing past it, so their KV can serve other requests
    reusable: int  # KV before this is kept for the request's own next step, exact or not. Shareable KV always is
    max_length: int  # the most that len(tokens) can reach

    def preempted(self) -> None:
        """The request has lost its KV. A plan that counts on `reusable` KV must now plan to compute it again."""


class PageKey(NamedTuple):
    digest: bytes  # of `content`
    content: bytes  # the previous page's digest, and all else that this page's KV depends on


@dataclass(slots=True, eq=False)
class Request:
    """Rows past `num_computed_tokens` are drafts, overwritten by the next step."""

    id: str
    plan: Plan
    cache_salt: str | None = None
    reads_prefix_cache: bool = True  # false while the engine wants the output of every row
    # A sequence of the same length that runs in the same forwards. Each of the pair names the other.
    partner: "Request | None" = None
    follows: bool = False  # it is the second of a pair, and the engine knows only the first
    caller: Hashable = None  # requests with equal ones came together, and share their turns
    slot: int = 0  # while it runs, its row in the runner's persistent arrays
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    sliding_pages: "array[int]" = field(default_factory=lambda: array("i"))
    first_sliding_page: int = 0  # it no longer holds the sliding pages before this one
    num_sent_pages: int = 0  # how much of each table the runner has
    num_sent_sliding_pages: int = 0
    keys: list[PageKey] = field(default_factory=list)  # of its first pages; each is computed once
    num_cached_pages: int = 0  # those that came from the prefix cache or have been offered to it
    num_computed_tokens: int = 0
    windows: int = 0  # the whole ones that it has run since it was last admitted
    cached_tokens: int | None = None  # the hit at its first admission
    preemptions: int = 0


def pair(leader: Request, plan: Plan) -> None:
    """Gives a request a partner, under an id that no caller can have chosen."""
    leader.partner = Request(f"{leader.id}/{uuid4().hex}", plan, partner=leader, follows=True)


@dataclass(slots=True)
class ScheduledRequest:
    """The rows [start, end) that one request runs in one step."""

    request: Request
    start: int
    end: int
    whole: bool  # it reaches the end of the plan, so the step makes proposals; otherwise it is a prefill chunk
