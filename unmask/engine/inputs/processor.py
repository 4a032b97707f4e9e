"""Checks a request and sets up its decoders. It changes no engine state, so any thread may call it."""

from dataclasses import replace
from itertools import count

from unmask.config.engine import EngineConfig
from unmask.config.sampling import SETTINGS, SamplingParams
from unmask.config.structured import StructuredOutputsParams
from unmask.decoders.base import Decoder, Scheme
from unmask.decoders.bidirectional import Bidirectional
from unmask.decoders.hybrid import Hybrid, thinks
from unmask.decoders.likelihood import Likelihood
from unmask.decoders.prompt import Prompt
from unmask.decoders.read import start_read
from unmask.engine.inputs.controls import bad_words_of, check_controls
from unmask.engine.inputs.defaults import RequestDefaults, checked_params
from unmask.engine.inputs.prompts import PromptBuilder, PromptInput
from unmask.engine.inputs.seeds import Seeds
from unmask.engine.request import OutputKind, ParentRequest
from unmask.engine.worker.runner import Runner
from unmask.errors import ContextLengthError, ParameterError
from unmask.models.tokenizer import Tokenizer
from unmask.sampler.batch import SampleRequest
from unmask.sampler.grammar.compiler import Grammar, GrammarCompiler
from unmask.sampler.grammar.constraint import Constraint
from unmask.sampler.grammar.parser import Framing
from unmask.sampler.random import Stream, random_bits
from unmask.scheduler.request import Request, pair

SCORING_SETTINGS = ("seed", "block_size", "cfg_scale", "mode", "cache_salt")


class InputProcessor:
    def __init__(
        self,
        scheme: Scheme,
        tokenizer: Tokenizer | None,
        runner: Runner,
        config: EngineConfig,
        defaults: RequestDefaults,
    ) -> None:
        self.prompts = PromptBuilder(tokenizer, runner.model)
        self.grammars = GrammarCompiler(tokenizer, runner.model.vocab_size, scheme.stop_ids | {scheme.mask_id})
        self._scheme = scheme
        self._tokenizer = tokenizer
        self._runner = runner
        self._has_plugins = bool(config.sampler_mixins or config.logits_processors)
        self._ids = count()
        self._seeds = Seeds(config.seed)
        self._defaults = defaults
        defaults.check(self._resolve)

    @property
    def max_model_len(self) -> int:
        """The model's context, in tokens."""
        return self._runner.model.context

    @property
    def max_request_len(self) -> int:
        """The most tokens that one request can hold: the context, or the whole KV pool if that is smaller."""
        return min(self.max_model_len, self._runner.num_pages * self._runner.page_size)

    def prepare(
        self,
        prompt: PromptInput,
        params: SamplingParams | None = None,
        request_id: str | None = None,
        report: OutputKind = "final",
    ) -> ParentRequest:
        """A request that is ready for `Engine.add`, or a `ParameterError`."""
        plain = self.prompts.plain(prompt)
        return self._defaults.apply(lambda own: self.prepare_as_given(plain, own, request_id, report), params, plain)

    def prepare_as_given(
        self, prompt: Prompt, params: SamplingParams, request_id: str | None = None, report: OutputKind = "final"
    ) -> ParentRequest:
        """The same, without `override_generation_config`."""
        prompt, params = self._agree_on_thinking(prompt, params)
        if prompt.gaps and not self._scheme.infills:
            raise ParameterError(
                "infill", "this model cannot infill: it does not see past a gap. LLaDA, Dream and masked LMs do"
            )
        if params.max_tokens is None and self._is_open_ended(prompt):
            params = replace(params, max_tokens=self._longest_answer(prompt, params))
        request_id = f"request-{next(self._ids)}" if request_id is None else request_id
        stop_ids = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_ids |= self._scheme.stop_ids | prompt.turn_end_ids
        seed = self._seeds.of(prompt.token_ids, params)
        grammar = self._grammar(params)
        bad_words = bad_words_of(params, self.prompts)
        check_controls(params, bad_words, stop_ids, self._scheme.mask_id)
        children = []
        for index, own_seed in enumerate(random_bits(seed, range(params.n), 0, Stream.SAMPLE).tolist()):
            own_id = f"{request_id}/{index}" if index else request_id
            request = SampleRequest(own_id, params, own_seed, stop_ids, list(prompt.token_ids))
            if grammar:
                request.constraint = Constraint(grammar, self._framing(request, prompt), params.logprobs is None)
            request.bad_words = bad_words
            decoder = self._start(request, prompt)
            children.append((decoder, self.to_schedule(decoder)))
        return ParentRequest(request_id, prompt, params, children, report)

    def likelihood(self, prompt: PromptInput, continuation: PromptInput, params: SamplingParams | None) -> Likelihood:
        """Work for `scoring.score`, or a `ParameterError`. A text continuation is tokenized on its own."""
        resolved, whole = self._resolve(checked_params(params)), isinstance(self._scheme, Bidirectional)
        for name in params.given() if params else ():
            if name not in SCORING_SETTINGS or (name == "block_size" and whole):
                raise ParameterError(name, f"{name} cannot be honoured: it plays no part in this model's score")
        if isinstance(continuation, str):
            continuation = self.prompts.encode(continuation, add_special_tokens=False, continues=True)
        if not isinstance(continuation, list | tuple) or not continuation:
            raise ParameterError("continuations", "a continuation is a text or a list of at least one token id")
        before = self.prompts.plain(prompt).token_ids
        tokens = self.prompts.checked([*before, *continuation], room=0)
        limits = self.max_model_len, self._runner.max_rows
        likelihood = Likelihood(self._scheme, resolved, before, tokens[len(before) :], *limits)
        for rows in likelihood.largest():
            self.to_schedule(rows)
        return likelihood

    def to_schedule(self, decoder: Decoder) -> Request:
        """The scheduler's request for a decoder, if it can ever run."""
        self._check_fit(decoder)
        request = Request(decoder.request.id, decoder.plan, decoder.request.params.cache_salt, decoder.max_length)
        if decoder.unconditional:
            self._check_pair_fits(decoder.max_length)
            pair(request, decoder.unconditional)
        return request

    def longest_answer(self, prompt: Prompt, params: SamplingParams | None = None) -> int:
        """The largest `max_tokens` that the context and the KV pool allow, and at least 1."""
        return self._defaults.apply(
            lambda own: self._longest_answer(*self._agree_on_thinking(prompt, own)), params, prompt
        )

    def resolve(self, params: SamplingParams | None, prompt: Prompt | None = None) -> SamplingParams:
        """The settings that a request would run with. An open-ended chat gets no default for `max_tokens`."""
        return self._defaults.apply(lambda own: self._resolve(own, prompt), params, prompt)

    def _resolve(self, given: SamplingParams, prompt: Prompt | None = None) -> SamplingParams:
        params = self._scheme.resolve(given)
        if prompt and given.max_tokens is None and self._is_open_ended(prompt):
            params = replace(params, max_tokens=None)
        for name in ("stop_token_ids", "canvas_token_ids", "allowed_token_ids", "logit_bias"):
            self.prompts.check_vocabulary(name, getattr(params, name) or ())
        if params.stop and self._tokenizer is None:
            raise ParameterError("stop", "stop strings need a tokenizer, and this model has none")
        if params.bad_words and self._tokenizer is None:
            raise ParameterError("bad_words", "bad_words need a tokenizer, and this model has none")
        if params.extra_args and not self._has_plugins:
            message = "extra_args is for sampler mixins and logits processors, and this engine was given none"
            raise ParameterError("extra_args", message)
        for processor in self._runner.head.processors:
            try:
                processor.validate_params(params)
            except ParameterError:
                raise
            except Exception as error:  # users' code, which may trip over a bad value in any way
                message = f"the logits processor {type(processor).__name__} refused the request: {error}"
                raise ParameterError("extra_args", message) from error
        self._grammar(params)
        return params

    def _grammar(self, params: SamplingParams) -> Grammar | None:
        if not isinstance(params.structured_outputs, StructuredOutputsParams):
            return None
        for name, spec in SETTINGS.items():
            if spec.not_with == "grammar" and getattr(params, name):
                raise ParameterError(name, f"{name} cannot be honoured with structured_outputs, which decides the text")
        grammar = self.grammars.compile(params.structured_outputs)
        if any(grammar.vocabulary.texts[token] for token in params.stop_token_ids or ()):
            message = (
                "with structured_outputs, stop_token_ids may hold only special tokens: the answer may need the rest"
            )
            raise ParameterError("stop_token_ids", message)
        return grammar

    def _framing(self, request: SampleRequest, prompt: Prompt) -> Framing:
        if prompt.gaps or prompt.template:
            raise ParameterError("structured_outputs", "structured_outputs needs an answer in one piece, not in gaps")
        if not request.stop_ids:
            raise ParameterError("structured_outputs", "structured_outputs needs a stop token; set stop_token_ids")
        tags = None if isinstance(self._scheme, Hybrid) and thinks(request.params) else prompt.thought
        stop_id = min(prompt.turn_end_ids or self._scheme.stop_ids or request.stop_ids)
        stop_ids = frozenset(token for token in request.stop_ids if 0 <= token < self._runner.model.vocab_size)
        return Framing(stop_ids, stop_id, tags, request.params.skip_special_tokens, prompt.call_tags)

    def _agree_on_thinking(self, prompt: Prompt, given: SamplingParams) -> tuple[Prompt, SamplingParams]:
        """A hybrid model's decoder switches thinking on and off. For any other, its chat template does."""
        params = self._resolve(given, prompt)
        if isinstance(self._scheme, Hybrid):
            if params.thinking is None and prompt.thinking is not None:
                params = self._resolve(replace(given, thinking=prompt.thinking))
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

    def _is_open_ended(self, prompt: Prompt) -> bool:
        return self._scheme.open_ended_chats and prompt.is_chat and not prompt.template

    def _longest_answer(self, prompt: Prompt, params: SamplingParams) -> int:
        if self.max_request_len == self.max_model_len:  # every decoder stops at the context's end
            return self.max_model_len - len(prompt.token_ids)
        shortest = SampleRequest("", replace(params, max_tokens=1), 0, frozenset(), list(prompt.token_ids))
        return max(self._start(shortest, prompt).max_tokens_within(self.max_request_len), 1)

    def _start(self, request: SampleRequest, prompt: Prompt) -> Decoder:
        context = self.max_model_len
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

    def _check_pair_fits(self, length: int) -> None:
        runner = self._runner
        for option, needed, limit in (
            ("max_num_seqs", 2, runner.max_requests),
            ("max_num_batched_tokens", 2 * length, runner.max_rows),
            ("num_pages", 2 * -(-length // runner.page_size), runner.num_pages),
        ):
            if needed > limit:
                message = f"guidance runs two sequences at once, which needs {option}={needed}; the engine has {limit}"
                raise ParameterError("cfg_scale", message)
