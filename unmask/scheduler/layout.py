"""Which positions of a sequence see which, and so where it may be cut."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Span:
    """Positions [start, end) that all see each other, or whose KV depends on more than their tokens."""

    start: int
    end: int
    max_anchor: int  # a row's sliding window ends at min(its position, max_anchor)
    content: bytes = b""  # a digest of what stands in for the tokens, such as an image
    bidirectional: bool = True


@dataclass(frozen=True, slots=True)
class Layout:
    """A position sees its whole block and all before it. Blocks of one are causal attention.

    Position p is in block (p + offset) // block. Spans are disjoint, ascending, and start and end on block edges.
    """

    block: int = 1
    offset: int = 0
    spans: tuple[Span, ...] = ()
    grain: int = 1  # divides `block`. Rows depend on each other within so many positions, so no forward starts inside

    def reach(self, position: int) -> int:
        """The end of what `position` sees."""
        span = self._span_at(position) if self.spans else None
        return span.end if span else position + self.block - (position + self.offset) % self.block

    def cut(self, position: int) -> int:
        """The last place, at or before `position`, that no earlier row looks across."""
        span = self._span_at(position) if self.spans else None
        return span.start if span else max(0, position - (position + self.offset) % self.block)

    def anchor(self, position: int) -> int:
        """Where the sliding window of `position` ends. No later row's ends earlier."""
        span = self._span_at(position) if self.spans else None
        return min(position, span.max_anchor) if span else position

    def _span_at(self, position: int) -> Span | None:
        for span in self.spans:
            if span.bidirectional and span.start <= position < span.end:
                return span
        return None
