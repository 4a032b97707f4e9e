"""A request's decoding settings."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal

from unmask.config.options import UnsetList, also_takes, assignable, given_options, option, validate
from unmask.config.structured import StructuredOutputsParams
from unmask.config.vllm import SAMPLING
from unmask.errors import ParameterError

Commit = Literal["threshold", "static", "apd", "ancestral", "left_to_right", "entropy_bound", "refine"]
MAX_LOGPROBS = 64
# As in vLLM, scripts may edit these in place. The first three are lists even when they are not set.
ALWAYS_LISTS = ("stop", "stop_token_ids", "bad_words")
LISTS = (*ALWAYS_LISTS, "allowed_token_ids", "canvas_token_ids")
EDITABLE = (*LISTS, "logit_bias", "block_size_weights", "extra_args")


@assignable
@also_takes(SAMPLING)
@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """None means the model's default. A setting that the model or the commit rule cannot honour is refused."""

    max_tokens: int | None = option(None, "The most tokens to generate. The context's end also stops a request.", low=1)
    temperature: float | None = option(None, "0 is greedy.", low=0)
    top_p: float | None = option(None, "Draw from the fewest best tokens with this much probability.", above=0, high=1)
    top_k: int | None = option(None, "Draw from this many best tokens; 0 or -1 is all.", low=-1, high=2**31)
    min_p: float | None = option(None, "Draw from tokens at least this share as likely as the best.", low=0, high=1)
    repetition_penalty: float | None = option(
        None, "Above 1, discourages the prompt's and output's tokens.", low=0.001, high=1000
    )
    presence_penalty: float | None = option(None, "Taken from the logit of each token in the answer.", low=-2, high=2)
    frequency_penalty: float | None = option(None, "The same, for each time that the token is there.", low=-2, high=2)
    logit_bias: Mapping[int, float] | None = option(None, "{token id: a number from -100 to 100 to add to its logit}.")
    allowed_token_ids: Sequence[int] | None = option(None, "The only tokens that the answer may have.")
    bad_words: Sequence[str] | None = option(None, "Words whose tokens the answer never has in a row.")
    min_tokens: int | None = option(None, "The tokens to generate before anything can stop the answer.", low=0)
    seed: int | None = option(None, "Makes the draws repeatable.", low=-(2**63), high=2**64 - 1)
    n: int = option(1, "Answers per prompt.", low=1, high=4096)
    stop: Sequence[str] | None = option(None, "Strings that end the answer, and are left out of it.")
    include_stop_str_in_output: bool = option(False, "Keep the stop string, or the stop token's text, in the text.")
    stop_token_ids: Sequence[int] | None = option(None, "Tokens that end the answer, beside the model's own.")
    ignore_eos: bool = option(False, "Do not stop at the model's own stop tokens.")
    skip_special_tokens: bool = option(True, "Leave special tokens out of the text.")
    logprobs: int | None = option(
        None, "Report each token's log-probability, and this many likeliest tokens.", low=0, high=MAX_LOGPROBS
    )
    prompt_logprobs: int | None = option(
        None, "The same for the prompt's tokens, on autoregressive models.", low=0, high=MAX_LOGPROBS
    )
    cache_salt: str | None = option(None, "Requests share cached pages only if their salts are equal.")
    structured_outputs: Mapping[str, Any] | StructuredOutputsParams | None = option(
        None, "The answer's form: one of `json` (a schema), `regex`, `choice`, `grammar` or `json_object`."
    )

    mode: Literal["diffusion", "autoregressive", "self_speculation"] | None = option(
        None, "How Nemotron-Labs-Diffusion decodes."
    )
    block_size: int | None = option(None, "Tokens that are denoised together.", low=1, high=2**20)
    sub_block_size: int | None = option(None, "Finish each block in pieces of this size, left to right.", low=1)
    steps: int | None = option(None, "Denoising steps per block; by default one per token.", low=1, high=2**16)
    commit: Commit | None = option(None, "The rule that decides which proposals a step keeps.")
    threshold: float | None = option(None, "The confidence above which `threshold` keeps a proposal.", low=0, high=1)
    min_tokens_per_step: int | None = option(None, "A constant quota, in place of the one from `steps`.", low=1)
    rank_by: Literal["probability", "margin", "entropy"] | None = option(None, "What makes a proposal the best.")
    apd_aggressiveness: float | None = option(None, "Lowers APD's thresholds by this share.", low=0, high=1)
    delay_endings: bool | None = option(None, "APD keeps a stop token only once the rest of its block is kept.")
    edit_threshold: float | None = option(
        None, "Turns edits on: a proposal more confident than this replaces a token of its block.", low=0, high=1
    )
    max_edit_steps: int | None = option(None, "The most steps spent on editing a full block.", low=0, high=4096)
    max_open_blocks: int | None = option(None, "Consecutive blocks to denoise at once.", low=1, high=1024)
    open_block_threshold: float | None = option(
        None, "The unmasked share of the newest open block at which another opens.", low=0, high=1
    )
    semi_complete_threshold: float | None = option(
        None, "The unmasked share of a block at which the quota also applies to the next.", low=0, high=1
    )
    approximate_cache: Literal["prefix", "dual"] | None = option(
        None, "A bidirectional model reuses stale KV within a block. It is faster, and changes the answer."
    )
    cfg_scale: float | None = option(None, "The strength of classifier-free guidance; 0 is none.", low=0, high=100)
    entropy_bound: float | None = option(None, "The entropy, in nats, that `entropy_bound` accepts at once.", low=0)
    confidence_threshold: float | None = option(
        None, "DiffusionGemma ends a stable canvas once its mean entropy is below this.", low=0
    )
    stability_threshold: int | None = option(
        None, "The steps for which a DiffusionGemma canvas must not change to be stable.", low=0, high=2**16
    )
    canvas_token_ids: Sequence[int] | None = option(None, "The tokens from which DiffusionGemma's first canvas starts.")
    thinking: bool | None = option(None, "Whether a model that can think does so before it answers.")
    block_size_weights: Mapping[int, float] | None = option(
        None, "{size: weight}: a reasoning model continues without thinking, in blocks of sizes drawn from these."
    )

    extra_args: Mapping[str, Any] | None = option(None, "Settings for your own sampler mixins.")

    def __post_init__(self) -> None:
        if isinstance(self.stop, str) and not self.stop:  # clients send it for none
            object.__setattr__(self, "stop", ())
        unset = [name for name in ALWAYS_LISTS if _is_unset(getattr(self, name))]
        vars(self).update(dict.fromkeys(unset))
        validate(self)
        if self.structured_outputs is not None:
            object.__setattr__(self, "structured_outputs", StructuredOutputsParams.of(self.structured_outputs))
        if "" in (self.stop or ()):
            raise ParameterError("stop", "stop must not hold an empty string")
        if not all(word.strip() for word in self.bad_words or ()):
            raise ParameterError("bad_words", "bad_words must not hold a blank string")
        if self.allowed_token_ids == ():
            raise ParameterError("allowed_token_ids", "allowed_token_ids must hold at least one token")
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _biases(self.logit_bias))
        if self.block_size_weights is not None:
            object.__setattr__(self, "block_size_weights", _size_weights(self.block_size_weights))
        vars(self).update({name: list(items) for name in LISTS if (items := getattr(self, name)) is not None})
        vars(self).update({name: UnsetList() for name in unset})

    def checked(self) -> "SamplingParams":
        """The settings as they are now: edits made in place are checked, and later ones do not reach the result."""
        return self if all(_is_unset(getattr(self, name)) for name in EDITABLE) else replace(self)

    def clone(self) -> "SamplingParams":
        return deepcopy(self)

    def given(self) -> dict[str, Any]:
        """The fields that are set, as values that JSON can hold."""
        given = self._set_fields()
        if isinstance(self.structured_outputs, StructuredOutputsParams):
            given["structured_outputs"] = self.structured_outputs.given()
        return given

    def _set_fields(self) -> dict[str, Any]:
        """Lists come as tuples, so that settings made from these share none with their source."""
        return {name: tuple(value) if name in LISTS else value for name, value in given_options(self).items()}

    def over(self, *defaults: "SamplingParams") -> "SamplingParams":
        """These settings, with each unset one taken from the first of `defaults` that has it."""
        merged = copy(self)  # `Scheme.resolve` does the checking
        for params in (*reversed(defaults), self):
            vars(merged).update(params._set_fields())
        return merged


def _is_unset(items: Any) -> bool:
    return items is None or (isinstance(items, UnsetList) and not items)


def _size_weights(given: Mapping[Any, Any]) -> dict[int, float]:
    """JSON has the sizes as text. Arrow gives each row every size that any row has, with no weight."""
    sizes = {str(size): weight for size, weight in given.items() if weight is not None}
    if not any(sizes.values()) or not all(
        re.fullmatch("[1-9][0-9]{0,5}", size) and isinstance(weight, int | float) and 0 <= weight < 1e30
        for size, weight in sizes.items()
    ):
        message = "block_size_weights must map positive sizes to weights of at least 0, not all of them 0"
        raise ParameterError("block_size_weights", message)
    return {int(size): float(weight) for size, weight in sizes.items()}


def _biases(given: Mapping[Any, Any]) -> dict[int, float]:
    """As in `_size_weights`, an id may be text, and a bias may be missing."""
    biases = {str(token): bias for token, bias in given.items() if bias is not None}
    for token, bias in biases.items():
        is_number = isinstance(bias, Real) and not isinstance(bias, bool)
        if not (re.fullmatch("[0-9]{1,10}", token) and is_number and -100 <= bias <= 100):
            message = f"logit_bias must map token ids to numbers from -100 to 100; got {reprlib.repr({token: bias})}"
            raise ParameterError("logit_bias", message)
    return {int(token): float(bias) for token, bias in biases.items()}


# What a field means when nobody sets it. Passing one of these asks for nothing, so every model accepts it.
NEUTRAL = SamplingParams(
    top_p=1.0,
    top_k=0,
    min_p=0.0,
    repetition_penalty=1.0,
    presence_penalty=0.0,
    frequency_penalty=0.0,
    logit_bias={},
    bad_words=(),
    min_tokens=0,
    stop=(),
    stop_token_ids=(),
    rank_by="probability",
    apd_aggressiveness=0.0,
    delay_endings=False,
    max_open_blocks=1,
    cfg_scale=0.0,
).over()  # with tuples, as in `given`, to whose values these are compared
