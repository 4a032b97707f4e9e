"""Spells a request's bad words, and refuses controls that no answer could satisfy."""

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import DEFAULT_MAX_TOKENS
from unmask.engine.inputs.prompts import PromptBuilder
from unmask.errors import ParameterError
from unmask.sampler.bad_words import BadWords


def bad_words_of(params: SamplingParams, prompts: PromptBuilder) -> BadWords | None:
    """A word has one spelling after a space, and another after a quote or a line break."""
    if not params.bad_words:
        return None
    texts = [space + word.lstrip() for word in params.bad_words for space in ("", " ")]
    try:
        return BadWords(prompts.encode(text, add_special_tokens=False, continues=True) for text in texts)
    except ParameterError:
        raise ParameterError("bad_words", "bad_words must be valid Unicode, and shorter than the context") from None


def check_controls(params: SamplingParams, words: BadWords | None, stop_ids: frozenset[int], mask_id: int) -> None:
    if (params.min_tokens or 0) > (most := params.max_tokens or DEFAULT_MAX_TOKENS):
        raise ParameterError("min_tokens", f"min_tokens must be at most max_tokens, {most}; got {params.min_tokens}")
    if params.allowed_token_ids:
        never = {mask_id, *(words.single_tokens if words else ()), *(stop_ids if params.min_tokens else ())}
        if never.issuperset(params.allowed_token_ids):
            message = "allowed_token_ids leaves no token: each is the mask, a bad word, or a stop before min_tokens"
            raise ParameterError("allowed_token_ids", message)
