"""Reads what a folder says about decoding: special tokens and default settings."""

import logging

from unmask.decoders.base import Scheme
from unmask.errors import ModelError, ParameterError
from unmask.models.loading.folder import ModelFolder
from unmask.sampler.params import SamplingParams

logger = logging.getLogger(__name__)


def mask_id(folder: ModelFolder, *spellings: str) -> int:
    """From the tokenizer, by the family's spellings or its `mask_token`; else from config.json."""
    tokenizer = folder.tokenizer
    if tokenizer is None:  # dummy weights: any id will do, since being masked is a flag
        return folder.config.get("mask_token_id", folder.config.size("vocab_size") - 1)
    ids = [*map(tokenizer.id_of, spellings), tokenizer.pretrained.mask_token_id, *folder.config.ids("mask_token_id")]
    found = next((token for token in ids if token is not None), None)
    if found is None:
        raise ModelError(f"{folder.name} has no mask token: neither its tokenizer nor config.json names one")
    return found


def tokenizer_stop_ids(folder: ModelFolder) -> frozenset[int]:
    """The tokenizer's end-of-text id, for a family that stops at that alone; else the configs' ids."""
    token = folder.tokenizer.pretrained.eos_token_id if folder.tokenizer else None
    return folder.stop_ids() if token is None else frozenset({token})


def check_special_ids(scheme: Scheme, folder: ModelFolder, vocab_size: int, dummy: bool) -> None:
    """A stray end-of-text id gets only a warning if another can end an answer, or if the weights are random."""
    if scheme.mask_id >= vocab_size:
        raise ModelError(f"the mask id {scheme.mask_id} is outside the vocabulary of {folder.name}")
    if outside := {token for token in scheme.stop_ids if not 0 <= token < vocab_size}:
        files = [each.name for each in (folder.config, folder.generation_config) if each.ids("eos_token_id") & outside]
        source = " and ".join(files) or f"the tokenizer of {folder.name}"
        message = f"eos_token_id {min(outside)} in {source} is outside the vocabulary (0 to {vocab_size - 1})"
        if outside == scheme.stop_ids and not dummy:
            raise ModelError(f"{message}, so no answer could end")
        logger.warning("%s, so it ends no answer", message)


def decoding_defaults(folder: ModelFolder, family: SamplingParams) -> SamplingParams:
    """The family's defaults, under any `decoding_defaults` in config.json."""
    try:
        return SamplingParams(**folder.config.section("decoding_defaults")).over(family)
    except (TypeError, ParameterError) as error:
        raise ModelError(f"decoding_defaults in {folder.config.name} is not valid: {error}") from None


def sampling_defaults(folder: ModelFolder) -> SamplingParams:
    """generation_config.json, as transformers reads it: greedy unless it says `do_sample`."""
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
