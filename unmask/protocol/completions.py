"""`/v1/completions`."""

from dataclasses import dataclass, replace
from typing import Any

from unmask.config.sampling import SamplingParams
from unmask.decoders.prompt import Prompt
from unmask.engine.engine import Engine
from unmask.engine.inputs.infill import GappedText
from unmask.engine.output.logs import length_of, tail
from unmask.engine.output.records import CompletionOutput, RequestOutput
from unmask.errors import ContextLengthError, ParameterError
from unmask.models.tokenizer import Tokenizer
from unmask.protocol import limits
from unmask.protocol.call import Call, ChoiceReader
from unmask.protocol.common import (
    check_context,
    known_as,
    merge_response_format,
    merge_token_limits,
    take_effort,
    take_streaming,
)
from unmask.protocol.errors import Json
from unmask.protocol.fields import Fields
from unmask.protocol.logprobs import Entry, TextOffsets, completion_logprobs, echoed, prompt_offsets, sampled

DEFAULT_GAP = 16  # the most tokens between a prompt and its suffix
SUFFIX = f"suffix makes the answer fill a gap of up to max_tokens tokens (by default {DEFAULT_GAP})"


@dataclass(frozen=True, kw_only=True)
class CompletionCall(Call):
    tokenizer: Tokenizer | None
    echo: bool
    prompt_only: bool  # `echo` with a `max_tokens` of 0: the engine writes a token, which is dropped

    response_object = chunk_object = "text_completion"

    def reader(self, request_id: str, index: int) -> ChoiceReader:
        return _Reader(self, self.prompts[index // self.params.n])

    def opening(self, output: RequestOutput) -> Json:
        ids = {"prompt_token_ids": output.prompt_token_ids} if self.return_token_ids else {}
        return super().opening(output) | ids

    def tokens(self, answer: CompletionOutput, start: int) -> Json:
        return super().tokens(replace(answer, token_ids=[], trajectory=None) if self.prompt_only else answer, start)

    def completion_tokens(self, output: RequestOutput) -> int:
        return 0 if self.prompt_only else super().completion_tokens(output)


def parse_completion(fields: Fields, engine: Engine, model_name: str, defaults: Json) -> CompletionCall:
    inputs, return_token_ids = fields.texts_or_ids("prompt"), fields.take("return_token_ids", bool, False)
    stream, stream_options = take_streaming(fields)
    suffix, echo = fields.take("suffix", str, ""), fields.take("echo", bool, False)
    fields.refuse_unless("add_special_tokens", True)
    if (effort := take_effort(fields)) and engine.scheme.thinks_in_blocks:  # others think only through a template
        fields.rest.setdefault("thinking", effort != "none")
    limit_name = merge_token_limits(fields)
    if prompt_only := echo and fields.rest.get("max_tokens") == 0:
        fields.rest["max_tokens"] = 1
    with known_as(form_name := merge_response_format(fields)):
        asked = params = fields.sampling_params(defaults)
    limits.at_most("prompt", len(inputs) * params.n, limits.MAX_ANSWERS, "answers (prompts times n)")
    if echo:
        params = _echoing(params, engine, suffix)
    if suffix and params.structured_outputs:
        raise ParameterError("suffix", f"{SUFFIX}, so it cannot be given a form")
    if suffix:
        prompts = limits.affordable("prompt", (_gapped(prompt, suffix, params, engine) for prompt in inputs), params)
        # As offline, a gap is filled to its length.
        params = replace(params, max_tokens=None, min_tokens=None, ignore_eos=True)
    else:
        prompts = limits.affordable("prompt", map(engine.input_processor.prompts.plain, inputs), params)
    with known_as(form_name):
        requests = [engine.input_processor.resolve_request(prompt, params) for prompt in prompts]
    if not suffix:
        check_context(limit_name, fields.rest.get("max_tokens"), prompts, engine.input_processor.max_model_len)
    limits.check_logprobs(prompts, requests[0].params)
    return CompletionCall(
        model=model_name,
        prompts=prompts,
        params=params,
        requests=requests,
        stream=stream,
        stream_options=stream_options,
        lists_prompt_logprobs=asked.prompt_logprobs is not None,
        return_token_ids=return_token_ids,
        tokenizer=engine.tokenizer,
        echo=echo,
        prompt_only=prompt_only,
    )


def _echoing(params: SamplingParams, engine: Engine, suffix: str) -> SamplingParams:
    if suffix or engine.tokenizer is None:
        raise ParameterError("echo", "echo needs a model with a tokenizer, and cannot be combined with suffix")
    if params.logprobs is None:
        return params
    if "prompt_logprobs" not in engine.scheme.settings:
        raise ParameterError("echo", "echo with logprobs scores the prompt, which only autoregressive models can do")
    return replace(params, prompt_logprobs=max(params.logprobs, params.prompt_logprobs or 0))


def _gapped(prompt: Any, suffix: str, params: SamplingParams, engine: Engine) -> Prompt:
    if not engine.scheme.infills:
        raise ParameterError(
            "suffix",
            f"{SUFFIX}, which needs a model that sees past a gap: LLaDA, Dream or a masked LM. With this one, leave "
            "suffix out, and ask for the missing text in the prompt",
        )
    if not isinstance(prompt, str):
        raise ParameterError("prompt", "with suffix, a prompt is a string")
    shortest, longest = params.min_tokens or 1, params.max_tokens or DEFAULT_GAP
    if shortest > longest:
        raise ParameterError("min_tokens", f"min_tokens must be at most max_tokens, {longest}; got {shortest}")
    if shortest < longest and params.return_trajectory:
        message = "return_trajectory cannot replay the search for a gap's length; set min_tokens equal to max_tokens"
        raise ParameterError("return_trajectory", message)
    gapped = GappedText([prompt, suffix], [longest])
    inputs = engine.input_processor
    try:
        widest = gapped.prompt(inputs.prompts, engine.scheme.mask_id, inputs.max_model_len, prompt)
    except ContextLengthError as error:
        message = f"{error}. {SUFFIX}, so lower max_tokens or send less text"
        raise ContextLengthError(error.param, message) from None
    return replace(widest, shortest_gap=shortest)


class _Reader(ChoiceReader):
    def __init__(self, call: CompletionCall, prompt: Prompt) -> None:
        self._call = call
        self._prompt = prompt
        self._echo = call.echo
        # A space before a gap is left to the gap's first token, and the client already has it.
        self._trims = bool(prompt.gaps) and not (prompt.text or "")[-1:].strip()
        self._characters = self._thought = self._tokens = 0
        self._offsets = None
        if call.tokenizer and call.params.logprobs is not None:
            self._offsets = TextOffsets(call.tokenizer, call.params.skip_special_tokens)
        self._shift = 0  # where the answer starts in the choice's text, after any echo

    def read(self, output: RequestOutput, answer: CompletionOutput) -> Json | None:
        call, prompt = self._call, self._prompt
        if call.prompt_only:
            ending = answer.finish_reason and "length"
            answer = replace(answer, text="", reasoning=None, logprobs=[], finish_reason=ending)
        if answer.finish_reason == "length" and length_of(answer, "token_ids") < len(prompt.gaps):
            answer = replace(answer, finish_reason="stop")  # the gap was found to be shorter than `max_tokens`
        thought, text = tail(answer, "reasoning", self._thought), tail(answer, "text", self._characters)
        scored = tail(answer, "logprobs", self._tokens)
        self._thought += len(thought)
        self._characters += len(text)
        self._tokens += len(scored)
        if self._trims and text:
            self._shift -= text.startswith(" ")
            text, self._trims = text.removeprefix(" "), False
        tokens = [sampled(entry).decoded_token or "" for entry in scored]
        entries: list[Entry | None] = [*scored]
        offsets: list[int] = []
        if self._echo and call.tokenizer:
            echo = echoed(prompt, call.tokenizer)
            text, self._shift, self._echo = echo + text, len(echo), False
            if call.params.logprobs is not None:
                tokens[:0] = [call.tokenizer.piece(token, False) for token in prompt.token_ids]
                entries[:0] = output.prompt_logprobs or []
                offsets = prompt_offsets(prompt, call.tokenizer)
        if not (text or thought or entries or answer.finish_reason):
            return None
        own = self._offsets.add(next(iter(entry)) for entry in scored) if self._offsets else [0] * len(scored)
        offsets += [max(offset + self._shift, 0) for offset in own]
        logprobs = None if call.params.logprobs is None else completion_logprobs(tokens, entries, offsets)
        choice = {"text": text, "logprobs": logprobs, "finish_reason": answer.finish_reason}
        return choice | {"reasoning": thought} if thought else choice

    def nothing(self) -> Json:
        return {"text": "", "logprobs": None, "finish_reason": None}
