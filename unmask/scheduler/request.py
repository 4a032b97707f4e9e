"""One sequence's place in the scheduler."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple
from uuid import uuid4

if TYPE_CHECKING:
    from unmask.decoders.plan import Plan


class PageKey(NamedTuple):
    digest: bytes  # of `content`
    content: bytes  # the previous page's digest, and all else that this page's KV depends on


@dataclass(slots=True, eq=False)
class Request:
    """One sequence of tokens. Its KV past `num_computed_tokens` is overwritten by the next step."""

    id: str
    plan: "Plan"  # for its next forward
    cache_salt: str | None = None
    max_length: int = 0  # the most tokens that it can grow to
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
    has_run_window: bool = False  # since it was last admitted, so its prompt is done
    postponed: "list[Plan]" = field(default_factory=list)  # plans that wait while lost KV is restored; the next is last
    repeat: "ScheduledRequest | None" = None  # its next rows, as long as its plan stays the same
    cached_tokens: int | None = None  # the hit at its first admission
    preemptions: int = 0


def pair(leader: Request, plan: "Plan") -> None:
    """Gives a request a partner, under an id that no caller can have chosen."""
    leader.partner = Request(f"{leader.id}/{uuid4().hex}", plan, partner=leader, follows=True)


@dataclass(slots=True)
class ScheduledRequest:
    """The rows that one request runs in one step: the positions [start, end), or its plan's `rows` among them."""

    request: Request
    plan: "Plan"
    start: int
    end: int
    whole: bool  # it reaches the end of the plan, so the step makes proposals; otherwise it is a prefill chunk
    repeated: bool = False  # the same window has just run, so these rows change no page
    count: int = field(init=False)  # of the rows

    def __post_init__(self) -> None:
        self.count = len(self.plan.rows) or self.end - self.start
