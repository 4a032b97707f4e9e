"""Checks a request and sets up its decoders. It changes no engine state, so any thread may call it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

from unmask.config.engine import EngineConfig
from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Decoder, Scheme
from unmask.decoders.bidirectional import Bidirectional
from unmask.decoders.hybrid import Hybrid, thinks
from unmask.decoders.likelihood import Likelihood
from unmask.decoders.prompt import Prompt
from unmask.decoders.read import start_read
from unmask.decoders.settings import Conflict
from unmask.engine.inputs.checks import Checks, RequestDefaults, Resolution, blaming_defaults, checked_params
from unmask.engine.inputs.prompts import PromptBuilder, PromptInput
from unmask.engine.inputs.seeds import Seeds
from unmask.engine.request import OutputKind, ParentRequest
from unmask.engine.worker.runner import Runner
from unmask.errors import ContextLengthError, ParameterError
from unmask.models.tokenizer import Tokenizer
from unmask.sampler.batch import SampleRequest
from unmask.sampler.grammar.bans import TokenBans
from unmask.sampler.grammar.compiler import GrammarCompiler
from unmask.sampler.grammar.constraint import Constraint
from unmask.sampler.grammar.parser import Framing
from unmask.sampler.processors.bad_words import BadWords
from unmask.sampler.random import Stream, random_bits
from unmask.scheduler.request import Request, pair

SCORING_SETTINGS = ("seed", "block_size", "cfg_scale", "mode", "cache_salt")  # all that a likelihood depends on
# The settings that can make a request too large for the engine. A default among them is dropped in this order.
SIZES = ("max_open_blocks", "block_size_weights", "block_size", "mode", "max_tokens")


@dataclass(frozen=True, slots=True)
class ResolvedRequest:
    """A prompt, and its settings with every default filled in and checked."""

    prompt: Prompt
    params: SamplingParams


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
        self._runner = runner
        plugins, processors = bool(config.sampler_mixins or config.logits_processors), runner.head.processors
        self._checks = Checks(scheme, self.prompts, self.grammars, processors, tokenizer is not None, plugins)
        self._ids = count()
        self._seeds = Seeds(config.seed)
        self._defaults = defaults
        with blaming_defaults():  # the checks that need the vocabulary
            params = self._resolve(defaults.params, None, use_defaults=False).params
            BadWords.spell(params.bad_words, self.prompts.encode)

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
        return self.start(self.resolve_request(self.prompts.plain(prompt), params), request_id, report)

    def resolve(self, params: SamplingParams | None, prompt: Prompt | None = None) -> SamplingParams:
        """The settings with their defaults, to check or show them. An open-ended chat has no `max_tokens` yet."""
        resolution = self._resolve(params, prompt)
        if prompt and self._is_open_ended(prompt):
            return replace(resolution.params, max_tokens=resolution.asked.max_tokens)
        return resolution.params

    def resolve_request(
        self, prompt: Prompt, params: SamplingParams | None, *, fill_up_to: int | None = None, use_defaults: bool = True
    ) -> ResolvedRequest:
        """Fills in the request's defaults and checks its settings, ready for `start`.

        With `fill_up_to`, an answer for which nobody sets `max_tokens` may take all the room there is, up to that many
        tokens. Without `use_defaults`, `override_generation_config` is left out.
        """
        resolution = self._resolve(params, prompt, use_defaults)
        if not isinstance(self._scheme, Hybrid):  # its decoder switches thinking; any other model's template does
            prompt = self._with_thinking(prompt, resolution)
        if prompt.gaps and not self._scheme.infills:
            message = "this model cannot infill: it does not see past a gap. LLaDA, Dream and masked LMs do"
            raise ParameterError("infill", message)
        if self._is_open_ended(prompt) or (fill_up_to and resolution.params.max_tokens is None):
            most = fill_up_to or self.max_model_len
            resolution.leave_length_to(lambda params: min(self._longest_answer(prompt, params), most))
        resolution.require(lambda each: self._checks.answer(each.params, prompt))
        resolution.require(lambda each: self._oversized_defaults(each, prompt))
        return ResolvedRequest(prompt, resolution.params)

    def start(
        self, resolved: ResolvedRequest, request_id: str | None = None, report: OutputKind = "final"
    ) -> ParentRequest:
        """Sets up a decoder for each answer. It refuses a request that is too large for the engine."""
        prompt, params = resolved.prompt, resolved.params
        request_id = f"request-{next(self._ids)}" if request_id is None else request_id
        stop_ids = self._checks.stop_ids(params, prompt)
        seed = self._seeds.of(prompt.token_ids, params)
        grammar = self._checks.grammar(params)
        bad_words = BadWords.spell(params.bad_words, self.prompts.encode)
        bans = None
        if grammar and (bad_words or params.allowed_token_ids):
            bans = TokenBans(grammar.vocabulary, params.allowed_token_ids, bad_words, stop_ids)
        children = []
        for index, own_seed in enumerate(random_bits(seed, range(params.n), 0, Stream.SAMPLE).tolist()):
            own_id = f"{request_id}/{index}" if index else request_id
            request = SampleRequest(own_id, params, own_seed, stop_ids, list(prompt.token_ids))
            if grammar:
                request.constraint = Constraint(grammar, self._framing(request, prompt), params.logprobs is None, bans)
            request.bad_words = bad_words
            decoder = self._decoder(request, prompt)
            children.append((decoder, self.to_schedule(decoder)))
        return ParentRequest(request_id, prompt, params, children, report)

    def likelihood(self, prompt: PromptInput, continuation: PromptInput, params: SamplingParams | None) -> Likelihood:
        """Work for `scoring.score`, or a `ParameterError`. A text continuation is tokenized on its own."""
        resolved = self._resolve(params, None, use_defaults=False).params
        whole = isinstance(self._scheme, Bidirectional)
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
        """Makes the scheduler's request for a decoder. It refuses one that is too large ever to run."""
        self._check_fit(decoder)
        request = Request(decoder.request.id, decoder.plan, decoder.request.params.cache_salt, decoder.max_length)
        if decoder.unconditional:
            self._check_pair_fits(decoder.max_length)
            pair(request, decoder.unconditional)
        return request

    def _resolve(self, params: SamplingParams | None, prompt: Prompt | None, use_defaults: bool = True) -> Resolution:
        given = checked_params(params)
        if prompt and isinstance(self._scheme, Hybrid) and self._scheme.defaults.thinking is None:
            given = given.over(SamplingParams(thinking=prompt.thinking))  # the chat's `enable_thinking`
        resolution = Resolution(given, self._defaults.under(given, prompt) if use_defaults else {}, self._scheme)
        resolution.require(self._checks.settings)
        return resolution

    def _with_thinking(self, prompt: Prompt, resolution: Resolution) -> Prompt:
        """The chat, rendered again if the settings switch its thinking."""
        resolution.require(lambda each: self._checks.thinking(each.params, prompt))
        thinking = resolution.params.thinking
        if prompt.with_thinking and thinking is not None and thinking != prompt.thinking:
            return prompt.with_thinking(thinking)
        return prompt

    def _oversized_defaults(self, resolution: Resolution, prompt: Prompt) -> Iterator[Conflict]:
        """A conflict if the request is too large and a default may be why. Otherwise it is for `start` to refuse."""
        sizes = (*SIZES, "thinking") if isinstance(self._scheme, Hybrid) else SIZES
        if resolution.defaults.keys().isdisjoint((*sizes, "cfg_scale")):
            return
        try:
            self.to_schedule(self._sample_decoder(prompt, resolution.params))
        except ParameterError as error:
            if not resolution.defaults.keys().isdisjoint(causes := (error.param, *sizes)):
                yield Conflict(error, causes)

    def _framing(self, request: SampleRequest, prompt: Prompt) -> Framing:
        """What a grammar must allow around the answer itself: a thought before it, and a stop token after it."""
        if prompt.gaps or prompt.template:
            raise ParameterError("structured_outputs", "structured_outputs needs an answer in one piece, not in gaps")
        if not request.stop_ids:
            raise ParameterError("structured_outputs", "structured_outputs needs a stop token; set stop_token_ids")
        tags = None if isinstance(self._scheme, Hybrid) and thinks(request.params) else prompt.thought
        stop_id = min(prompt.turn_end_ids or self._scheme.stop_ids or request.stop_ids)
        stop_ids = frozenset(token for token in request.stop_ids if 0 <= token < self._runner.model.vocab_size)
        return Framing(stop_ids, stop_id, tags, request.params.skip_special_tokens, prompt.call_tags)

    def _is_open_ended(self, prompt: Prompt) -> bool:
        return self._scheme.open_ended_chats and prompt.is_chat and not prompt.template

    def _longest_answer(self, prompt: Prompt, params: SamplingParams) -> int:
        """The largest `max_tokens` that the context and the KV pool allow, and at least 1."""
        if self.max_request_len == self.max_model_len:  # every decoder stops at the context's end
            return self.max_model_len - len(prompt.token_ids)
        shortest = self._sample_decoder(prompt, replace(params, max_tokens=1))
        return max(shortest.max_tokens_within(self.max_request_len), 1)

    def _sample_decoder(self, prompt: Prompt, params: SamplingParams) -> Decoder:
        """A decoder that never runs. It only tells how large the request gets."""
        return self._decoder(SampleRequest("", params, 0, frozenset(), list(prompt.token_ids)), prompt)

    def _decoder(self, request: SampleRequest, prompt: Prompt) -> Decoder:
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
