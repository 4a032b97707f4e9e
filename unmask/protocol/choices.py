"""Turns answers into OpenAI's choices, whole or as the chunks of a stream."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from unmask.engine.output.logs import tail
from unmask.engine.output.records import CompletionOutput, RequestOutput
from unmask.protocol.errors import Json
from unmask.protocol.logprobs import Entry, prompt_logprobs, trajectory_lists

if TYPE_CHECKING:
    from unmask.protocol.call import Call


class ChoiceReader(ABC):
    """Follows one answer. Streamed and plain responses both come from `read`, so they cannot differ."""

    def __init__(self, call: "Call", index: int) -> None:
        self.call, self.index = call, index
        self._begun = self._ended = False
        self._thought = self._text = self._scored = self._ids = 0  # how much of each it has read

    def read(self, output: RequestOutput, answer: CompletionOutput) -> Json | None:
        """A streamed choice with all that is new since the last read, or None if nothing is."""
        if self._ended:
            return None
        call = self.call
        thought, text = tail(answer, "reasoning", self._thought), tail(answer, "text", self._text)
        scored = () if call.params.logprobs is None else tail(answer, "logprobs", self._scored)
        self._thought += len(thought)
        self._text += len(text)
        self._scored += len(scored)
        choice = self.choice(output, thought, text, scored, answer.finish_reason)
        added: Json = {}
        if call.include_drafts:
            added["draft"] = [{"token_id": t.token_id, "text": t.text, "edited": t.edited} for t in answer.draft]
        if not self._begun:
            added |= self.opening(output)
        if call.return_token_ids and ((ids := tail(answer, "token_ids", self._ids)) or choice or added):
            added["token_ids"] = list(ids)
            self._ids += len(ids)
        if answer.trajectory:
            added["trajectory"] = trajectory_lists(answer.trajectory)
        self._begun, self._ended = True, answer.finish_reason is not None
        return (choice or self.nothing()) | added if added else choice

    def whole(self, output: RequestOutput, answer: CompletionOutput) -> Json:
        """A finished answer, as the choice of a plain response."""
        return self.read(output, answer) or self.nothing()

    def opening(self, output: RequestOutput) -> Json:
        """The fields that only a choice's first chunk carries."""
        listed = self.call.lists_prompt_logprobs and output.prompt_logprobs
        return {"prompt_logprobs": prompt_logprobs(listed)} if listed else {}

    @abstractmethod
    def choice(
        self, output: RequestOutput, thought: str, text: str, scored: Sequence[Entry], ending: str | None
    ) -> Json | None:
        """An answer's new thought, text and log-probabilities in the endpoint's shape. None if there is nothing new."""

    @abstractmethod
    def nothing(self) -> Json:
        """A streamed choice that adds nothing."""


class Chunker:
    """Turns a streamed call's outputs into the bodies of server-sent events. Each has one choice."""

    def __init__(self, call: "Call", request_id: str) -> None:
        self._call, self._id = call, request_id
        n, prompts = call.params.n, range(len(call.requests))
        self._readers = [[call.reader(request_id, number * n + i) for i in range(n)] for number in prompts]
        self._announced = [0 for _ in prompts]  # how many of each prompt's choices have had a chunk
        self._outputs: dict[int, RequestOutput] = {}
        self._heading = call.heading()  # until a chunk has carried it

    def opening(self) -> Iterable[Json]:
        """The bodies that come before the first output."""
        return ()

    def chunks(self, number: int, output: RequestOutput) -> Iterator[Json]:
        """The bodies for the newest output of the prompt with this number."""
        self._outputs[number] = output = self._call.shown(output)
        readers = self._readers[number]
        for i, answer in enumerate(output.outputs):
            if choice := readers[i].read(output, answer):
                if i >= self._announced[number]:
                    # OpenAI's client puts choices in a list as they first appear, so those before this one go first.
                    yield from (self._chunk(earlier.nothing()) for earlier in readers[self._announced[number] : i])
                    self._announced[number] = i + 1
                yield self._chunk(choice)

    def closing(self) -> Iterator[Json]:
        """The bodies that follow the last output."""
        if (call := self._call).include_usage:
            yield call.envelope(self._id, call.chunk_object, []) | {"usage": call.usage(self._outputs.values())}

    def _chunk(self, choice: Json) -> Json:
        call = self._call
        chunk = call.envelope(self._id, call.chunk_object, [choice])
        if self._heading:
            chunk, self._heading = chunk | self._heading, {}
        if call.include_usage or call.continuous_usage:
            chunk["usage"] = call.usage(self._outputs.values()) if call.continuous_usage else None
        return chunk
