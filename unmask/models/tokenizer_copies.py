"""Altered copies of a tokenizer, for escaped text and for text that continues other text. They share a vocabulary."""

import json
from collections.abc import Collection
from typing import Any

from tokenizers import AddedToken, Tokenizer

from unmask.models.markers import INSERTED

_WORD_LEVEL = {"type": "WordLevel", "vocab": {}, "unk_token": ""}  # stands in for the model while the rest is read


def altered_copy(backend: Tokenizer, escaped_ids: Collection[int] | None, continues: bool) -> Tokenizer:
    """A tokenizer that drops the escapes from the markers with `escaped_ids`, or puts no space before a text."""
    steps = {"normalizer": backend.normalizer, "pre_tokenizer": backend.pre_tokenizer}
    config = {name: None if step is None else json.loads(step.__getstate__()) for name, step in steps.items()}
    if continues:
        config = {name: step and _without_leading_space(step) for name, step in config.items()}
    if escaped_ids is not None:
        unescape = {"type": "Replace", "pattern": {"Regex": INSERTED}, "content": ""}
        config["normalizer"] = {"type": "Sequence", "normalizers": [unescape, *filter(None, [config["normalizer"]])]}
    copy = Tokenizer.from_str(json.dumps(config | {"model": _WORD_LEVEL}))
    copy.model = backend.model
    if backend.post_processor is not None:
        copy.post_processor = backend.post_processor
    # In this order they get the same ids. A marker must be looked for before the normalizer drops its escape.
    added = sorted(backend.get_added_tokens_decoder().items())
    copy.add_tokens([_unnormalized(token) if i in (escaped_ids or ()) else token for i, token in added])
    return copy


def _without_leading_space(step: dict[str, Any]) -> dict[str, Any]:
    """A step of normalizing or pre-tokenizing, made to neither add nor remove a space at the start of a text."""
    match step["type"]:
        case "Sequence":
            name = "normalizers" if "normalizers" in step else "pretokenizers"
            return step | {name: list(map(_without_leading_space, step[name]))}
        case "Prepend":
            return {"type": "Sequence", "normalizers": []}
        case "Strip":
            return step | {"strip_left": False}
        case "Metaspace":
            return step | {"prepend_scheme": "never"}
        case "ByteLevel":
            return step | {"add_prefix_space": False}
    return step


def _unnormalized(token: AddedToken) -> AddedToken:
    flags = {"single_word": token.single_word, "lstrip": token.lstrip, "rstrip": token.rstrip, "special": token.special}
    return AddedToken(token.content, normalized=False, **flags)
