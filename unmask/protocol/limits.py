"""Bounds on what one request can cost. docs/serving.md lists them."""

import json
import math
from collections.abc import Iterable

from unmask.config.sampling import SamplingParams
from unmask.config.strict_json import MAX_NESTING, all_within
from unmask.decoders.base import DEFAULT_MAX_TOKENS
from unmask.decoders.prompt import Prompt
from unmask.engine.request import ParentRequest
from unmask.errors import ParameterError
from unmask.protocol.errors import BodyTooLargeError

MAX_BODY_BYTES = 32 * 2**20
MAX_JSON_VALUES = 2**20
MAX_N = 128
MAX_ANSWERS = 1024  # prompts times n
MAX_PROMPT_TOKENS = 2**22  # over all answers, since each holds a copy of its prompt
MAX_STEPS_PER_TOKEN = 64  # denoising steps for each token of `max_tokens`
SPARE_STEPS = 1024  # added to those, since the last block is denoised whole even if it is cut
MAX_LOGPROB_ENTRIES = 2**20
MAX_SAMPLES = 1024  # maskings of each block that is scored
MAX_SCORED_TOKENS = 2**18  # over all continuations, each with its prompt
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_IDS = 1024
MAX_BLOCK_SIZES = 1024
MAX_LISTED_TOKENS = 2**14  # in `logit_bias` or `allowed_token_ids`
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 128
MAX_TOOLS = 512
MAX_ITEMS = 4096  # in any other list of objects, such as the messages, or one message's parts
MAX_METADATA_PAIRS = 16  # this and the next two are OpenAI's limits
MAX_METADATA_KEY_CHARACTERS = 64
MAX_METADATA_VALUE_CHARACTERS = 512
MAX_REPEATED_BYTES = 4 * 2**20  # of the settings that a response repeats, which a stream does three times
MAX_IGNORED_FIELDS = 256
MAX_TEMPLATE_CHARACTERS = 2**17
MAX_SETTING_CHARACTERS = 4096  # of a cache salt or a template variable


def at_most(param: str, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ParameterError(param, f"{param}: a request may have at most {limit:,} {what}; got {count:,}")


def check_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise BodyTooLargeError("body", f"body: a request may have at most {MAX_BODY_BYTES:,} bytes")


def read_json(raw: bytes) -> object:
    """Parses a body. Its values are counted first, because the parser stops every other thread while it runs."""
    at_most("body", sum(map(raw.count, b",[{")), MAX_JSON_VALUES, "commas and opening brackets")
    try:
        return json.loads(raw)
    except RecursionError:
        raise _too_deep("body") from None
    except ValueError as error:
        raise ParameterError("body", f"the body is not valid JSON: {error}") from None


def check_json(param: str, value: object) -> None:
    """Refuses deep nesting, and what Python reads but a reply could not hold: NaN, infinities and lone surrogates."""
    if set(map(type, value if isinstance(value, list) else [value])) <= {int, bool}:  # most fields, and token ids
        return
    try:
        items = all_within(value)
        "".join(item for item in items if isinstance(item, str)).encode()
    except RecursionError:
        raise _too_deep(param) from None
    except UnicodeEncodeError:
        raise ParameterError(param, f"{param} is not valid Unicode: it holds a lone surrogate") from None
    if not all(math.isfinite(item) for item in items if type(item) is float):
        raise ParameterError(param, f"{param} holds a number that is not finite")


def check_settings(params: SamplingParams) -> None:
    stops, words = params.stop or (), params.bad_words or ()
    at_most("n", params.n, MAX_N, "answers per prompt")
    at_most("stop", len(stops), MAX_STOPS, "stop strings")
    at_most("stop", max(map(len, stops), default=0), MAX_STOP_CHARACTERS, "characters in a stop string")
    at_most("stop_token_ids", len(params.stop_token_ids or ()), MAX_STOP_IDS, "stop ids")
    at_most("logit_bias", len(params.logit_bias or ()), MAX_LISTED_TOKENS, "biased tokens")
    at_most("allowed_token_ids", len(params.allowed_token_ids or ()), MAX_LISTED_TOKENS, "allowed tokens")
    at_most("bad_words", len(words), MAX_BAD_WORDS, "bad words")
    at_most("bad_words", max(map(len, words), default=0), MAX_BAD_WORD_CHARACTERS, "characters in a bad word")
    at_most("block_size_weights", len(params.block_size_weights or ()), MAX_BLOCK_SIZES, "block sizes")
    at_most("cache_salt", len(params.cache_salt or ""), MAX_SETTING_CHARACTERS, "characters in a salt")


def affordable(param: str, unbuilt: Iterable[Prompt], params: SamplingParams) -> list[Prompt]:
    """Builds the prompts one by one, and refuses the request as soon as they have too many tokens."""
    prompts, tokens = [], 0
    for prompt in unbuilt:
        prompts.append(prompt)
        tokens += params.n * len(prompt.token_ids)
        at_most(param, tokens, MAX_PROMPT_TOKENS, "prompt tokens, counting each prompt n times")
    return prompts


def check_logprobs(parents: list[ParentRequest]) -> None:
    entries = 0
    for parent in parents:
        params = parent.params
        scored = ((params.logprobs, _longest_answer(parent)), (params.prompt_logprobs, len(parent.prompt.token_ids)))
        entries += sum(params.n * (top + 1) * tokens for top, tokens in scored if top is not None)
    at_most("logprobs", entries, MAX_LOGPROB_ENTRIES, "log-probabilities (tokens times alternatives)")


def check_steps(parent: ParentRequest) -> None:
    """Refuses settings that allow too many denoising steps, as wide blocks, refinement and edits can."""
    params = parent.params
    steps, limit = parent.answers[0].decoder.most_steps, SPARE_STEPS + MAX_STEPS_PER_TOKEN * _longest_answer(parent)
    if steps > limit:
        costs = {name: getattr(params, name) or 0 for name in ("block_size", "steps", "max_edit_steps")}
        costs["block_size_weights"] = max(params.block_size_weights or [0])
        param = max(costs, key=costs.__getitem__)
        raise ParameterError(
            param,
            f"{param}: an answer may take at most {SPARE_STEPS:,} denoising steps plus {MAX_STEPS_PER_TOKEN} times "
            f"max_tokens, which is {limit:,}; these settings can take {steps:,}. Lower {param}",
        )


def _longest_answer(parent: ParentRequest) -> int:
    return len(parent.prompt.gaps) or parent.params.max_tokens or DEFAULT_MAX_TOKENS


def _too_deep(param: str) -> ParameterError:
    return ParameterError(param, f"{param} is nested more than {MAX_NESTING} levels deep")
