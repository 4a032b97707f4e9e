"""Resolves a request's settings: layers them over the defaults, and finds those that conflict.

The defaults are the server's (`override_generation_config`), and then the family's. A setting can conflict with the
model, the prompt, or another setting.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from unmask.config.registered import USER_RULES, commit_rules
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

NOT_FOR_GAPS = [name for name, spec in SETTINGS.items() if spec.not_with == "gaps"]
NOT_WITH_GRAMMAR = [name for name, spec in SETTINGS.items() if spec.not_with == "grammar"]

Check = Callable[["Resolution"], Iterable[Conflict]]


class RequestDefaults:
    """The server's defaults. Those that the model cannot honour are refused here, before any weight is loaded."""

    def __init__(self, defaults: SamplingParams, scheme: Scheme) -> None:
        self.params = defaults
        self._values = defaults.given()
        with blaming_defaults():
            self._commit = scheme.resolve(defaults).commit

    def under(self, given: SamplingParams, prompt: Prompt | None) -> dict[str, Any]:
        """The defaults that the request does not replace with something of its own."""
        replaced = set(self._replaced(given, prompt)) if self._values else ()
        return {name: value for name, value in self._values.items() if name not in replaced}

    def _replaced(self, given: SamplingParams, prompt: Prompt | None) -> Iterator[str]:
        yield from given.given()
        if given.structured_outputs:
            yield from ("stop", "min_tokens")  # the form decides where its answer ends
        if given.steps:
            yield "min_tokens_per_step"
        rules = {given.commit or self._commit, self._commit}
        if len(rules) > 1 and any(commit_rules()[rule].counts_own_steps for rule in rules if rule):
            yield "steps"  # it counts something else under the request's rule
        if prompt and prompt.thinking is not None:
            yield "thinking"
        if prompt and prompt.gaps:
            yield from NOT_FOR_GAPS


class Resolution:
    """One request's settings while they are checked.

    A request never fails because of a server's default. Each conflict names the settings behind it, and if one of them
    is a default, that is dropped.
    """

    asked: SamplingParams  # the request's own settings, over `defaults`
    params: SamplingParams  # those, over the family's defaults

    def __init__(self, given: SamplingParams, defaults: dict[str, Any], scheme: Scheme) -> None:
        self.defaults = defaults
        self._given, self._scheme = given, scheme
        self._longest: Callable[[SamplingParams], int] | None = None
        self._checks: list[Check] = []
        self._merge()

    def require(self, check: Check) -> None:
        """Refuses the request for the check's first conflict that no default causes."""
        self._checks.append(check)
        conflicts = iter(check(self))
        while conflict := next(conflicts, None):
            default = next((name for name in conflict.settings if name in self.defaults), None)
            if default is None:
                raise conflict.error
            del self.defaults[default]
            self._merge()
            conflicts = (found for each in self._checks for found in each(self))  # others may have needed that default

    def leave_length_to(self, longest: Callable[[SamplingParams], int]) -> None:
        """Takes `max_tokens` from this function, unless the request or the server gives it."""
        self._longest = longest
        self._merge()

    def _merge(self) -> None:
        self.asked = self._given.over(SamplingParams(**self.defaults)) if self.defaults else self._given
        self.params = self._scheme.with_defaults(self.asked)
        if self._longest and self.asked.max_tokens is None:
            self.params = self._scheme.with_defaults(replace(self.asked, max_tokens=self._longest(self.params)))


@contextmanager
def blaming_defaults() -> Iterator[None]:
    """A refusal inside names `override_generation_config`."""
    try:
        yield
    except ParameterError as error:
        raise ParameterError("override_generation_config", f"override_generation_config: {error}") from None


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
        if params.structured_outputs:
            yield from self._beside_grammar(params)

    def grammar(self, params: SamplingParams) -> Grammar | None:
        """Compiles the settings' grammar. Banned tokens may leave only another spelling of the text that it forces."""
        if not isinstance(params.structured_outputs, StructuredOutputsParams):
            return None
        forcing = not (params.bad_words or params.allowed_token_ids)
        return self.grammars.compile(params.structured_outputs, forcing)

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
