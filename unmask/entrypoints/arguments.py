"""Reads the forms in which Python callers give prompts: vLLM's dicts, arrays, pandas Series and any other sequence."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import cycle
from numbers import Integral
from typing import Any, NotRequired, TypedDict

from unmask.config.sampling import SamplingParams
from unmask.decoders.prompt import Prompt
from unmask.engine.inputs.processor import InputProcessor
from unmask.engine.inputs.prompts import PromptBuilder, PromptInput
from unmask.engine.request import Rounds
from unmask.engine.scoring import score
from unmask.errors import ParameterError, for_each_prompt

MAX_SAMPLES = 2**16
_INSTEAD = {
    "multi_modal_data": "give images as content parts to chat()",
    "cache_salt": "set it in SamplingParams",
}


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only shown in the output


PromptType = PromptInput | TextPrompt | TokensPrompt
Params = SamplingParams | Sequence[SamplingParams | None] | None


def listed(value: Any) -> Any:
    """An ordered collection as a list, and anything else as it is. A table would yield its columns' names."""
    if hasattr(value, "tolist"):
        return value.tolist()
    is_one = isinstance(value, str | bytes | Mapping | Set) or hasattr(value, "columns")
    return list(value) if isinstance(value, Iterable) and not is_one else value


def as_batch(value: Any, part: type) -> list[Any]:
    """One item or several, as a list. An item may itself be a list of `part`: token ids, or messages."""
    value = listed(value)
    several = isinstance(value, list) and not (value and isinstance(value[0], part))
    return list(map(listed, value)) if several else [value]


def plain_prompt(prompts: PromptBuilder, given: Any) -> Prompt:
    if not isinstance(given, Mapping):
        return prompts.plain(given)
    rest = {key: value for key, value in given.items() if value is not None}
    text, ids = rest.pop("prompt", None), listed(rest.pop("prompt_token_ids", None))
    for key in rest:
        instead = _INSTEAD.get(key, "a prompt's keys are 'prompt' and 'prompt_token_ids'")
        raise ParameterError("prompt", f"{reprlib.repr(key)} cannot be honoured: {instead}")
    if isinstance(ids, list) and isinstance(text, str | None):
        return Prompt(prompts.checked(ids), text)
    if ids is None and isinstance(text, str):
        return prompts.plain(text)
    message = f"a prompt needs a string as 'prompt' or a list as 'prompt_token_ids'; got {reprlib.repr(given)}"
    raise ParameterError("prompt", message)


def one_each(params: Params, count: int) -> Sequence[Any]:
    """The sampling parameters of each of `count` prompts, given one for all or a list."""
    each = given if isinstance(given := listed(params), list) else [params] * count
    if len(each) != count:
        raise ParameterError("sampling_params", f"got {len(each)} sampling_params for {count} prompts")
    return each


def scoring_rounds(inputs: InputProcessor, prompts: Any, continuations: Any, params: Params, samples: int) -> Rounds:
    """Checks the arguments of `score`, and returns the work whose result is each continuation's log-likelihood."""
    if type(samples) is not int or not 1 <= samples <= MAX_SAMPLES:
        raise ParameterError("samples", f"samples must be an integer from 1 to {MAX_SAMPLES}; got {samples!r}")
    before, after = as_batch(prompts, Integral), as_batch(continuations, Integral)
    if len(before) not in (1, len(after)):
        raise ParameterError("continuations", f"got {len(after)} continuations for {len(before)} prompts")
    work = list(zip(cycle(before), after, one_each(params, len(after)), strict=False))
    likelihoods = for_each_prompt(lambda each: inputs.likelihood(*each), work)
    return score(likelihoods, samples, inputs)
