"""A model's tokenizer and chat template."""

import json
import re
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import tokenizers
from jinja2 import TemplateSyntaxError

from unmask.config.engine import is_jinja
from unmask.errors import ModelError, ParameterError
from unmask.models.markers import ESCAPE, INNER_TAGS, INSERTED, Markers
from unmask.sampler.grammar.vocabulary import bytes_of

Message = Mapping[str, Any]
_WORD_LEVEL = {"type": "WordLevel", "vocab": {}, "unk_token": ""}  # stands in for the model while the rest is read


class Tokenizer:
    """Wraps transformers' tokenizer. Several threads may use it, since nothing here changes that tokenizer."""

    def __init__(self, pretrained: Any, template_defaults: Mapping[str, Any] | None = None) -> None:
        self.pretrained = pretrained  # transformers' tokenizer
        self._template_defaults = dict(template_defaults or {})  # for the variables that a caller does not give
        self.backend = pretrained.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self._pieces: dict[tuple[int, bool], str] = {}
        self._copies = {(False, False): self.backend}  # by whether the text is escaped, and whether it continues
        if isinstance(pretrained.chat_template, str):  # an editor's byte-order mark would open every conversation
            pretrained.chat_template = pretrained.chat_template.removeprefix("\ufeff")

    @classmethod
    def load(cls, path: Path, model_type: str | None = None, stock: bool = False) -> "Tokenizer | None":
        """Reads a folder's tokenizer, or gives None if it has none.

        `stock` says that the folder names one of transformers' own tokenizer classes. That class is then used, because
        it may split text differently from tokenizer.json, and the model's other users get it.
        """
        file = next((name for name in ("tokenizer.json", "merges.txt", "vocab.txt") if (path / name).exists()), None)
        if file is None:
            return None
        import transformers  # slow, and token-id prompts do without

        # A bare vocabulary does not say how to split text. All families with merges.txt split as Qwen2, except RoBERTa.
        options = {}
        if file == "tokenizer.json" and stock:
            # It needs only the model's type. Left to read the config, it would import much of torch's compiler.
            kind, options = transformers.AutoTokenizer, {"config": transformers.PreTrainedConfig(model_type=model_type)}
        elif file == "tokenizer.json":
            kind = transformers.PreTrainedTokenizerFast
        elif file == "vocab.txt":
            kind = transformers.BertTokenizer
        else:
            kind = transformers.RobertaTokenizer if model_type == "roberta" else transformers.Qwen2Tokenizer
        try:
            return cls(kind.from_pretrained(path, trust_remote_code=False, **options))
        except Exception as error:  # the tokenizers library raises plain Exception
            raise ModelError(f"the tokenizer in {path / file} cannot be read: {error}") from error

    def with_template(self, template: str) -> "Tokenizer":
        """The same vocabulary under another chat template: Jinja text, or the name of one that the model has."""
        if isinstance(named := self.pretrained.chat_template, dict) and isinstance(template, str):
            template = named.get(template, template)
        if not isinstance(template, str) or not is_jinja(template):
            message = f"chat_template must be the text of a Jinja template; got {reprlib.repr(template)}"
            raise ParameterError("chat_template", message)
        pretrained = copy(self.pretrained)
        pretrained.chat_template = template
        return Tokenizer(pretrained, self._template_defaults)

    def template_fault(self) -> str | None:
        """Why the chat template can work for no conversation at all, or None."""
        own = self.pretrained.chat_template
        templates = [own.get("default"), own.get("tool_use")] if isinstance(own, dict) else [own]
        return next(filter(None, map(self._fault_of, filter(None, templates))), None)

    def _fault_of(self, template: str) -> str | None:
        fault = None
        for lead in ([{"role": "system", "content": "?"}], []):  # some templates need a system turn, and some refuse it
            chats = [[*lead, {"role": "user", "content": text}] for text in ("Hello.", "What is 2 + 2?")]
            try:
                first, second = self.pretrained.apply_chat_template(
                    chats, chat_template=template, tokenize=False, add_generation_prompt=True
                )
            except TemplateSyntaxError as error:
                return f"is not valid Jinja at line {error.lineno}: {error.message}"
            except Exception:  # noqa: BLE001 - it may need more turns. If it is broken, each chat is told why
                continue
            if first != second:
                return None
            fault = f"never shows the user's message: every chat would read {reprlib.repr(first)}"
        return fault

    def encode(
        self, text: str, add_special_tokens: bool = True, *, escaped: bool = False, continues: bool = False
    ) -> list[int]:
        """The text's tokens. If it is `escaped`, the markers that `markers` escaped in it stay text.

        Some tokenizers put a space before every text. One that `continues` other text gets none.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ParameterError("prompt", f"the prompt is not valid Unicode at character {error.start}") from None
        if escaped and ESCAPE in text:
            return [token for token, _ in self.located(text, add_special_tokens, continues)]
        encoder = self._copy_for(False, continues)
        return encoder.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids  # frees the GIL

    def located(self, text: str, add_special_tokens: bool, continues: bool = False) -> list[tuple[int, range]]:
        """Each token of an escaped text, with the characters that it comes from."""
        encoder = self._copy_for(ESCAPE in text, continues)
        (encoding,) = encoder.encode_batch([text], add_special_tokens=add_special_tokens)
        tokens: list[tuple[int, range]] = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            ids = [token]
            if token in self._marker_ids and ESCAPE in text[start:end]:  # a Unigram model has its markers as words too
                ids = [piece.id for letter in self._marker_ids[token] for piece in encoder.model.tokenize(letter)]
            tokens += [(i, range(start, end)) for i in ids]
        return tokens

    def _copy_for(self, escaped: bool, continues: bool) -> Any:
        if (key := (escaped, continues)) not in self._copies:
            self._copies[key] = _altered_copy(self.backend, self._marker_ids if escaped else None, continues)
        return self._copies[key]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.backend.decode(ids, skip_special_tokens=skip_special_tokens)

    def id_of(self, token: str) -> int | None:
        return self.backend.token_to_id(token)

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = True, **variables: Any) -> str:
        """A conversation's text under the chat template, which transformers runs in Jinja's sandbox."""
        if not self.pretrained.chat_template:
            raise ParameterError("messages", "this model has no chat template; send it a plain prompt")
        variables = self._template_defaults | variables
        try:
            return self.pretrained.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=add_generation_prompt, **variables
            )
        except TemplateSyntaxError as error:
            message = f"chat_template is not valid Jinja at line {error.lineno}: {error.message}"
            raise ParameterError("chat_template", message) from None
        except Exception as error:  # noqa: BLE001 - a template is a program, and can fail in any way
            raise ParameterError("messages", f"the model's chat template refuses these messages: {error}") from None

    @cached_property
    def turn_end_ids(self) -> frozenset[int]:
        """The added token with which the template closes an assistant's turn. Many configs do not list it."""
        marker = "\N{REPLACEMENT CHARACTER}answer\N{REPLACEMENT CHARACTER}"
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": marker}]
        try:
            tail = self.render(turns, add_generation_prompt=False).partition(marker)[2].lstrip()
        except ParameterError:  # it may still take the user's conversation
            return frozenset()
        return frozenset(self.encode(tail, add_special_tokens=False)[:1]) & set(self.backend.get_added_tokens_decoder())

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The spelling of each token that `skip_special_tokens` hides."""
        return {i: token.content for i, token in self.backend.get_added_tokens_decoder().items() if token.special}

    @cached_property
    def markers(self) -> Markers:
        """The tokens that users' text must not turn into."""
        return Markers(self._marker_ids.values())

    @cached_property
    def outer_markers(self) -> Markers:
        """`markers` without the tags of thoughts and calls, which an assistant's or system message may contain."""
        return Markers(set(self._marker_ids.values()) - INNER_TAGS)

    @cached_property
    def _marker_ids(self) -> dict[int, str]:
        """The special tokens, and the tags that the template frames turns with, which are not always marked special."""
        tags = set(re.findall(r"<[^<>\s]+>|\[/?[A-Z_]+\]", str(self.pretrained.chat_template))) - INNER_TAGS
        added = self.backend.get_added_tokens_decoder()
        return self.special_tokens | {i: token.content for i, token in added.items() if token.content in tags}

    @cached_property
    def is_byte_level(self) -> bool:
        """Whether a text is just the bytes of its tokens, one after another."""
        return type(self.backend.decoder).__name__ == "ByteLevel"

    @cached_property
    def spaces_every_word(self) -> bool:
        """Whether decoding puts a space before a word that was encoded without one, as WordPiece does."""
        return self.continuation(self.encode("a", add_special_tokens=False, continues=True)).startswith(" ")

    @cached_property
    def token_bytes(self) -> Callable[[int], bytes]:
        """Looks up a token's bytes, once for each token. An id past the tokenizer's vocabulary has none."""
        return cache(lambda token: bytes_of(self, token, self.piece(token, False)))

    @cached_property
    def has_token(self) -> Callable[[int], bool]:
        """Whether the tokenizer has an id. A model's vocabulary is often padded past it."""
        return cache(lambda token: self.backend.id_to_token(token) is not None)

    @cached_property
    def byte_tokens(self) -> dict[int, bytes]:
        """The tokens, such as <0x0A>, with which a byte-fallback tokenizer spells what its vocabulary lacks."""
        ids = {byte: self.id_of(f"<0x{byte:02X}>") for byte in range(256)}
        return {i: bytes([byte]) for byte, i in ids.items() if i is not None and "<0x" not in self.decode([i], False)}

    @cached_property
    def lead_in(self) -> tuple[list[int], int]:
        """Tokens to put before an answer's while decoding, and their text's length.

        Some decoders drop the space at the start of a text, but an answer continues one.
        """
        ids = self.encode("a", add_special_tokens=False)
        return ids, len(self.decode(ids))

    @cached_property
    def wrapping(self) -> tuple[list[int], list[int]]:
        """The special tokens that `encode` puts before and after a text."""
        bare, wrapped = self.lead_in[0], self.encode("a")
        start = wrapped.index(bare[0])
        return wrapped[:start], wrapped[start + len(bare) :]

    def continuation(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """The tokens' text, as it reads in the middle of other text."""
        lead_in, length = self.lead_in
        return self.decode([*lead_in, *ids], skip_special_tokens)[length:]

    def piece(self, token: int, skip_special_tokens: bool = True) -> str:
        if (key := (token, skip_special_tokens)) not in self._pieces:
            self._pieces[key] = self.continuation([token], skip_special_tokens)
        return self._pieces[key]


def _altered_copy(backend: Any, escaped_ids: Collection[int] | None, continues: bool) -> Any:
    """A copy that drops the escapes from the markers with `escaped_ids`, or puts no space before a text.

    It shares the vocabulary, which is slow to copy.
    """
    steps = {"normalizer": backend.normalizer, "pre_tokenizer": backend.pre_tokenizer}
    config = {name: None if step is None else json.loads(step.__getstate__()) for name, step in steps.items()}
    if continues:
        config = {name: step and _without_leading_space(step) for name, step in config.items()}
    if escaped_ids is not None:
        unescape = {"type": "Replace", "pattern": {"Regex": INSERTED}, "content": ""}
        config["normalizer"] = {"type": "Sequence", "normalizers": [unescape, *filter(None, [config["normalizer"]])]}
    copy = tokenizers.Tokenizer.from_str(json.dumps(config | {"model": _WORD_LEVEL}))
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


def _unnormalized(token: tokenizers.AddedToken) -> tokenizers.AddedToken:
    flags = {"single_word": token.single_word, "lstrip": token.lstrip, "rstrip": token.rstrip, "special": token.special}
    return tokenizers.AddedToken(token.content, normalized=False, **flags)
