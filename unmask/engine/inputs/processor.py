"""Checks a request and sets up its decoders."""

from functools import lru_cache, partial
from itertools import count

from unmask.config.engine import EngineConfig, blaming_defaults
from unmask.config.registered import USER_RULES
from unmask.config.sampling import SCORING_SETTINGS, SETTINGS, SamplingParams
from unmask.config.structured import StructuredOutputsParams
from unmask.decoders.base import DEFAULT_MAX_TOKENS, Decoder
from unmask.decoders.bidirectional import Bidirectional
from unmask.decoders.hybrid import thinks
from unmask.decoders.likelihood import Likelihood
from unmask.decoders.prompt import Prompt
from unmask.decoders.read import start_read
from unmask.engine.inputs.defaults import RequestDefaults
from unmask.engine.inputs.prompts import PromptBuilder, PromptInput
from unmask.engine.inputs.seeds import Seeds
from unmask.engine.request import OutputKind, ParentRequest
from unmask.engine.worker.runner import Runner
from unmask.errors import ContextLengthError, ParameterError
from unmask.models.loading.folder import ModelFolder
from unmask.models.tokenizer import Tokenizer
from unmask.sampler.batch import SampleRequest
from unmask.sampler.grammar.bans import TokenBans
from unmask.sampler.grammar.compiler import GrammarCompiler
from unmask.sampler.grammar.constraint import Constraint
from unmask.sampler.grammar.matcher import Grammar
from unmask.sampler.grammar.parser import Framing
from unmask.sampler.processors.bad_words import BadWords
from unmask.sampler.random import answer_seeds
from unmask.scheduler.request import Request, pair

# A default among these is dropped from a request that is too large. `max_tokens` is declared first, and goes last.
SIZES = tuple(name for name, spec in reversed(SETTINGS.items()) if spec.sizes)
NOT_WITH_GRAMMAR = [name for name, spec in SETTINGS.items() if spec.not_with == "grammar"]


class InputProcessor:
    """All that a front end needs before a request runs: `prepare`, the `prompts` to give it, and the model's limits.

    It changes no state of the engine, so any thread may call it.
    """

    def __init__(
        self,
        config: EngineConfig,
        folder: ModelFolder,
        tokenizer: Tokenizer | None,
        runner: Runner,
        defaults: RequestDefaults,
    ) -> None:
        self.model_name, self.folder, self.model = config.model, folder, runner.model
        self.scheme = scheme = defaults.scheme
        self.tokenizer = tokenizer
        self.prompts = PromptBuilder(tokenizer, self.model)
        self.grammars = GrammarCompiler(tokenizer, self.model.vocab_size, scheme.stop_ids | {scheme.mask_id})
        self.max_model_len = self.model.context
        # The most tokens that one request can hold: the context, or the whole KV pool if that is smaller.
        self.max_request_len = min(self.max_model_len, runner.num_pages * runner.page_size)
        self._runner = runner
        self._has_plugins = bool(config.sampler_mixins or config.logits_processors)
        self._ids = count()
        self._seeds = Seeds(config.seed)
        self._defaults = defaults
        self._spell = lru_cache(4)(partial(BadWords.spell, encode=self.prompts.encode))  # many requests share a list
        with blaming_defaults():  # the checks that need the vocabulary
            self._spell(tuple(self.resolve(defaults.params, use_defaults=False).bad_words or ()))

    def prepare(
        self,
        prompt: PromptInput,
        params: SamplingParams | None = None,
        request_id: str | None = None,
        report: OutputKind = "final",
        *,
        fill_up_to: int | None = None,
        use_defaults: bool = True,
    ) -> ParentRequest:
        """A request that is ready for `Engine.add`, or a `ParameterError`.

        With `fill_up_to`, an answer for which nobody sets `max_tokens` may take all the room there is, up to that many
        tokens. Without `use_defaults`, `override_generation_config` is left out.
        """
        given = self.prompts.plain(prompt)
        parent_id = f"request-{next(self._ids)}" if request_id is None else request_id

        def build(asked: SamplingParams, resolved: SamplingParams) -> ParentRequest:
            grammar = self._check(resolved)
            prompt = self._with_thinking(given, resolved)
            if prompt.gaps and not self.scheme.infills:
                message = "this model cannot infill: it does not see past a gap. LLaDA, Dream and masked LMs do"
                raise ParameterError("infill", message)
            if not asked.max_tokens and (self._is_open_ended(prompt) or (fill_up_to and not resolved.max_tokens)):
                longest = min(self._longest_answer(prompt, resolved), fill_up_to or self.max_model_len)
                resolved = self.scheme.with_defaults(asked.having(max_tokens=longest))
            answers = self._answers(parent_id, prompt, resolved, grammar)
            return ParentRequest(parent_id, prompt, resolved, answers, report)

        return self._defaults.apply(params, given, use_defaults, build)

    def resolve(
        self, params: SamplingParams | None, prompt: Prompt | None = None, *, use_defaults: bool = True
    ) -> SamplingParams:
        """The settings with their defaults, to check or show them. An open-ended chat has no `max_tokens` yet."""

        def check(asked: SamplingParams, resolved: SamplingParams) -> SamplingParams:
            self._check(resolved)
            return resolved.having(max_tokens=asked.max_tokens) if prompt and self._is_open_ended(prompt) else resolved

        return self._defaults.apply(params, prompt, use_defaults, check)

    def likelihood(self, prompt: PromptInput, continuation: PromptInput, params: SamplingParams | None) -> Likelihood:
        """Work for `scoring.score`, or a `ParameterError`. A text continuation is tokenized on its own."""
        resolved = self.resolve(params, use_defaults=False)
        whole = isinstance(self.scheme, Bidirectional)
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
        likelihood = Likelihood(self.scheme, resolved, before, tokens[len(before) :], *limits)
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

    def _check(self, params: SamplingParams) -> Grammar | None:
        """Refuses the settings that are wrong whatever the prompt is, and returns their compiled grammar."""
        for name in ("stop_token_ids", "canvas_token_ids", "allowed_token_ids", "logit_bias"):
            if ids := getattr(params, name):
                self.prompts.check_vocabulary(name, ids)
        for name in ("stop", "bad_words"):
            if getattr(params, name) and not self.tokenizer:
                raise ParameterError(name, f"{name} cannot be honoured: it needs a tokenizer, and this model has none")
        self._check_plugins(params)
        if not isinstance(params.structured_outputs, StructuredOutputsParams):
            return None
        # Banned tokens may leave only another spelling of the text that the grammar forces.
        forcing = not (params.bad_words or params.allowed_token_ids)
        grammar = self.grammars.compile(params.structured_outputs, forcing)
        _check_beside_grammar(params, grammar)
        return grammar

    def _check_plugins(self, params: SamplingParams) -> None:
        """Lets each processor refuse the settings. It does not say which it objects to, so any may be the cause."""
        if params.extra_args and not (self._has_plugins or params.commit in USER_RULES):
            message = "extra_args is for your own commit rules, mixins and logits processors, and none is in use"
            raise ParameterError("extra_args", message)
        for processor in self._runner.head.processors:
            try:
                processor.validate_params(params)
            except ParameterError as error:
                error.because = list(SETTINGS)
                raise
            except Exception as error:  # noqa: BLE001 - users' code, which may trip over a bad value in any way
                message = f"the logits processor {type(processor).__name__} refused the request: {error}"
                raise ParameterError("extra_args", message, list(SETTINGS)) from None

    def _with_thinking(self, prompt: Prompt, params: SamplingParams) -> Prompt:
        """The chat, rendered again if the settings switch its thinking. Thinking in blocks needs no switch."""
        if self.scheme.thinks_in_blocks or params.thinking is None or params.thinking == prompt.thinking:
            return prompt
        if prompt.with_thinking:
            return prompt.with_thinking(params.thinking)
        if params.thinking or prompt.thought:
            message = "thinking cannot be honoured: it needs a chat whose template can switch it"
            raise ParameterError("thinking", message)
        return prompt

    def _answers(
        self, parent_id: str, prompt: Prompt, params: SamplingParams, grammar: Grammar | None
    ) -> list[tuple[Decoder, Request]]:
        """A decoder for each answer, with its request for the scheduler."""
        stop_ids = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            own = self.scheme.stop_ids | prompt.turn_end_ids  # A config may name one that the model cannot write.
            stop_ids |= {token for token in own if 0 <= token < self.model.vocab_size}
        bad_words = self._spell(tuple(params.bad_words or ()))
        _check_answer(params, self.scheme.mask_id, stop_ids, bad_words)
        bans = None
        if grammar and (bad_words or params.allowed_token_ids):
            bans = TokenBans(grammar.vocabulary, params.allowed_token_ids, bad_words, stop_ids)
        answers = []
        for index, seed in enumerate(answer_seeds(self._seeds.of(prompt.token_ids, params), params.n)):
            own_id = f"{parent_id}/{index}" if index else parent_id
            request = SampleRequest(own_id, params, seed, stop_ids, list(prompt.token_ids), bad_words=bad_words)
            if grammar:
                request.constraint = Constraint(grammar, self._framing(request, prompt), params.logprobs is None, bans)
            try:
                decoder = self._decoder(request, prompt)
                answers.append((decoder, self.to_schedule(decoder)))
            except ParameterError as error:  # it is too large
                error.because = (*SIZES, "thinking") if self.scheme.thinks_in_blocks else SIZES
                raise
        return answers

    def _framing(self, request: SampleRequest, prompt: Prompt) -> Framing:
        """What a grammar must allow around the answer itself: a thought before it, and a stop token after it."""
        if prompt.gaps or prompt.template:
            raise ParameterError("structured_outputs", "structured_outputs needs an answer in one piece, not in gaps")
        if not request.stop_ids:
            raise ParameterError("structured_outputs", "structured_outputs needs a stop token; set stop_token_ids")
        tags = None if self.scheme.thinks_in_blocks and thinks(request.params) else prompt.thought
        stop_id = min(prompt.turn_end_ids or self.scheme.stop_ids or request.stop_ids)
        return Framing(request.stop_ids, stop_id, tags, request.params.skip_special_tokens, prompt.call_tags)

    def _is_open_ended(self, prompt: Prompt) -> bool:
        return self.scheme.open_ended_chats and prompt.is_chat and not prompt.template

    def _longest_answer(self, prompt: Prompt, params: SamplingParams) -> int:
        """The largest `max_tokens` that the context and the KV pool allow, and at least 1."""
        if self.max_request_len == self.max_model_len:  # every decoder stops at the context's end
            return self.max_model_len - len(prompt.token_ids)
        shortest = SampleRequest("", params.having(max_tokens=1), 0, frozenset(), list(prompt.token_ids))
        return max(self._decoder(shortest, prompt).max_tokens_within(self.max_request_len), 1)

    def _decoder(self, request: SampleRequest, prompt: Prompt) -> Decoder:
        if prompt.template:
            return start_read(self.scheme, request, prompt, prompt.template, self.max_model_len)
        return self.scheme.start(request, prompt, self.max_model_len)

    def _check_fit(self, decoder: Decoder) -> None:
        runner = self._runner
        if decoder.max_length > (slots := runner.num_pages * runner.page_size):
            raise ContextLengthError(
                "max_tokens",
                f"the request can grow to {decoder.max_length} tokens, and the whole KV pool holds {slots}; "
                "lower max_tokens or raise num_pages",
            )
        spans = (span.end - span.start for span in decoder.plan.layout.spans if span.bidirectional)
        if (rows := max([decoder.min_rows, *spans])) > runner.max_rows:
            raise ParameterError(
                "block_size",
                f"the request needs {rows} rows in one forward, past max_num_batched_tokens="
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


def _check_beside_grammar(params: SamplingParams, grammar: Grammar) -> None:
    for name in NOT_WITH_GRAMMAR:
        if getattr(params, name):
            raise ParameterError(name, f"{name} cannot be honoured with structured_outputs, which decides the text")
    if any(grammar.vocabulary.texts[token] for token in params.stop_token_ids or ()):
        message = "with structured_outputs, stop_token_ids may hold only special tokens: the answer may need the rest"
        raise ParameterError("stop_token_ids", message)


def _check_answer(params: SamplingParams, mask_id: int, stop_ids: frozenset[int], bad_words: BadWords | None) -> None:
    """Refuses limits that no answer could meet together."""
    if (params.min_tokens or 0) > (most := params.max_tokens or DEFAULT_MAX_TOKENS):
        message = f"min_tokens must be at most max_tokens, {most}; got {params.min_tokens}"
        raise ParameterError("min_tokens", message, ["max_tokens"])
    if params.allowed_token_ids:
        left = set(params.allowed_token_ids) - {mask_id, *(bad_words.single_tokens if bad_words else ())}
        if not left or (params.min_tokens and left <= stop_ids):
            message = "allowed_token_ids leaves no token: each is the mask, a bad word, or a stop before min_tokens"
            because = ["min_tokens" if left else "bad_words", "stop_token_ids", "bad_words"]
            raise ParameterError("allowed_token_ids", message, because)
