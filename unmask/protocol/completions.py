"""`/v1/completions`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from unmask.decoders.prompt import Prompt
from unmask.engine.inputs.infill import GappedText, drops_space
from unmask.engine.inputs.processor import InputProcessor
from unmask.engine.output.records import RequestOutput
from unmask.errors import ContextLengthError, ParameterError
from unmask.protocol import limits
from unmask.protocol.call import Call, take_effort
from unmask.protocol.choices import ChoiceReader
from unmask.protocol.errors import Json
from unmask.protocol.fields import Fields
from unmask.protocol.logprobs import Entry, TextOffsets, completion_logprobs, echoed, prompt_offsets, sampled

DEFAULT_GAP = 16  # the most tokens between a prompt and its suffix
SUFFIX = f"suffix makes the answer fill a gap of up to max_tokens tokens (by default {DEFAULT_GAP})"


class CompletionCall(Call):
    response_object = chunk_object = "text_completion"

    def __init__(self, fields: Fields, inputs: InputProcessor, model_name: str, defaults: Json) -> None:
        given = fields.texts_or_ids("prompt")
        super().__init__(fields, inputs, model_name)
        suffix, self.echo = fields.take("suffix", str, ""), fields.take("echo", bool, False)
        fields.refuse_unless("add_special_tokens", True)
        if (effort := take_effort(fields)) and inputs.scheme.thinks_in_blocks:  # others think only through a template
            fields.rest.setdefault("thinking", effort != "none")
        self._prompt_only = self.echo and fields.rest.get("max_tokens") == 0
        if self._prompt_only:
            fields.rest["max_tokens"] = 1  # the engine writes a token, which `shown` drops
        self._read_settings(fields, defaults)
        limits.at_most("prompt", len(given) * self.params.n, limits.MAX_ANSWERS, "answers (prompts times n)")
        if self.echo:
            self._ask_for_echo(suffix)
        unbuilt = (self._gapped(prompt, suffix) if suffix else inputs.prompts.plain(prompt) for prompt in given)
        prompts = limits.affordable("prompt", unbuilt, self.params)
        if suffix:  # The gap holds the limits now. As offline, it is filled to its length.
            self.params, self._own_limit = self.params.having(max_tokens=None, min_tokens=None, ignore_eos=True), None
        self._prepare(prompts)

    def reader(self, request_id: str, index: int) -> ChoiceReader:
        return _Reader(self, index)

    def shown(self, output: RequestOutput) -> RequestOutput:
        gap = len(self.requests[0].prompt.gaps)
        if not (gap or self._prompt_only):
            return output
        answers = list(map(replace, output.outputs))
        for answer in answers:
            if self._prompt_only:
                answer.text, answer.token_ids, answer.logprobs = "", [], []
                answer.reasoning = answer.trajectory = None
                answer.finish_reason = answer.finish_reason and "length"
            elif answer.finish_reason == "length" and len(answer.token_ids) < gap:
                answer.finish_reason = "stop"  # the gap was found to be shorter than `max_tokens`
        return replace(output, outputs=answers)

    def _ask_for_echo(self, suffix: str) -> None:
        if suffix or self.inputs.tokenizer is None:
            raise ParameterError("echo", "echo needs a model with a tokenizer, and cannot be combined with suffix")
        if (top := self.params.logprobs) is None:
            return
        if "prompt_logprobs" not in self.inputs.scheme.settings:
            message = "echo with logprobs scores the prompt, which only autoregressive models can do"
            raise ParameterError("echo", message)
        self.params = self.params.having(prompt_logprobs=max(top, self.params.prompt_logprobs or 0))

    def _gapped(self, prompt: Any, suffix: str) -> Prompt:
        inputs, params = self.inputs, self.params
        if params.structured_outputs:
            raise ParameterError("suffix", f"{SUFFIX}, so it cannot be given a form")
        if not inputs.scheme.infills:
            raise ParameterError(
                "suffix",
                f"{SUFFIX}, which needs a model that sees past a gap: LLaDA, Dream or a masked LM. With this one, "
                "leave suffix out, and ask for the missing text in the prompt",
            )
        if not isinstance(prompt, str):
            raise ParameterError("prompt", "with suffix, a prompt is a string")
        shortest, longest = params.min_tokens or 1, params.max_tokens or DEFAULT_GAP
        if shortest > longest:
            raise ParameterError("min_tokens", f"min_tokens must be at most max_tokens, {longest}; got {shortest}")
        if shortest < longest and params.return_trajectory:
            message = (
                "return_trajectory cannot replay the search for a gap's length; set min_tokens equal to max_tokens"
            )
            raise ParameterError("return_trajectory", message)
        try:
            widest = GappedText([prompt, suffix], [longest]).prompt(inputs.prompts, inputs.scheme.mask_id, prompt)
        except ContextLengthError as error:
            raise ContextLengthError(error.param, f"{error}. {SUFFIX}, so lower max_tokens or send less text") from None
        return replace(widest, shortest_gap=shortest)


class _Reader(ChoiceReader):
    def __init__(self, call: CompletionCall, index: int) -> None:
        super().__init__(call, index)
        self._prompt = prompt = call.requests[index // call.params.n].prompt
        self._echo = call.echo  # until a choice has carried it
        self._trims = bool(prompt.gaps) and drops_space(prompt.text or "", call.inputs.prompts.tokenizer)
        self._offsets = None
        if call.inputs.tokenizer and call.params.logprobs is not None:
            self._offsets = TextOffsets(call.inputs.tokenizer, call.params.skip_special_tokens)
        self._shift = 0  # where the answer starts in the choice's text, after any echo

    def choice(
        self, output: RequestOutput, thought: str, text: str, scored: Sequence[Entry], ending: str | None
    ) -> Json | None:
        if self._trims and text:
            self._shift -= text.startswith(" ")
            text, self._trims = text.removeprefix(" "), False
        if self._echo:
            echo = echoed(self._prompt, self.call.inputs.prompts.tokenizer)
            text, self._shift = echo + text, len(echo)
        logprobs = None if self.call.params.logprobs is None else self._logprobs(output, scored)
        self._echo = False
        if not (text or thought or ending or (logprobs and logprobs["tokens"])):
            return None
        choice = {"index": self.index, "text": text, "logprobs": logprobs, "finish_reason": ending}
        return choice | {"reasoning": thought} if thought else choice

    def nothing(self) -> Json:
        return {"index": self.index, "text": "", "logprobs": None, "finish_reason": None}

    def opening(self, output: RequestOutput) -> Json:
        ids = {"prompt_token_ids": output.prompt_token_ids} if self.call.return_token_ids else {}
        return super().opening(output) | ids

    def _logprobs(self, output: RequestOutput, scored: Sequence[Entry]) -> Json:
        """The log-probabilities of the new tokens, after those of the prompt if it is being echoed."""
        tokens = [sampled(entry).decoded_token or "" for entry in scored]
        own = self._offsets.add(next(iter(entry)) for entry in scored) if self._offsets else [0] * len(scored)
        offsets = [max(offset + self._shift, 0) for offset in own]
        if not self._echo:
            return completion_logprobs(tokens, scored, offsets)
        tokenizer = self.call.inputs.prompts.tokenizer
        return completion_logprobs(
            [tokenizer.piece(token, False) for token in self._prompt.token_ids] + tokens,
            [*(output.prompt_logprobs or ()), *scored],
            prompt_offsets(self._prompt, tokenizer) + offsets,
        )
