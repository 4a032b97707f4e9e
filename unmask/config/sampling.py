"""A request's decoding settings."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal

from unmask.config.foreign import SAMPLING
from unmask.config.options import Stage, option, options_of, used_as_in_vllm, validate
from unmask.config.registered import commit_rules
from unmask.config.structured import StructuredOutputsParams
from unmask.errors import ParameterError

MAX_LOGPROBS = 64
MAX_WEIGHTED_SIZE = 999_999  # in `block_size_weights`
ALWAYS_LISTS = ("stop", "stop_token_ids", "bad_words")  # as in vLLM, these are lists even when they are not set


class UnsetList(list[Any]):
    """The value of a list that was not given, so that scripts can append to it. While empty, it counts as unset."""


@used_as_in_vllm(SAMPLING)
@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate an answer. None means the model's default. A setting that would have no effect is refused."""

    max_tokens: int | None = option(
        None,
        "The most tokens to generate, within the context.",
        low=1,
        in_seed=False,
        not_with="gaps",
        sizes=True,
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
        None, "{token id: a number from -100 to 100 to add to its logit}.", low=-100, high=100, neutral={}, stage="ban"
    )
    allowed_token_ids: Sequence[int] | None = option(None, "The only tokens that the answer may have.", stage="ban")
    bad_words: Sequence[str] | None = option(None, "Words that the answer must not contain.", neutral=(), stage="ban")
    min_tokens: int | None = option(
        None, "The fewest tokens to generate before a stop.", low=0, neutral=0, stage="ban", not_with="gaps"
    )
    seed: int | None = option(None, "Makes the draws repeatable.", low=-(2**63), high=2**64 - 1, in_score=True)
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
        None,
        "Requests share the prefix cache only if their salts are equal.",
        in_seed=False,
        per_request=True,
        in_score=True,
    )
    structured_outputs: Mapping[str, Any] | StructuredOutputsParams | None = option(
        None,
        "The answer's form: one of `json` (a schema), `regex`, `choice`, `grammar` or `json_object`.",
        per_request=True,
    )

    mode: Literal["diffusion", "autoregressive", "self_speculation"] | None = option(
        None, "How Nemotron-Labs-Diffusion decodes.", stage="decoder", in_score=True, sizes=True
    )
    block_size: int | None = option(
        None, "Tokens that are denoised together.", low=1, high=2**20, stage="decoder", in_score=True, sizes=True
    )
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
        None, "Consecutive blocks to denoise at once.", low=1, high=1024, neutral=1, stage="decoder", sizes=True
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
        None,
        "The strength of classifier-free guidance; 0 is none.",
        low=0,
        high=100,
        neutral=0.0,
        stage="decoder",
        in_score=True,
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
        None,
        "{size: weight}: a reasoning model skips thinking, and draws its block sizes from these.",
        low=0,
        stage="decoder",
        sizes=True,
    )

    # Not in the seed, because the text of an object can differ between runs.
    extra_args: Mapping[str, Any] | None = option(
        None, "Settings for your own commit rules, sampler mixins and logits processors.", in_seed=False
    )

    def __post_init__(self) -> None:
        values = vars(self)
        if isinstance(self.stop, str) and not self.stop:  # clients send it for none
            values["stop"] = ()
        values.update({name: None for name in ALWAYS_LISTS if _is_unset(values[name])})
        validate(self)
        if self.structured_outputs is not None:
            values["structured_outputs"] = StructuredOutputsParams.of(self.structured_outputs)
        if "" in (self.stop or ()):
            raise ParameterError("stop", "stop must not hold an empty string")
        if not all(word.strip() for word in self.bad_words or ()):
            raise ParameterError("bad_words", "bad_words must not hold a blank string")
        if self.allowed_token_ids == ():
            raise ParameterError("allowed_token_ids", "allowed_token_ids must hold at least one token")
        weights = self.block_size_weights
        if weights is not None and (not any(weights.values()) or 0 in weights or max(weights) > MAX_WEIGHTED_SIZE):
            message = f"block_size_weights must have sizes from 1 to {MAX_WEIGHTED_SIZE:,}, and a weight above 0"
            raise ParameterError("block_size_weights", message)
        values.update({name: list(value) for name, value in values.items() if type(value) is tuple})
        values.update({name: UnsetList() for name in ALWAYS_LISTS if values[name] is None})

    def checked(self) -> "SamplingParams":
        """Checks any edits made to the lists and dicts, and returns settings with their own copies of those."""
        if not any(isinstance(value, tuple | dict) for value in self.set_fields().values()):
            return self
        own = self.having()
        own.__post_init__()
        return own

    def clone(self) -> "SamplingParams":
        return deepcopy(self)

    def having(self, **values: Any) -> "SamplingParams":
        """A copy with these values, which must be valid already. Unlike `dataclasses.replace`, it checks nothing."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **values)
        return changed

    def given(self) -> dict[str, Any]:
        """The fields that are set, as values that JSON can hold."""
        given = self.set_fields()
        if isinstance(self.structured_outputs, StructuredOutputsParams):
            given["structured_outputs"] = self.structured_outputs.given()
        return given

    def set_fields(self) -> dict[str, Any]:
        """The fields that are set. Lists come as tuples and dicts as copies, so that the result shares neither."""
        return {
            name: tuple(value) if isinstance(value, list) else dict(value) if type(value) is dict else value
            for name, value in vars(self).items()
            if value is not None and value != SETTINGS[name].default and not _is_unset(value)
        }

    def over(self, *defaults: "SamplingParams") -> "SamplingParams":
        """These settings, with each unset one taken from the first of `defaults` that has it."""
        values: dict[str, Any] = {}
        for params in (*reversed(defaults), self):
            values |= params.set_fields()
        return self.having(**values)


def _is_unset(value: Any) -> bool:
    return type(value) is UnsetList and not value


def settings_in(*stages: Stage) -> frozenset[str]:
    """The names of the settings that act in these stages."""
    return frozenset(spec.name for spec in SETTINGS.values() if spec.stage in stages)


SETTINGS = {spec.name: spec for spec in options_of(SamplingParams)}
SCORING_SETTINGS = tuple(name for name, spec in SETTINGS.items() if spec.in_score)
# Each setting at the value that asks for nothing. `over` turns its lists into tuples, to compare with `given`'s.
NEUTRAL = SamplingParams(**{name: spec.neutral for name, spec in SETTINGS.items() if spec.neutral is not None}).over()
