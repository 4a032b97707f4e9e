"""Checks a request and sets up its decoders. It changes no engine state, so any thread may call it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import TypeVar

from unmask.config.engine import EngineConfig, blaming_defaults
from unmask.config.sampling import SCORING_SETTINGS, SETTINGS, SamplingParams
from unmask.decoders.base import Decoder, Scheme
from unmask.decoders.bidirectional import Bidirectional
from unmask.decoders.hybrid import thinks
from unmask.decoders.likelihood import Likelihood
from unmask.decoders.prompt import Prompt
from unmask.decoders.read import start_read
from unmask.decoders.settings import Conflict
from unmask.engine.inputs.checks import Checks, checked_params
from unmask.engine.inputs.defaults import Layers, RequestDefaults, Values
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
from unmask.scheduler.request import Request, pair

T = TypeVar("T")
# A default among these is dropped from a request that is too large. `max_tokens` is declared first, and goes last.
SIZES = tuple(name for name, spec in reversed(SETTINGS.items()) if spec.sizes)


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
            params = self.resolve(defaults.params, use_defaults=False)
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

    def resolve(
        self, params: SamplingParams | None, prompt: Prompt | None = None, *, use_defaults: bool = True
    ) -> SamplingParams:
        """The settings with their defaults, to check or show them. An open-ended chat has no `max_tokens` yet."""
        layers = self._with_defaults(params, prompt, use_defaults, lambda layers: layers)
        if prompt and self._is_open_ended(prompt):
            return layers.params.having(max_tokens=layers.asked.max_tokens)
        return layers.params

    def resolve_request(
        self, prompt: Prompt, params: SamplingParams | None, *, fill_up_to: int | None = None, use_defaults: bool = True
    ) -> ResolvedRequest:
        """Fills in the request's defaults and checks its settings, ready for `start`.

        With `fill_up_to`, an answer for which nobody sets `max_tokens` may take all the room there is, up to that many
        tokens. Without `use_defaults`, `override_generation_config` is left out.
        """
        return self._with_defaults(params, prompt, use_defaults, partial(self._for_prompt, prompt, fill_up_to))

    def start(
        self, resolved: ResolvedRequest, request_id: str | None = None, report: OutputKind = "final"
    ) -> ParentRequest:
        """Sets up a decoder for each answer. It refuses a request that is too large for the engine."""
        prompt, params = resolved.prompt, resolved.params
        request_id = f"request-{next(self._ids)}" if request_id is None else request_id
        stop_ids = self._checks.stop_ids(params, prompt)
        grammar = self._checks.grammar(params)
        bad_words = BadWords.spell(params.bad_words, self.prompts.encode)
        bans = None
        if grammar and (bad_words or params.allowed_token_ids):
            bans = TokenBans(grammar.vocabulary, params.allowed_token_ids, bad_words, stop_ids)
        children = []
        for index, own_seed in enumerate(self._seeds.of_answers(prompt.token_ids, params)):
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
        resolved = self.resolve(params, use_defaults=False)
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

    def _with_defaults(
        self,
        params: SamplingParams | None,
        prompt: Prompt | None,
        use_defaults: bool,
        finish: Callable[[Layers], T | Conflict],
    ) -> T:
        """Fills in the defaults, checks what does not depend on the prompt, and leaves the rest to `finish`."""
        given = checked_params(params).set_fields()
        scheme = self._scheme
        if prompt and prompt.thinking is not None and scheme.thinks_in_blocks and scheme.defaults.thinking is None:
            given.setdefault("thinking", prompt.thinking)  # the chat's `enable_thinking`
        defaults = self._defaults.under(given, prompt) if use_defaults else {}
        return self._defaults.apply(
            given, defaults, lambda layers: next(self._checks.settings(layers.params), None) or finish(layers)
        )

    def _for_prompt(self, prompt: Prompt, fill_up_to: int | None, layers: Layers) -> ResolvedRequest | Conflict:
        """Fits the prompt and the settings to each other: whether the model thinks, and how long its answer may be."""
        params = layers.params
        if not self._scheme.thinks_in_blocks and params.thinking not in (None, prompt.thinking):
            if prompt.with_thinking:
                prompt = prompt.with_thinking(bool(params.thinking))
            elif params.thinking or prompt.thought:
                message = "thinking cannot be honoured: it needs a chat whose template can switch it"
                return Conflict.of("thinking", message)
        if prompt.gaps and not self._scheme.infills:
            message = "this model cannot infill: it does not see past a gap. LLaDA, Dream and masked LMs do"
            raise ParameterError("infill", message)
        if layers.asked.max_tokens is None and (self._is_open_ended(prompt) or (fill_up_to and not params.max_tokens)):
            longest = min(self._longest_answer(prompt, params), fill_up_to or self.max_model_len)
            params = self._scheme.with_defaults(layers.asked.having(max_tokens=longest))
        conflict = next(self._checks.answer(params, prompt), None) or self._too_large(prompt, params, layers.defaults)
        return conflict or ResolvedRequest(prompt, params)

    def _too_large(self, prompt: Prompt, params: SamplingParams, defaults: Values) -> Conflict | None:
        """A conflict if the request is too large and a default may be why. Otherwise it is for `start` to refuse."""
        sizes = (*SIZES, "thinking") if self._scheme.thinks_in_blocks else SIZES
        if defaults.keys().isdisjoint((*sizes, "cfg_scale")):
            return None
        try:
            self.to_schedule(self._sample_decoder(prompt, params))
        except ParameterError as error:
            if not defaults.keys().isdisjoint(causes := (error.param, *sizes)):
                return Conflict(error, causes)
        return None

    def _framing(self, request: SampleRequest, prompt: Prompt) -> Framing:
        """What a grammar must allow around the answer itself: a thought before it, and a stop token after it."""
        if prompt.gaps or prompt.template:
            raise ParameterError("structured_outputs", "structured_outputs needs an answer in one piece, not in gaps")
        if not request.stop_ids:
            raise ParameterError("structured_outputs", "structured_outputs needs a stop token; set stop_token_ids")
        tags = None if self._scheme.thinks_in_blocks and thinks(request.params) else prompt.thought
        stop_id = min(prompt.turn_end_ids or self._scheme.stop_ids or request.stop_ids)
        stop_ids = frozenset(token for token in request.stop_ids if 0 <= token < self._runner.model.vocab_size)
        return Framing(stop_ids, stop_id, tags, request.params.skip_special_tokens, prompt.call_tags)

    def _is_open_ended(self, prompt: Prompt) -> bool:
        return self._scheme.open_ended_chats and prompt.is_chat and not prompt.template

    def _longest_answer(self, prompt: Prompt, params: SamplingParams) -> int:
        """The largest `max_tokens` that the context and the KV pool allow, and at least 1."""
        if self.max_request_len == self.max_model_len:  # every decoder stops at the context's end
            return self.max_model_len - len(prompt.token_ids)
        shortest = self._sample_decoder(prompt, params.having(max_tokens=1))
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
