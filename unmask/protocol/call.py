"""What the generating endpoints share: the fields that all of them take, and the body of a reply."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from unmask.config.sampling import SamplingParams
from unmask.decoders.prompt import Prompt
from unmask.engine.inputs.processor import InputProcessor
from unmask.engine.output.logs import length_of
from unmask.engine.output.records import RequestOutput
from unmask.engine.request import OutputKind, ParentRequest
from unmask.errors import ContextLengthError
from unmask.protocol import limits
from unmask.protocol.choices import ChoiceReader, Chunker
from unmask.protocol.errors import Json, known_as
from unmask.protocol.fields import Fields

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Call(ABC):
    """A checked request. Run its `requests`, and pass their outputs to `response`, or to a `chunker` for a stream.

    An endpoint's constructor calls this one, takes its own fields, and ends with `_read_settings` and `_prepare`.
    """

    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    params: SamplingParams  # the request's own, without the engine's defaults
    requests: list[ParentRequest]  # one for each prompt

    def __init__(self, fields: Fields, inputs: InputProcessor, model_name: str) -> None:
        self.inputs, self.model, self.created = inputs, model_name, int(time.time())
        self.return_token_ids: bool = fields.take("return_token_ids", bool, False)
        self.stream: bool = fields.take("stream", bool, False)
        options = fields.optional("stream_options")
        self.include_usage: bool = options.take("include_usage", bool, False)
        self.continuous_usage: bool = options.take("continuous_usage_stats", bool, False)
        self.include_drafts: bool = options.take("include_drafts", bool, False)
        options.ignore_rest(["include_usage", "continuous_usage_stats", "include_drafts"])
        if self.include_drafts and not self.stream:
            raise options.error("include_drafts", "needs stream to be true")
        # Two settings have two names each. An error gives the name that the request used.
        self._limit_name, self._form_name = _merge_token_limits(fields), merge_response_format(fields)

    def _read_settings(self, fields: Fields, defaults: Json) -> None:
        self._own_limit: int | None = fields.rest.get("max_tokens")  # the engine cuts a default one to the context
        with known_as(self._form_name):
            self.params = fields.sampling_params(defaults)
        self.lists_prompt_logprobs = self.params.prompt_logprobs is not None  # `echo` may ask for them too

    def _prepare(self, prompts: list[Prompt], fill_up_to: int | None = None) -> None:
        """Makes the engine's requests, and refuses those that would cost too much."""
        self._check_context(max(len(prompt.token_ids) for prompt in prompts))
        report: OutputKind = "drafts" if self.include_drafts else "text" if self.stream else "final"
        self.requests = []
        for prompt in prompts:
            with known_as(self._form_name):
                self.requests.append(self.inputs.prepare(prompt, self.params, report=report, fill_up_to=fill_up_to))
            limits.check_steps(self.requests[-1])
        limits.check_logprobs(self.requests)

    def _check_context(self, prompt_tokens: int) -> None:
        """Refuses a limit past the context's end, which `LLM` would clip. Gateways match the message's first words."""
        if self._own_limit and prompt_tokens + self._own_limit > self.inputs.max_model_len:
            raise ContextLengthError(
                self._limit_name,
                f"This model's maximum context length is {self.inputs.max_model_len} tokens, but the prompt has "
                f"{prompt_tokens} and {self._limit_name} asks for {self._own_limit} more",
            )

    @abstractmethod
    def reader(self, request_id: str, index: int) -> ChoiceReader:
        """A new reader for the choice with this index."""

    def chunker(self, request_id: str) -> Chunker:
        return Chunker(self, request_id)

    def response(self, request_id: str, outputs: list[RequestOutput]) -> Json:
        outputs = list(map(self.shown, outputs))
        answers = ((output, answer) for output in outputs for answer in output.outputs)
        choices = [self.reader(request_id, index).whole(*answer) for index, answer in enumerate(answers)]
        body = self.envelope(request_id, self.response_object, choices)
        return body | {"usage": self.usage(outputs)} | self.heading()

    def shown(self, output: RequestOutput) -> RequestOutput:
        """The output as the client is to see it."""
        return output

    def envelope(self, request_id: str, kind: str, choices: list[Json]) -> Json:
        return {"id": request_id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def heading(self) -> Json:
        """The fields that a response has beside its choices. In a stream, only the first chunk carries them."""
        return {}

    def usage(self, outputs: Iterable[RequestOutput]) -> Json:
        prompt = completion = cached = accepted = rejected = 0
        gaps = len(self.requests[0].prompt.gaps)  # all of a call's prompts have as many
        for output in outputs:
            prompt += len(output.prompt_token_ids) - gaps
            cached += output.num_cached_tokens
            for answer in output.outputs:
                completion += length_of(answer, "token_ids")
                accepted += answer.accepted_drafts
                rejected += answer.rejected_drafts
        drafts = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": rejected}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        } | ({"completion_tokens_details": drafts} if accepted or rejected else {})


def take_effort(fields: Fields) -> str | None:
    """The `reasoning_effort`, if there is one. Any but "none" asks for thinking."""
    return fields.one_of("reasoning_effort", EFFORTS) if "reasoning_effort" in fields.rest else None


def _merge_token_limits(fields: Fields) -> str:
    """Renames `max_completion_tokens` to `max_tokens`. Returns the name that the request used, for errors."""
    if (limit := fields.take("max_completion_tokens", int)) is None:
        return "max_tokens"
    if limit < 1:
        raise fields.error("max_completion_tokens", f"must be at least 1; got {limit}")
    if fields.rest.setdefault("max_tokens", limit) != limit:
        raise fields.error("max_completion_tokens", "and max_tokens differ; send one of them")
    return "max_completion_tokens"


def merge_response_format(fields: Fields) -> str:
    """Turns `response_format` into `structured_outputs`. Returns the name that the request used, for errors."""
    if "response_format" not in fields.rest:
        return "structured_outputs"
    form = _form(fields.inner("response_format"))
    if not fields.rest.get("structured_outputs"):
        fields.rest["structured_outputs"] = form  # {"type": "text"} is empty, and overrides a batch job's form
    elif form:
        raise fields.error("response_format", "and structured_outputs both give the answer's form; send one of them")
    return "response_format" if form else "structured_outputs"


def _form(given: Fields) -> Json:
    kind = given.one_of("type", ("text", "json_object", "json_schema"))
    form: Json = {"json_object": True} if kind == "json_object" else {}
    if kind == "json_schema":
        described = given.inner("json_schema")
        form = {"json": described.require("schema", dict)}
        for label, label_kind in (("name", str), ("description", str), ("strict", bool)):  # it is always strict
            described.take(label, label_kind)
        described.close()
    given.close()
    return form
