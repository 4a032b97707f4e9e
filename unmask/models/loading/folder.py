"""Finds a model's files and reads its JSON. No code from a model folder is ever run."""

import json
import logging
import math
import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from unmask.errors import ModelError, ParameterError
from unmask.models.loading.hub import fetch_if_present, fetch_large, fetch_small
from unmask.models.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

BUILT_IN = Path(__file__).parents[2] / "demo"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# A folder in the Hub's cache. The groups are the repository's name, without its owner, and any subfolder.
SNAPSHOT = re.compile(r"models--(?:[^/]+--)?([^/]+)/snapshots/[^/]+(.*)")

# By the type of a key's default: what its value must be.
_KINDS: dict[type, tuple[str, Callable[[Any], bool]]] = {
    bool: ("true or false", lambda value: value in (True, False)),
    int: ("an integer", lambda value: type(value) is int),
    float: ("a finite number, at least 0", lambda value: type(value) in (int, float) and 0 <= value < math.inf),
    str: ("a string", lambda value: isinstance(value, str)),
    list: ("a list", lambda value: isinstance(value, list)),
    dict: ("an object", lambda value: isinstance(value, dict)),
}
# Of config.json's vocab_size. Some published BERTs have a few per cent more rows than their vocab.txt has tokens.
LEAST_SHARE = 0.9


class Config(dict[str, Any]):
    """A JSON object from a model's folder. A missing or bad value raises `ModelError`, and null counts as missing."""

    def __init__(self, name: str, values: dict[str, Any]) -> None:
        super().__init__({key: value for key, value in values.items() if value is not None})
        self.name = name
        self.read: set[str] = set()  # the keys that were asked for

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def __missing__(self, key: str) -> Any:
        raise ModelError(f"{self.name} has no {key!r}")

    def get(self, key: str, default: Any = None, /) -> Any:
        """The key's value, which must be of its default's type. Otherwise "false" in quotes would count as true."""
        self.read.add(key)
        return super().get(key, default) if default is None or key not in self else self.typed(key, type(default))

    def typed(self, key: str, kind: type) -> Any:
        words, fits = _KINDS[kind]
        if not fits(value := self[key]):
            raise ModelError(f"{key!r} in {self.name} must be {words}; got {reprlib.repr(value)}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        value = self[key] if default is None or key in self else default
        if type(value) is not int or value < 1:
            raise ModelError(f"{key!r} in {self.name} must be a positive integer; got {value!r}")
        return value

    def require(self, **supported: Any) -> None:
        """Refuses a config that sets one of these keys to another value."""
        for key, value in supported.items():
            if self.get(key, value) != value:
                raise ModelError(f"{key}={self[key]!r} in {self.name} is not supported; only {value!r} is")

    def ignore(self, *keys: str) -> None:
        """Notes that these keys change no result of this model."""
        self.read.update(keys)

    def section(self, key: str) -> "Config":
        return Config(f"{key} in {self.name}", self.get(key, {}))

    def ids(self, key: str) -> frozenset[int]:
        """Token ids, which configs give as one or as a list."""
        value = super().get(key, [])
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise ModelError(f"{key!r} in {self.name} must be a token id or a list of them; got {reprlib.repr(value)}")
        return frozenset(ids)


@dataclass(frozen=True)
class ModelFolder:
    """A model's files, in a local folder or in the Hub's cache."""

    name: str  # as the user gave it
    path: Path
    on_hub: bool = False
    tokenizer_folder: "ModelFolder | None" = None  # where the tokenizer is, if not here
    chat_template: str | None = None  # in place of the tokenizer's
    dummy: bool = False  # its weights will be made up, so its special tokens need not be known
    adapter: "ModelFolder | None" = None  # merged into the weights
    draft_adapter: "ModelFolder | None" = None  # kept beside them

    @classmethod
    def find(cls, model: str, revision: str | None = None) -> "ModelFolder":
        """Finds a built-in name, a folder or a Hub id. It fetches only the small files, and no weights yet."""
        built_in = {config.parent.name: config.parent for config in BUILT_IN.glob("*/config.json")}
        path = built_in.get(model, Path(model).expanduser())
        if model and path.is_dir():
            if revision:
                raise ParameterError("revision", f"revision applies to Hub models, and {model!r} is a folder")
            return cls(model, path)
        failure = f"model {model!r} is not built in, is not a folder, and could not be fetched from the Hub"
        return cls(model, fetch_small(model, revision, ["*.json", "*.jinja", "merges.txt", "vocab.txt"], failure), True)

    @property
    def own_names(self) -> set[str]:
        """What the model is called, in lower case: the repository's name, or the folder's and that of a link to it.

        The folders above it do not count, since they are often named for a whole project or for another run.
        """
        names = set()
        for path in (self.path, self.path.resolve()):
            cached = SNAPSHOT.search(path.as_posix()) if ".." not in path.parts else None
            names.add("".join(cached.groups()) if cached else path.name)
        return {name.lower() for name in names}

    def with_tokenizer(self, name: str | None, revision: str | None, chat_template: str | None) -> "ModelFolder":
        is_own = name in (None, self.name) and revision is None
        other = None if is_own else ModelFolder.find(name or self.name, revision)
        folder = replace(self, tokenizer_folder=other, chat_template=chat_template)
        if (other or chat_template) and folder.tokenizer is None:
            raise ModelError(f"{(other or self).name} has no tokenizer")
        folder._check_template()
        return folder

    def _check_template(self) -> None:
        fault = self.tokenizer and self.tokenizer.template_fault()
        if self.chat_template:
            if fault:
                raise ParameterError("chat_template", f"chat_template {fault}")
            return
        file = (self.tokenizer_folder or self).path / "chat_template.jinja"
        if not file.exists():
            file = file.with_name("tokenizer_config.json")
        elif not file.stat().st_size:
            fault = "is empty"
        if fault:
            cure = "download it again, or give another as chat_template"
            raise ModelError(f"the chat template in {file} {fault}; {cure}")

    def fetch_weights(self) -> None:
        if not self.on_hub or all((self.path / file).is_file() for file in self.weight_files()):
            return
        if (self.path / INDEX).exists():
            fetch_if_present(self.name, self.path, WEIGHTS)
        fetch_large(self.name, self.path, sorted(self.weight_files()))

    def fetch(self, *patterns: str) -> None:
        """Fetches a Hub model's small files that match, if there are any."""
        if self.on_hub:
            patterns = ("config.json", *patterns)  # the Hub's client warns when nothing matches
            fetch_small(self.name, self.path.name, patterns, f"{self.name} could not be fetched from the Hub")

    def weight_files(self) -> set[str]:
        """model.safetensors if it is there, or else the files that the index lists. transformers chooses alike."""
        return set(self.shard_of().values()) or {WEIGHTS}

    def shard_of(self) -> dict[str, str]:
        """The file of each tensor, by the index. Empty if no index applies."""
        if (self.path / WEIGHTS).is_file() or not (self.path / INDEX).exists():
            return {}
        if not (listed := self.read(INDEX).section("weight_map")):
            raise ModelError(f"{self.path / INDEX} lists no tensor; download it again")
        return {name: listed.typed(name, str) for name in listed}

    def read(self, file: str) -> Config:
        """A JSON file; an empty object if there is none."""
        path = self.path / file
        try:
            values = json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise ModelError(f"{path} is not valid JSON: {error}") from None
        if not values and path.is_symlink() and not path.exists():  # the Hub's cache is made of links
            raise ModelError(f"{path} is a link to a file that is gone; download it again")
        if not isinstance(values, dict):
            raise ModelError(f"{path} must hold a JSON object")
        return Config(str(path), values)

    @cached_property
    def config(self) -> Config:
        if not (self.path / "config.json").exists():
            raise ModelError(f"{self.name} has no config.json, so it is not a model")
        return self.read("config.json")

    @cached_property
    def generation_config(self) -> Config:
        return self.read("generation_config.json")

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        tokenizer = (self.tokenizer_folder or self)._read_tokenizer()
        return tokenizer.with_template(self.chat_template) if tokenizer and self.chat_template else tokenizer

    def _read_tokenizer(self) -> Tokenizer | None:
        settings = self.read("tokenizer_config.json")
        generic = settings.get("tokenizer_class") in (None, "PreTrainedTokenizerFast", "TokenizersBackend")
        stock = not generic and "auto_map" not in settings  # with `auto_map`, the class is code in the folder
        if (self.path / "merges.txt").exists() and not self._has("tokenizer.json", "vocab.json"):
            raise ModelError(f"{self.name} has merges.txt but no vocab.json; download it again")
        try:
            tokenizer = Tokenizer.load(self.path, self.read("config.json").get("model_type", ""), stock)
        except ModelError:  # transformers does not say which file it could not parse
            for file in ("tokenizer.json", "vocab.json", "added_tokens.json", "special_tokens_map.json"):
                self.read(file)
            raise
        if tokenizer is None and self._has("tokenizer_config.json", "vocab.json"):
            logger.warning("%s lacks tokenizer.json or merges.txt, so it takes and returns token ids only", self.name)
        elif tokenizer and not self._has("tokenizer.json"):
            _check_whole(self.path, tokenizer, self.read("config.json").get("vocab_size", 0))
        return tokenizer

    def _has(self, *any_of: str) -> bool:
        return any((self.path / file).exists() for file in any_of)

    def stop_ids(self) -> frozenset[int]:
        """The end-of-text ids of both configs, or the tokenizer's if they have none."""
        return self.generation_config.ids("eos_token_id") | self.config.ids("eos_token_id") or self.tokenizer_ids("eos")

    def tokenizer_ids(self, role: str) -> frozenset[int]:
        """The id of the tokenizer's "eos" or "pad" token, if there is one."""
        spelling = self.tokenizer and self.tokenizer.pretrained.special_tokens_map.get(f"{role}_token")
        token = self.tokenizer.id_of(spelling) if self.tokenizer and spelling else None
        return frozenset() if token is None else frozenset({token})


def _check_whole(folder: Path, tokenizer: Tokenizer, vocab_size: int) -> None:
    """Refuses a merges.txt or a vocab.txt that was cut short. Unlike JSON, half of such a file still parses."""
    if (file := folder / "merges.txt").exists():
        lost = _token_without_its_merge(file, tokenizer)
        fault = lost and f"no line of it makes {lost!r}, which vocab.json has"
    else:
        file, count = folder / "vocab.txt", tokenizer.backend.get_vocab_size()
        fault = f"it has {count} tokens, and config.json {vocab_size}" if count < LEAST_SHARE * vocab_size else None
    if fault:
        raise ModelError(f"{file} is cut short: {fault}. Download it again, or give another tokenizer (--tokenizer)")


def _token_without_its_merge(merges: Path, tokenizer: Tokenizer) -> str | None:
    """The first token that is two others joined, and that no merge makes. Reserved tokens are not such pairs."""
    ids = tokenizer.backend.get_vocab(with_added_tokens=False)
    made = set(merges.read_text(encoding="utf-8").replace(" ", "").split("\n"))
    added = {token.content for token in tokenizer.backend.get_added_tokens_decoder().values()}
    for token in sorted(ids.keys() - made - added, key=ids.get):
        if any(token[:cut] in ids and token[cut:] in ids for cut in range(1, len(token))):
            return token
    return None
