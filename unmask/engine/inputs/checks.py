"""Finds the settings of a request that cannot go with the model, the prompt, or each other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unmask.config.registered import USER_RULES
from unmask.config.sampling import SETTINGS, SamplingParams
from unmask.config.structured import StructuredOutputsParams
from unmask.decoders.base import DEFAULT_MAX_TOKENS, Scheme
from unmask.decoders.prompt import Prompt
from unmask.decoders.settings import Conflict
from unmask.engine.inputs.defaults import Resolution
from unmask.engine.inputs.prompts import PromptBuilder
from unmask.errors import ParameterError
from unmask.sampler.grammar.compiler import GrammarCompiler
from unmask.sampler.processors.bad_words import BadWords
from unmask.sampler.processors.base import LogitsProcessor


@dataclass(frozen=True)
class Checks:
    scheme: Scheme
    prompts: PromptBuilder
    grammars: GrammarCompiler
    processors: Sequence[LogitsProcessor]
    has_tokenizer: bool
    has_plugins: bool  # the engine was given sampler mixins or logits processors

    def settings(self, resolution: Resolution) -> Iterator[Conflict]:
        """The conflicts that the settings have with any prompt."""
        params = resolution.params
        yield from self.scheme.conflicts(resolution.asked, params)
        for name in ("stop_token_ids", "canvas_token_ids", "allowed_token_ids", "logit_bias"):
            self.prompts.check_vocabulary(name, getattr(params, name) or ())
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
        if isinstance(params.structured_outputs, StructuredOutputsParams):
            yield from self._grammar(params, params.structured_outputs)

    def thinking(self, params: SamplingParams, prompt: Prompt) -> Iterator[Conflict]:
        """For a model whose chat template switches thinking on and off."""
        differs = params.thinking not in (None, prompt.thinking)
        if differs and not prompt.with_thinking and (params.thinking or prompt.thought):
            yield Conflict.of("thinking", "thinking cannot be honoured: it needs a chat whose template can switch it")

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

    def _grammar(self, params: SamplingParams, form: StructuredOutputsParams) -> Iterator[Conflict]:
        for name, spec in SETTINGS.items():
            if spec.not_with == "grammar" and getattr(params, name):
                yield Conflict.of(name, f"{name} cannot be honoured with structured_outputs, which decides the text")
        texts = self.grammars.compile(form).vocabulary.texts
        if any(texts[token] for token in params.stop_token_ids or ()):
            message = (
                "with structured_outputs, stop_token_ids may hold only special tokens: the answer may need the rest"
            )
            yield Conflict.of("stop_token_ids", message)
