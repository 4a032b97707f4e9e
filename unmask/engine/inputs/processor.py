"""Checks a request and sets up its decoders. It changes no engine state, so any thread may call it."""

import secrets
from dataclasses import replace
from itertools import count

from unmask.decoders.base import Decoder, Scheme
from unmask.decoders.hybrid import Hybrid, ReasoningDecoder
from unmask.decoders.prompt import Prompt
from unmask.decoders.read import start_read
from unmask.engine.inputs.prompts import PromptBuilder, PromptInput
from unmask.engine.output.answer import Answer
from unmask.engine.output.reasoned import ReasonedAnswer
from unmask.engine.parent_request import OutputKind, ParentRequest
from unmask.engine.worker.runner import Runner
from unmask.errors import ContextLengthError, ParameterError
from unmask.models.tokenizer import Tokenizer
from unmask.sampler.batch import SampleRequest
from unmask.sampler.params import SamplingParams
from unmask.sampler.random import Stream, random_bits


class InputProcessor:
    def __init__(self, scheme: Scheme, tokenizer: Tokenizer | None, runner: Runner, has_mixins: bool) -> None:
        self.prompts = PromptBuilder(tokenizer, runner.model)
        self._scheme = scheme
        self._tokenizer = tokenizer
        self._runner = runner
        self._has_mixins = has_mixins
        self._ids = count()

    def prepare(
        self,
        prompt: PromptInput,
        params: SamplingParams | None = None,
        request_id: str | None = None,
        report: OutputKind = "final",
    ) -> ParentRequest:
        """A request that is ready for `Engine.add`, or a `ParameterError`."""
        prompt, params = self._agree_on_thinking(self.prompts.plain(prompt), params)
        if prompt.gaps and not self._scheme.infills:
            raise ParameterError(
                "infill", "this model cannot infill: it does not see past a gap. LLaDA, Dream and masked LMs do"
            )
        request_id = f"request-{next(self._ids)}" if request_id is None else request_id
        stop_ids = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_ids |= self._scheme.stop_ids | prompt.turn_end_ids
        seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        answers: list[Answer] = []
        for index, own_seed in enumerate(random_bits(seed, range(params.n), 0, Stream.SAMPLE).tolist()):
            own_id = f"{request_id}/{index}" if index else request_id
            request = SampleRequest(own_id, params, own_seed, stop_ids, list(prompt.token_ids))
            decoder = self._start(request, prompt)
            self._check_fit(decoder)
            if isinstance(decoder, ReasoningDecoder):
                answers.append(ReasonedAnswer(index, decoder, self._tokenizer, report != "final"))
            else:
                answers.append(Answer(index, decoder, self._tokenizer, report != "final", prompt.thought))
        parent = ParentRequest(request_id, prompt, params, answers, report)
        if params.prompt_logprobs is not None:
            parent.prompt_logprobs = [None]
            answers[0].request.reads_prefix_cache = False
        return parent

    def resolve(self, params: SamplingParams | None) -> SamplingParams:
        """The settings that a request would run with."""
        if not isinstance(params, SamplingParams | None):
            raise ParameterError("sampling_params", f"expected SamplingParams; got {type(params).__name__}")
        params = self._scheme.resolve(params or SamplingParams())
        self.prompts.check_vocabulary("stop_token_ids", params.stop_token_ids or ())
        self.prompts.check_vocabulary("canvas_token_ids", params.canvas_token_ids or ())
        if params.stop and self._tokenizer is None:
            raise ParameterError("stop", "stop strings need a tokenizer, and this model has none")
        if params.extra_args and not self._has_mixins:
            raise ParameterError("extra_args", "extra_args is for sampler mixins, and this engine was given none")
        return params

    def _agree_on_thinking(self, prompt: Prompt, given: SamplingParams | None) -> tuple[Prompt, SamplingParams]:
        """A hybrid model's decoder switches thinking on and off. For any other, its chat template does."""
        params = self.resolve(given)
        if isinstance(self._scheme, Hybrid):
            if params.thinking is None and prompt.thinking is not None:
                params = self.resolve(replace(given or SamplingParams(), thinking=prompt.thinking))
            return prompt, params
        if params.thinking is None or params.thinking == prompt.thinking:
            return prompt, params
        if prompt.with_thinking:
            return prompt.with_thinking(params.thinking), params
        if params.thinking or prompt.thought:
            raise ParameterError(
                "thinking", "thinking cannot be honoured: it needs a chat whose template can switch it"
            )
        return prompt, params

    def _start(self, request: SampleRequest, prompt: Prompt) -> Decoder:
        context = self._runner.model.context
        if prompt.template:
            return start_read(self._scheme, request, prompt, prompt.template, context)
        return self._scheme.start(request, prompt, context)

    def _check_fit(self, decoder: Decoder) -> None:
        runner = self._runner
        if decoder.max_length > (slots := runner.num_pages * runner.page_size):
            raise ContextLengthError(
                "max_tokens",
                f"the request can grow to {decoder.max_length} tokens, and the whole KV pool holds {slots}; "
                "lower max_tokens or raise num_pages",
            )
        if decoder.min_rows > runner.max_rows:
            raise ParameterError(
                "block_size",
                f"the request needs {decoder.min_rows} rows in one forward, past max_num_batched_tokens="
                f"{runner.max_rows}; raise that, or lower block_size or the request's length",
            )
