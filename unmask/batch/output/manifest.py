"""OUTPUT.job says which input, model and settings an output belongs to."""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash
from pydantic import TypeAdapter

from unmask.batch.input.files import Shard, digest
from unmask.batch.options import RowOptions
from unmask.batch.output.files import journal_of, replacing
from unmask.batch.output.lines import Fingerprints
from unmask.config.engine import EngineConfig
from unmask.config.options import flag_of, given_options
from unmask.errors import ParameterError

if TYPE_CHECKING:
    from unmask.models.loading.folder import ModelFolder

# The version covers this file, the output's lines, and how rows are numbered and seeded. In version 1 the output is
# JSON Lines whatever its name. Version 2 writes Parquet in format 1, and version 3 in format 2.
VERSION = 3

Decoding = dict[str, Any]  # what the model's name or the device can decide: a `variant`, FP8 activations, a block size

# A job may resume with other values of these engine options. The model is compared by its files, and the rest change
# only speed or rounding. Any option that is not listed counts as changing answers.
MAY_CHANGE = (
    *("model", "revision", "device", "backend", "tensor_parallel_size", "enforce_eager", "enable_prefix_caching"),
    *("max_num_seqs", "max_num_batched_tokens", "page_size", "num_pages", "gpu_memory_utilization"),
)
LIMITS = ("max_model_len", "max_tokens")  # with --retry-failed these may change too, since they cut answers short
_NOT_THE_USERS = {"unmask", "torch", *sys.stdlib_module_names}  # these may be upgraded between runs
MODEL_FILES = (
    *("config.json", "generation_config.json", "hf_quant_config.json", "model*.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "vocab.json", "vocab.txt", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "processor_config.json", "preprocessor_config.json"),
)


class Identity(NamedTuple):
    """What a job's engines say about the model that they loaded."""

    model: str  # a digest of its files
    decoding: Decoding
    description: str  # a line for the user


@dataclass(frozen=True, kw_only=True)
class Manifest:
    version: int = VERSION
    input: str  # a digest of its files' bytes
    model: str | None = None  # a digest of its files, known once it is loaded
    model_name: str  # only for messages, since a model may move
    settings: dict[str, Any]  # only those that were given, so that options added later do not stop a resume
    decoding: Decoding | None = None  # known once the model is loaded, and None in a job that began without it
    fingerprints: Fingerprints | None = field(default_factory=dict)  # None in a job that began without them
    code: dict[str, str] = field(default_factory=dict)  # digests of the user's mixins and logits processors, by name
    tables: list[str] = field(default_factory=list)  # digests of the Parquet file as the job last wrote it, and before
    has_stale_cuts: bool = False  # a limit was raised, and the finished output may still have answers that it cut

    def save(self, output: Path) -> None:
        with replacing(path_of(output)) as scratch:
            scratch.write_text(json.dumps(asdict(self), indent=2) + "\n")

    def after(self, stored: "Manifest", saved: Path, retrying: bool, inputs: Sequence[str]) -> "Manifest":
        """This run's manifest, carried on from the stored one. Refuses to go on from rows that another job wrote.

        `saved` is the file that has those rows. `inputs` has the digests of the input's first file, its first two, and
        so on, since files may be added after the last one.
        """
        if stored.input not in inputs:
            raise _refusal(saved, "it answers another input, or the input has changed since")
        if self.model not in (None, stored.model):
            raise _refusal(saved, f"it comes from another model ({stored.model_name}), or the model's files changed")
        before, now = stored.settings, self.settings
        if stored.decoding and self.decoding is not None:
            before, now = stored.decoding | before, self.decoding | now
        changes = {
            name: f"{flag_of(name)} was {_shown(before.get(name))} and is now {_shown(now.get(name))}"
            for name in sorted(before | now)
            if before.get(name) != now.get(name) and not (retrying and name in LIMITS)
        }
        if changes:
            hint = ", which only --retry-failed allows" if changes.keys() <= set(LIMITS) else ""
            raise _refusal(saved, f"it was made with other settings ({'; '.join(changes.values())}){hint}")
        if edited := [name for name, code in self.code.items() if stored.code.get(name, code) != code]:
            raise _refusal(saved, f"the code of {edited[0]} has changed since")
        stale = stored.has_stale_cuts or self.raises_a_limit_of(stored)
        return replace(
            self, version=stored.version, fingerprints=stored.fingerprints, tables=stored.tables, has_stale_cuts=stale
        )

    def raises_a_limit_of(self, earlier: "Manifest") -> bool:
        """Whether an answer may now be longer. By default the context is at its longest, and `max_tokens` varies."""
        now, before = self.settings, earlier.settings
        if now.get("max_model_len", math.inf) > before.get("max_model_len", math.inf):
            return True
        tokens, tokens_before = now.get("max_tokens"), before.get("max_tokens")
        return tokens != tokens_before and (tokens is None or tokens_before is None or tokens > tokens_before)


def stored_manifest(output: Path, saved: Path | None) -> Manifest | None:
    """The manifest of the job that wrote the rows in `saved`. None if there are no rows, and so a new job begins."""
    path, stored = path_of(output), _load(path_of(output))
    if saved and isinstance(stored, str):
        raise _refusal(saved, stored)
    if isinstance(stored, str) and path.exists() and path.stat().st_size:
        raise ParameterError("output", f"{path} is in the way of the job's own record; give another --output")
    return stored if saved and isinstance(stored, Manifest) else None


def version_at(output: Path) -> int:
    """The version of the job that has saved rows at this output, or today's if none has."""
    begun = any(file.is_file() and file.stat().st_size for file in (output, journal_of(output)))
    return stored.version if begun and isinstance(stored := _load(path_of(output)), Manifest) else VERSION


def path_of(output: Path) -> Path:
    return output.with_name(output.name + ".job")


def answer_settings(config: EngineConfig, options: RowOptions, shards: Sequence[Shard]) -> dict[str, Any]:
    """The settings that are given and change answers, as they read back from JSON. Classes are stored by name."""
    settings = {name: value for name, value in given_options(config).items() if name not in MAY_CHANGE}
    if config.quantize_activations is False:  # older jobs left it out, so it is compared through `decoding`
        del settings["quantize_activations"]
    settings |= {name: value for name, value in options.params.given().items() if name != "cache_salt"}
    settings |= given_options(options.columns)
    own = {
        "input_format": ",".join(dict.fromkeys(shard.format for shard in shards)),
        "delimiter": shards[0].options.delimiter,
        "no_quoting": shards[0].options.quoting is False,
        "served_model_name": options.model_name,
    }
    own |= {name: json.dumps(value) for name, value in options.tool_fields.items()}  # as text, for the keys' order
    settings |= {name: value for name, value in own.items() if value}
    return json.loads(json.dumps(settings, default=lambda cls: cls.__name__))


def code_digests(config: EngineConfig) -> dict[str, str]:
    """For each of the user's classes, a digest of the files that define it and its bases, other than unmask's own."""
    digests = {}
    for cls in (*config.sampler_mixins, *config.logits_processors):
        names = dict.fromkeys(base.__module__ for base in cls.__mro__)
        files = (_source_of(name) for name in names if name.partition(".")[0] not in _NOT_THE_USERS)
        texts = [file.read_bytes().replace(b"\r\n", b"\n") for file in files if file.is_file()]
        digests[cls.__name__] = xxhash.xxh3_128_hexdigest(b"\0".join(texts))
    return digests


def _source_of(module: str) -> Path:
    """A module's file. A class that a flag loaded from FILE.py has that path as the name of its module."""
    return Path(getattr(sys.modules.get(module), "__file__", None) or module)


def model_digest(folder: "ModelFolder") -> str:
    from unmask.models.loading.adapter import CONFIG, WEIGHTS  # it imports torch

    found = {file for pattern in MODEL_FILES for file in folder.path.glob(pattern)}
    files = sorted(file for file in found | {folder.path / name for name in folder.weight_files()} if file.is_file())
    if other := folder.tokenizer_folder:
        files += sorted(file for name in MODEL_FILES if "*" not in name for file in other.path.glob(name))
    if adapter := folder.adapter:
        files += [adapter.path / CONFIG, adapter.path / WEIGHTS]
    return xxhash.xxh3_128_hexdigest(" ".join(map(digest, files)).encode())


def _load(path: Path) -> Manifest | str:
    """The stored manifest, or why there is none."""
    try:
        values = json.loads(path.read_bytes())
        if values["version"] not in range(1, VERSION + 1):
            return f"it has format version {values['version']}, and this unmask knows those up to {VERSION}"
        return TypeAdapter(Manifest).validate_python({"fingerprints": None} | values)
    except FileNotFoundError:
        return f"it is not empty, and there is no {path.name} to say which job wrote it"
    except (ValueError, KeyError, TypeError):
        return f"{path.name} is damaged"


def _refusal(path: Path, cause: str) -> ParameterError:
    return ParameterError("output", f"cannot resume {path}: {cause}. Give another --output, or delete it to start over")


def _shown(value: Any) -> str:
    text = "not given" if value is None else json.dumps(value)
    return text if len(text) <= 200 else f"{text[:200]}... ({len(text):,} characters)"
