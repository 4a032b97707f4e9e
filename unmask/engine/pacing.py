"""Reports streamed text less often as the streams grow in number, so that reporting takes a fixed share of the time."""

from time import monotonic

from unmask.engine.request import ChildRequest

MAX_WAIT_SECONDS = 0.25  # Four pieces a second still read as a stream.


class StreamPacer:
    """Holds the answers that have new tokens, and lets them all be reported together, in rounds.

    The tokens stay in their decoder meanwhile, so an answer that is held costs what an unstreamed one does.
    """

    def __init__(self) -> None:
        # The time between two rounds, for each answer that is held beyond the first. At 0 every step is a round.
        self.seconds_per_stream = 0.0
        self._held: dict[ChildRequest, None] = {}
        self._last_round = 0.0

    def hold(self, child: ChildRequest) -> None:
        self._held[child] = None

    def drop(self, child: ChildRequest) -> None:
        self._held.pop(child, None)

    def due(self) -> list[ChildRequest]:
        """The answers to report in this step: all that are held if it is time for a round, and otherwise none."""
        wait, now = min(self.seconds_per_stream * (len(self._held) - 1), MAX_WAIT_SECONDS), monotonic()
        if not self._held or now < self._last_round + wait:
            return []
        held, self._held, self._last_round = self._held, {}, now
        return list(held)
