"""A checked request, and the bodies that answer it: one response, or a stream of chunks."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from unmask.config.sampling import SamplingParams
from unmask.decoders.prompt import Prompt
from unmask.engine.engine import Engine
from unmask.engine.inputs.processor import ResolvedRequest
from unmask.engine.output.logs import length_of, tail
from unmask.engine.output.records import CompletionOutput, RequestOutput
from unmask.engine.request import OutputKind, ParentRequest
from unmask.protocol import limits
from unmask.protocol.errors import Json
from unmask.protocol.logprobs import prompt_logprobs, trajectory_lists


@dataclass(frozen=True, slots=True)
class StreamOptions:
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_drafts: bool = False


class ChoiceReader(ABC):
    """Turns one answer into choices. Streamed and plain responses both come from `read`, so they cannot differ."""

    @abstractmethod
    def read(self, output: RequestOutput, answer: CompletionOutput) -> Json | None:
        """A streamed choice with all that is new since the last read. None if there is nothing, and no ending."""

    @abstractmethod
    def nothing(self) -> Json:
        """A streamed choice that adds nothing."""

    def whole(self, choice: Json) -> Json:
        """Converts the one read of a finished answer into the choice of a plain response."""
        return choice


class Stream(ABC):
    """Turns a streamed call's outputs into the bodies of server-sent events."""

    def opening(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def chunks(self, number: int, output: RequestOutput) -> Iterator[Json]:
        """The bodies for the newest output of the prompt with this number."""

    @abstractmethod
    def closing(self) -> Iterator[Json]:
        """The bodies that follow the last output."""


@dataclass(frozen=True, kw_only=True)
class Call(ABC):
    """A checked request. Run what `prepare` returns, and pass the outputs to `response` or to a `chunker`."""

    model: str
    prompts: list[Prompt]
    params: SamplingParams  # the request's own
    requests: list[ResolvedRequest]  # each prompt with those, and with every default
    stream: bool
    stream_options: StreamOptions
    lists_prompt_logprobs: bool  # whether the request asked for `prompt_logprobs` itself, and not through `echo`
    return_token_ids: bool
    created: int = field(default_factory=lambda: int(time.time()))

    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    @property
    def report(self) -> OutputKind:
        return "final" if not self.stream else "drafts" if self.stream_options.include_drafts else "text"

    def prepare(self, engine: Engine) -> list[ParentRequest]:
        """The engine's requests, one for each prompt. All are checked before any starts."""
        parents = []
        for request in self.requests:
            parents.append(engine.input_processor.start(request, report=self.report))
            limits.check_steps(parents[-1])
        return parents

    @abstractmethod
    def reader(self, request_id: str, index: int) -> ChoiceReader:
        """A new reader for the choice with this index."""

    def chunker(self, request_id: str) -> Stream:
        return Chunker(self, request_id)

    def response(self, request_id: str, outputs: list[RequestOutput]) -> Json:
        choices: list[Json] = []
        for output in outputs:
            for answer in output.outputs:
                reader = self.reader(request_id, len(choices))
                choice = reader.whole(reader.read(output, answer) or reader.nothing())
                choices.append({"index": len(choices)} | choice | self.opening(output) | self.tokens(answer, 0))
        body = self.envelope(request_id, self.response_object, choices)
        return body | {"usage": self.usage(outputs)} | self.heading()

    def envelope(self, request_id: str, kind: str, choices: list[Json]) -> Json:
        return {"id": request_id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def opening(self, output: RequestOutput) -> Json:
        """The fields that only a choice's first chunk carries."""
        listed = self.lists_prompt_logprobs and output.prompt_logprobs
        return {"prompt_logprobs": prompt_logprobs(listed)} if listed else {}

    def heading(self) -> Json:
        """The fields that a response has beside its choices. In a stream, only the first chunk carries them."""
        return {}

    def tokens(self, answer: CompletionOutput, start: int) -> Json:
        """A choice's token ids from `start` on, and its trajectory once it has finished, if they were asked for."""
        fields: Json = {"token_ids": list(tail(answer, "token_ids", start))} if self.return_token_ids else {}
        return fields | {"trajectory": trajectory_lists(answer.trajectory)} if answer.trajectory else fields

    def completion_tokens(self, output: RequestOutput) -> int:
        return sum(length_of(answer, "token_ids") for answer in output.outputs)

    def usage(self, outputs: Iterable[RequestOutput]) -> Json:
        prompt = completion = cached = accepted = rejected = 0
        gaps = len(self.prompts[0].gaps)  # all of a call's prompts have as many
        for output in outputs:
            prompt += len(output.prompt_token_ids) - gaps
            completion += self.completion_tokens(output)
            cached += output.num_cached_tokens
            accepted += sum(answer.accepted_drafts for answer in output.outputs)
            rejected += sum(answer.rejected_drafts for answer in output.outputs)
        drafts = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": rejected}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        } | ({"completion_tokens_details": drafts} if accepted or rejected else {})


class Chunker(Stream):
    """The stream of a chat or a completion. Each chunk has one choice."""

    def __init__(self, call: Call, request_id: str) -> None:
        self._call = call
        self._id = request_id
        self._readers: dict[int, ChoiceReader] = {}
        self._ended: set[int] = set()
        self._unseen: dict[int, int] = {}  # for each prompt, its first choice that no chunk has had
        self._outputs: dict[int, RequestOutput] = {}
        self._sent_ids: Counter[int] = Counter()  # by choice
        self._heading = call.heading()  # until a chunk has carried it

    def chunks(self, number: int, output: RequestOutput) -> Iterator[Json]:
        call, options = self._call, self._call.stream_options
        self._outputs[number] = output
        for index, answer in enumerate(output.outputs, number * call.params.n):
            if index in self._ended:
                continue
            if first := index not in self._readers:
                self._readers[index] = call.reader(self._id, index)
            reader = self._readers[index]
            choice = reader.read(output, answer)
            if answer.finish_reason:
                self._ended.add(index)
            if options.include_drafts:
                draft = [{"token_id": t.token_id, "text": t.text, "edited": t.edited} for t in answer.draft]
                choice = (choice or reader.nothing()) | {"draft": draft}
            if first and (opening := call.opening(output)):
                choice = (choice or reader.nothing()) | opening
            if call.return_token_ids or answer.trajectory:
                tokens = call.tokens(answer, self._sent_ids[index])
                self._sent_ids[index] = length_of(answer, "token_ids")
                if choice or any(tokens.values()):
                    choice = (choice or reader.nothing()) | tokens
            if choice:
                # OpenAI's client puts choices in a list as they first appear, so those before this one go first.
                for earlier in range(self._unseen.get(number, number * call.params.n), index):
                    yield self._chunk(earlier, reader.nothing())
                self._unseen[number] = max(self._unseen.get(number, 0), index + 1)
                yield self._chunk(index, choice)

    def closing(self) -> Iterator[Json]:
        if self._call.stream_options.include_usage:
            yield self._call.envelope(self._id, self._call.chunk_object, []) | self._usage()

    def _chunk(self, index: int, choice: Json) -> Json:
        chunk = self._call.envelope(self._id, self._call.chunk_object, [{"index": index} | choice])
        if self._heading:
            chunk, self._heading = chunk | self._heading, {}
        options = self._call.stream_options
        if options.continuous_usage_stats:
            return chunk | self._usage()
        return chunk | {"usage": None} if options.include_usage else chunk

    def _usage(self) -> Json:
        return {"usage": self._call.usage(self._outputs.values())}
