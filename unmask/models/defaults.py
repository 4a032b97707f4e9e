"""Reads what a folder says about decoding: special tokens and default settings."""

import logging

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Scheme
from unmask.errors import ModelError, ParameterError
from unmask.models.loading.folder import ModelFolder

logger = logging.getLogger(__name__)


def mask_id(folder: ModelFolder, *spellings: str) -> int:
    """The mask token's id: from config.json, or else the first of `spellings` in the tokenizer, or its `mask_token`."""
    ids: list[int | None] = [token for token in folder.config.ids("mask_token_id") if token >= 0]  # -1 means unset
    if tokenizer := folder.tokenizer:
        ids += [*map(tokenizer.id_of, spellings), tokenizer.pretrained.mask_token_id]
    elif folder.dummy:  # any id will do, since being masked is a flag
        ids.append(folder.config.size("vocab_size") - 1)
    found = next((token for token in ids if token is not None), None)
    if found is None:
        raise _unknown_token(folder, "mask token", "mask_token_id")
    return found


def tokenizer_stop_ids(folder: ModelFolder) -> frozenset[int]:
    """The tokenizer's end-of-text id, for a family that stops at that alone; else the configs' ids."""
    return folder.tokenizer_ids("eos") or folder.stop_ids()


def require_stop_ids(scheme: Scheme, folder: ModelFolder) -> None:
    """Refuses a masked model that could end no answer because its tokenizer is missing."""
    told = scheme.stop_ids or folder.tokenizer or "eos_token_id" in folder.config
    if scheme.mask_id >= 0 and not (told or folder.dummy):
        raise _unknown_token(folder, "end-of-text token", "eos_token_id")


def _unknown_token(folder: ModelFolder, token: str, key: str) -> ModelError:
    cause = "its tokenizer names none" if folder.tokenizer else "its tokenizer's files are missing"
    return ModelError(
        f"{folder.name} has no {token}: {cause}, and config.json has no {key}. "
        "Give the model's own tokenizer (--tokenizer), or add that key"
    )


def check_special_ids(scheme: Scheme, folder: ModelFolder, vocab_size: int) -> None:
    """Refuses special ids outside the vocabulary. If some stop id is valid, or the weights are random, it warns."""
    if scheme.mask_id >= vocab_size:
        raise ModelError(f"the mask id {scheme.mask_id} is outside the vocabulary of {folder.name}")
    if outside := {token for token in scheme.stop_ids if not 0 <= token < vocab_size}:
        files = [each.name for each in (folder.config, folder.generation_config) if each.ids("eos_token_id") & outside]
        source = " and ".join(files) or f"the tokenizer of {folder.name}"
        message = f"eos_token_id {min(outside)} in {source} is outside the vocabulary (0 to {vocab_size - 1})"
        if outside == scheme.stop_ids and not folder.dummy:
            raise ModelError(f"{message}, so no answer could end")
        logger.warning("%s, so it ends no answer", message)


def decoding_defaults(folder: ModelFolder, family: SamplingParams) -> SamplingParams:
    """The family's defaults. Any `decoding_defaults` in config.json replace them."""
    try:
        return SamplingParams(**folder.config.section("decoding_defaults")).over(family)
    except (TypeError, ParameterError) as error:
        raise ModelError(f"decoding_defaults in {folder.config.name} is not valid: {error}") from None


def sampling_defaults(folder: ModelFolder) -> SamplingParams:
    """The settings in generation_config.json. As in transformers, they are greedy unless it says `do_sample`."""
    config = folder.generation_config
    try:
        return SamplingParams(
            temperature=config.get("temperature", 1.0) if config.get("do_sample", False) else 0.0,
            top_k=config.get("top_k"),
            top_p=config.get("top_p"),
            repetition_penalty=config.get("repetition_penalty"),
            max_tokens=config.get("max_new_tokens"),
        )
    except ParameterError as error:
        raise ModelError(f"{config.name} is not valid: {error}") from None
