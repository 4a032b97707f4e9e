"""Reads the `reasoning` section with which a config.json asks for hybrid reasoning."""

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Scheme
from unmask.decoders.hybrid import Hybrid
from unmask.errors import ModelError
from unmask.models.defaults import decoding_defaults, mask_id
from unmask.models.loading.folder import Config, ModelFolder

DEFAULTS = SamplingParams(commit="threshold", threshold=0.9, temperature=0.0)


def hybrid_scheme(folder: ModelFolder) -> Scheme:
    section, vocabulary = folder.config.section("reasoning"), folder.config.size("vocab_size")
    adaptive = _one_of(section, "mode", "adaptive", "fixed") == "adaptive"
    sizes = section["block_sizes"] if adaptive else section.get("block_sizes", [32])
    if not isinstance(sizes, list) or not sizes or any(type(size) is not int or size < 1 for size in sizes):
        raise ModelError(f"'block_sizes' in {section.name} must be a list of positive integers; got {sizes!r}")
    if not adaptive and len(sizes) > 1:
        raise ModelError(f"'block_sizes' in {section.name} must hold one size when the mode is 'fixed'")

    def token(config: Config, key: str) -> int:
        if type(config[key]) is not int or not 0 <= config[key] < vocabulary:
            raise ModelError(f"{key!r} in {config.name} must be a token id; got {config[key]!r}")
        return config[key]

    return Hybrid(
        defaults=decoding_defaults(folder, DEFAULTS),
        stop_ids=folder.stop_ids(),
        mask_id=mask_id(folder),
        block_sizes=tuple(sizes),
        size_ids={size: token(section.section("size_token_ids"), str(size)) for size in sizes if adaptive},
        think_id=token(section, "think_token_id"),
        end_id=token(section, "end_think_token_id"),
        padding_id=token(section, "thought_pad_token_id"),
        bidirectional_prompt=_one_of(section, "prompt_attention", "causal", "bidirectional") == "bidirectional",
    )


def _one_of(section: Config, key: str, *values: str) -> str:
    if section[key] not in values:
        raise ModelError(f"{key!r} in {section.name} must be {' or '.join(map(repr, values))}; got {section[key]!r}")
    return section[key]
