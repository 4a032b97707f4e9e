"""Refuses the settings that conflict with users' own code, with a grammar, or with each other."""

from collections.abc import Sequence

from unmask.config.registered import USER_RULES
from unmask.config.sampling import SETTINGS, SamplingParams
from unmask.decoders.base import DEFAULT_MAX_TOKENS
from unmask.errors import ParameterError
from unmask.sampler.grammar.matcher import Grammar
from unmask.sampler.processors.bad_words import BadWords
from unmask.sampler.processors.base import LogitsProcessor

NOT_WITH_GRAMMAR = [name for name, spec in SETTINGS.items() if spec.not_with == "grammar"]


def check_plugins(params: SamplingParams, processors: Sequence[LogitsProcessor], has_plugins: bool) -> None:
    """Lets each processor refuse the settings. It does not say which it objects to, so any may be the cause."""
    if params.extra_args and not (has_plugins or params.commit in USER_RULES):
        message = "extra_args is for your own commit rules, sampler mixins and logits processors, and none is in use"
        raise ParameterError("extra_args", message)
    for processor in processors:
        try:
            processor.validate_params(params)
        except ParameterError as error:
            error.because = list(SETTINGS)
            raise
        except Exception as error:  # noqa: BLE001 - users' code, which may trip over a bad value in any way
            message = f"the logits processor {type(processor).__name__} refused the request: {error}"
            raise ParameterError("extra_args", message, list(SETTINGS)) from None


def check_beside_grammar(params: SamplingParams, grammar: Grammar) -> None:
    for name in NOT_WITH_GRAMMAR:
        if getattr(params, name):
            raise ParameterError(name, f"{name} cannot be honoured with structured_outputs, which decides the text")
    if any(grammar.vocabulary.texts[token] for token in params.stop_token_ids or ()):
        message = "with structured_outputs, stop_token_ids may hold only special tokens: the answer may need the rest"
        raise ParameterError("stop_token_ids", message)


def check_answer(params: SamplingParams, mask_id: int, stop_ids: frozenset[int], bad_words: BadWords | None) -> None:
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
