"""Records every write of an answer that asks for its trajectory."""

from unmask.decoders.base import Decoder, Step
from unmask.engine.output.records import Trajectory


class TrajectoryRecorder:
    """Takes the place of a decoder's `advance`, and notes each step's writes before the decoder applies them."""

    def __init__(self, decoder: Decoder) -> None:
        self.trajectory = Trajectory([], [], [], [])
        self._decoder, self._start = decoder, decoder.generated[0]

    def advance(self, step: Step, first: int) -> None:
        decoder, trajectory = self._decoder, self.trajectory
        logprobs, starts = step.output.written_logprobs
        last = first + len(decoder.plan.blocks)
        for writes in step.writes[first:last]:
            for position, token in writes.items():
                trajectory.positions.append(position - self._start)
                trajectory.token_ids.append(token)
                trajectory.steps.append(decoder.request.forwards)
        trajectory.logprobs += logprobs[starts[first] : starts[last]]
        decoder.advance(step, first)
