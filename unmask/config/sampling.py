"""A request's decoding settings."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal

from unmask.config.foreign import SAMPLING
from unmask.config.options import Stage, UnsetList, also_takes, assignable, given_options, option, options_of, validate
from unmask.config.registered import commit_rules
from unmask.config.structured import StructuredOutputsParams
from unmask.errors import ParameterError

MAX_LOGPROBS = 64
# As in vLLM, scripts may edit these in place. The first three are lists even when they are not set.
ALWAYS_LISTS = ("stop", "stop_token_ids", "bad_words")
LISTS = (*ALWAYS_LISTS, "allowed_token_ids", "canvas_token_ids")
EDITABLE = (*LISTS, "logit_bias", "block_size_weights", "extra_args")


@assignable
@also_takes(SAMPLING)
@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate an answer. None means the model's default. A setting that would have no effect is refused."""

    max_tokens: int | None = option(
        None,
        "The most tokens to generate, within the context.",
        low=1,
        in_seed=False,
        not_with="gaps",
    )  # not in the seed, because a chat's default can depend on the free memory
    temperature: float | None = option(None, "Higher is more random; 0 is greedy.", low=0, stage="draw")
    top_p: float | None = option(
        None, "Draw from the fewest best tokens with this much probability.", above=0, high=1, neutral=1.0, stage="draw"
    )
    top_k: int | None = option(
        None, "Draw from this many best tokens; 0 or -1 is all.", low=-1, high=2**31, neutral=0, stage="draw"
    )
    min_p: float | None = option(
        None, "Drop tokens less likely than the best one times this.", low=0, high=1, neutral=0.0, stage="draw"
    )
    repetition_penalty: float | None = option(
        None, "Above 1, discourages tokens already in the text.", low=0.001, high=1000, neutral=1.0, stage="penalty"
    )
    presence_penalty: float | None = option(
        None, "Subtracted from the logit of each token in the answer.", low=-2, high=2, neutral=0.0, stage="penalty"
    )
    frequency_penalty: float | None = option(
        None, "Subtracted from a logit for each use in the answer.", low=-2, high=2, neutral=0.0, stage="penalty"
    )
    logit_bias: Mapping[int, float] | None = option(
        None, "{token id: a number from -100 to 100 to add to its logit}.", neutral={}, stage="ban"
    )
    allowed_token_ids: Sequence[int] | None = option(None, "The only tokens that the answer may have.", stage="ban")
    bad_words: Sequence[str] | None = option(None, "Words that the answer must not contain.", neutral=(), stage="ban")
    min_tokens: int | None = option(
        None, "The fewest tokens to generate before a stop.", low=0, neutral=0, stage="ban", not_with="gaps"
    )
    seed: int | None = option(None, "Makes the draws repeatable.", low=-(2**63), high=2**64 - 1)
    n: int = option(1, "Answers per prompt.", low=1, high=4096, per_request=True)
    stop: Sequence[str] | None = option(
        None, "Strings that end the answer, and are left out of it.", neutral=(), not_with="gaps"
    )
    include_stop_str_in_output: bool = option(
        False, "Keep the stop string, or the stop token's text, in the text.", per_request=True
    )
    stop_token_ids: Sequence[int] | None = option(
        None, "Tokens that end the answer, beside the model's own.", neutral=(), not_with="gaps"
    )
    ignore_eos: bool = option(
        False, "Do not stop at the model's own stop tokens.", not_with="grammar", per_request=True
    )
    skip_special_tokens: bool = option(True, "Leave special tokens out of the text.", per_request=True)
    logprobs: int | None = option(
        None,
        "Report each token's log-probability, and this many likeliest tokens.",
        low=0,
        high=MAX_LOGPROBS,
        in_seed=False,
        per_request=True,
    )
    prompt_logprobs: int | None = option(
        None,
        "Like `logprobs`, for the prompt's tokens. Only autoregressive models have it.",
        low=0,
        high=MAX_LOGPROBS,
        stage="decoder",
        in_seed=False,
        per_request=True,
    )
    return_trajectory: bool = option(
        False,
        "Report every token that a step writes, with its position, step and log-probability.",
        not_with="grammar",
        in_seed=False,
        per_request=True,
    )
    cache_salt: str | None = option(
        None, "Requests share the prefix cache only if their salts are equal.", in_seed=False, per_request=True
    )
    structured_outputs: Mapping[str, Any] | StructuredOutputsParams | None = option(
        None,
        "The answer's form: one of `json` (a schema), `regex`, `choice`, `grammar` or `json_object`.",
        per_request=True,
    )

    mode: Literal["diffusion", "autoregressive", "self_speculation"] | None = option(
        None, "How Nemotron-Labs-Diffusion decodes.", stage="decoder"
    )
    block_size: int | None = option(None, "Tokens that are denoised together.", low=1, high=2**20, stage="decoder")
    sub_block_size: int | None = option(
        None, "Finish each block in pieces of this size, left to right.", low=1, stage="decoder"
    )
    steps: int | None = option(
        None, "Denoising steps per block; by default one per token.", low=1, high=2**16, stage="commit"
    )
    commit: str | None = option(
        None,
        "The rule that picks the proposed tokens to keep in each step.",
        choices=commit_rules,
        stage="decoder",
    )
    threshold: float | None = option(
        None, "The `threshold` rule keeps the tokens whose confidence is above this.", low=0, high=1, stage="commit"
    )
    min_tokens_per_step: int | None = option(
        None, "The fewest tokens that a step keeps. It takes the place of `steps`.", low=1, stage="commit"
    )
    rank_by: Literal["probability", "margin", "entropy"] | None = option(
        None, "How a rule ranks the proposed tokens.", neutral="probability", stage="commit"
    )
    apd_aggressiveness: float | None = option(
        None, "Lowers APD's thresholds by this share.", low=0, high=1, neutral=0.0, stage="commit"
    )
    delay_endings: bool | None = option(
        None, "APD keeps a stop token only once the rest of its block is kept.", neutral=False, stage="commit"
    )
    edit_threshold: float | None = option(
        None, "Turns edits on: a proposal above this confidence replaces a token.", low=0, high=1, stage="decoder"
    )
    max_edit_steps: int | None = option(
        None, "The most steps spent on editing a full block.", low=0, high=4096, stage="decoder"
    )
    max_open_blocks: int | None = option(
        None, "Consecutive blocks to denoise at once.", low=1, high=1024, neutral=1, stage="decoder"
    )
    open_block_threshold: float | None = option(
        None, "Another block opens once this share of the newest one is filled.", low=0, high=1, stage="decoder"
    )
    semi_complete_threshold: float | None = option(
        None,
        "Once this share of a block is filled, each step must fill some of the next.",
        low=0,
        high=1,
        stage="decoder",
    )
    approximate_cache: Literal["prefix", "dual", "delayed"] | None = option(
        None,
        "Reuses stale KV in a block, which is faster and changes the answer. `delayed` is for block models.",
        stage="decoder",
    )
    cfg_scale: float | None = option(
        None, "The strength of classifier-free guidance; 0 is none.", low=0, high=100, neutral=0.0, stage="decoder"
    )
    entropy_bound: float | None = option(
        None, "The total entropy, in nats, that the `entropy_bound` rule keeps in a step.", low=0, stage="commit"
    )
    confidence_threshold: float | None = option(
        None, "DiffusionGemma ends a stable canvas once its mean entropy is below this.", low=0, stage="decoder"
    )
    stability_threshold: int | None = option(
        None, "A DiffusionGemma canvas is stable after this many unchanged steps.", low=0, high=2**16, stage="decoder"
    )
    canvas_token_ids: Sequence[int] | None = option(
        None, "The tokens from which DiffusionGemma's first canvas starts.", stage="decoder", per_request=True
    )
    thinking: bool | None = option(None, "Whether a model that can think does so before it answers.")
    block_size_weights: Mapping[int, float] | None = option(
        None, "{size: weight}: a reasoning model skips thinking, and draws its block sizes from these.", stage="decoder"
    )

    # Not in the seed, because the text of an object can differ between runs.
    extra_args: Mapping[str, Any] | None = option(
        None, "Settings for your own commit rules, sampler mixins and logits processors.", in_seed=False
    )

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
        """Checks any edits made to the lists and dicts, and returns settings that later edits do not change."""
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
        """The fields that are set. Lists come as tuples, so that the result shares none with these settings."""
        return {name: tuple(value) if name in LISTS else value for name, value in given_options(self).items()}

    def over(self, *defaults: "SamplingParams") -> "SamplingParams":
        """These settings, with each unset one taken from the first of `defaults` that has it."""
        merged = copy(self)  # both have been checked already
        for params in (*reversed(defaults), self):
            vars(merged).update(params._set_fields())
        return merged


def _is_unset(items: Any) -> bool:
    return items is None or (isinstance(items, UnsetList) and not items)


def _size_weights(given: Mapping[Any, Any]) -> dict[int, float]:
    """Checks `block_size_weights`. JSON gives the sizes as text, and Arrow adds other rows' sizes with no weight."""
    sizes = {str(size): weight for size, weight in given.items() if weight is not None}
    if not any(sizes.values()) or not all(
        re.fullmatch("[1-9][0-9]{0,5}", size) and isinstance(weight, int | float) and 0 <= weight < 1e30
        for size, weight in sizes.items()
    ):
        message = "block_size_weights must map positive sizes to weights of at least 0, not all of them 0"
        raise ParameterError("block_size_weights", message)
    return {int(size): float(weight) for size, weight in sizes.items()}


def _biases(given: Mapping[Any, Any]) -> dict[int, float]:
    """Checks `logit_bias`. As in `_size_weights`, an id may be text, and a bias may be missing."""
    biases = {str(token): bias for token, bias in given.items() if bias is not None}
    for token, bias in biases.items():
        is_number = isinstance(bias, Real) and not isinstance(bias, bool)
        if not (re.fullmatch("[0-9]{1,10}", token) and is_number and -100 <= bias <= 100):
            message = f"logit_bias must map token ids to numbers from -100 to 100; got {reprlib.repr({token: bias})}"
            raise ParameterError("logit_bias", message)
    return {int(token): float(bias) for token, bias in biases.items()}


def settings_in(*stages: Stage) -> frozenset[str]:
    """The names of the settings that act in these stages."""
    return frozenset(spec.name for spec in SETTINGS.values() if spec.stage in stages)


SETTINGS = {spec.name: spec for spec in options_of(SamplingParams)}
# `over` turns its lists into tuples, like those of `given`.
NEUTRAL = SamplingParams(**{name: spec.neutral for name, spec in SETTINGS.items() if spec.neutral is not None}).over()
