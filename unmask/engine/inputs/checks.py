"""Finds the settings that conflict with the tokenizer, the prompt, a logits processor or another setting."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unmask.config.registered import USER_RULES
from unmask.config.sampling import SETTINGS, SamplingParams
from unmask.config.structured import StructuredOutputsParams
from unmask.decoders.base import DEFAULT_MAX_TOKENS, Scheme
from unmask.decoders.prompt import Prompt
from unmask.decoders.settings import Conflict
from unmask.engine.inputs.prompts import PromptBuilder
from unmask.errors import ParameterError
from unmask.sampler.grammar.compiler import GrammarCompiler
from unmask.sampler.grammar.matcher import Grammar
from unmask.sampler.processors.bad_words import BadWords
from unmask.sampler.processors.base import LogitsProcessor

NOT_WITH_GRAMMAR = [name for name, spec in SETTINGS.items() if spec.not_with == "grammar"]


def checked_params(given: SamplingParams | None) -> SamplingParams:
    if not isinstance(given, SamplingParams | None):
        raise ParameterError("sampling_params", f"expected SamplingParams; got {type(given).__name__}")
    return given.checked() if given else SamplingParams()


@dataclass(frozen=True)
class Checks:
    scheme: Scheme
    prompts: PromptBuilder
    grammars: GrammarCompiler
    processors: Sequence[LogitsProcessor]
    has_tokenizer: bool
    has_plugins: bool  # the engine was given sampler mixins or logits processors

    def settings(self, params: SamplingParams) -> Iterator[Conflict]:
        """The conflicts that the settings have with any prompt."""
        for name in ("stop_token_ids", "canvas_token_ids", "allowed_token_ids", "logit_bias"):
            if ids := getattr(params, name):
                self.prompts.check_vocabulary(name, ids)
        if params.stop and not self.has_tokenizer:
            yield Conflict.of("stop", "stop strings need a tokenizer, and this model has none")
        if params.bad_words and not self.has_tokenizer:
            yield Conflict.of("bad_words", "bad_words need a tokenizer, and this model has none")
        if params.extra_args and not (self.has_plugins or params.commit in USER_RULES):
            message = (
                "extra_args is for your own commit rules, sampler mixins and logits processors, and none is in use"
            )
            yield Conflict.of("extra_args", message)
        yield from self._processors(params)
        if params.structured_outputs:
            yield from self._beside_grammar(params)

    def grammar(self, params: SamplingParams) -> Grammar | None:
        """Compiles the settings' grammar. Banned tokens may leave only another spelling of the text that it forces."""
        if not isinstance(params.structured_outputs, StructuredOutputsParams):
            return None
        forcing = not (params.bad_words or params.allowed_token_ids)
        return self.grammars.compile(params.structured_outputs, forcing)

    def answer(self, params: SamplingParams, prompt: Prompt) -> Iterator[Conflict]:
        """The limits that no answer could meet together."""
        if (params.min_tokens or 0) > (most := params.max_tokens or DEFAULT_MAX_TOKENS):
            message = f"min_tokens must be at most max_tokens, {most}; got {params.min_tokens}"
            yield Conflict.of("min_tokens", message, "max_tokens")
        if params.allowed_token_ids:
            words = BadWords.spell(params.bad_words, self.prompts.encode)
            never = {self.scheme.mask_id, *(words.single_tokens if words else ())}
            if never.union(self.stop_ids(params, prompt) if params.min_tokens else ()).issuperset(
                params.allowed_token_ids
            ):
                message = "allowed_token_ids leaves no token: each is the mask, a bad word, or a stop before min_tokens"
                because = "bad_words" if never.issuperset(params.allowed_token_ids) else "min_tokens"
                yield Conflict.of("allowed_token_ids", message, because, "stop_token_ids", "bad_words")

    def stop_ids(self, params: SamplingParams, prompt: Prompt) -> frozenset[int]:
        """The tokens that end the answer."""
        own = frozenset(params.stop_token_ids or ())
        return own if params.ignore_eos else own | self.scheme.stop_ids | prompt.turn_end_ids

    def _processors(self, params: SamplingParams) -> Iterator[Conflict]:
        """A processor does not say which settings it objects to, so its refusal can be due to any of them."""
        for processor in self.processors:
            try:
                processor.validate_params(params)
            except ParameterError as error:
                yield Conflict(error, (error.param, *SETTINGS))
            except Exception as error:  # noqa: BLE001 - users' code, which may trip over a bad value in any way
                message = f"the logits processor {type(processor).__name__} refused the request: {error}"
                yield Conflict.of("extra_args", message, *SETTINGS)

    def _beside_grammar(self, params: SamplingParams) -> Iterator[Conflict]:
        for name in NOT_WITH_GRAMMAR:
            if getattr(params, name):
                yield Conflict.of(name, f"{name} cannot be honoured with structured_outputs, which decides the text")
        grammar = self.grammar(params)
        if grammar and any(grammar.vocabulary.texts[token] for token in params.stop_token_ids or ()):
            message = (
                "with structured_outputs, stop_token_ids may hold only special tokens: the answer may need the rest"
            )
            yield Conflict.of("stop_token_ids", message)
