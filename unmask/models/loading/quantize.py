"""Writes a quantized copy of a checkpoint."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from unmask.config.engine import EngineConfig
from unmask.errors import ModelError, ParameterError
from unmask.kernels.formats import DEFAULT_FORMAT, format_named
from unmask.kernels.formats.base import QuantizedTensor
from unmask.models.loading.build import outline
from unmask.models.loading.folder import INDEX, WEIGHTS, ModelFolder
from unmask.models.loading.layouts import FORMAT_KEY, FORMAT_VERSION, WRITTEN, declared_layout
from unmask.models.registry import VARIANT_KEY, family_of, variant_of

SHARD_BYTES = 2 * 10**9  # one shard is in memory at a time
# Other engines run the code that `auto_map` names, which may read a vocabulary of its own. Here it is only copied.
CODE = (".py", ".model", ".tiktoken")


def quantize_checkpoint(
    model: str,
    output: str | Path,
    layout: str | None = None,
    revision: str | None = None,
    shard_bytes: int = SHARD_BYTES,
    variant: str | None = None,
    quantization: str | None = None,
) -> int:
    """Quantizes the matrices that loading with `quantization` would, and returns the size of the weights in bytes.

    `output` appears complete or not at all.
    """
    output = Path(output).expanduser().resolve()
    quantization = quantization or DEFAULT_FORMAT
    if not (layouts := WRITTEN.get(format_named(quantization).name)):
        raise ParameterError("quantization", f"{quantization} cannot be written; it is for quantizing while loading")
    layout = next(iter(layouts)) if layout is None else layout
    if layout not in layouts:
        raise ParameterError("layout", f"layout must be {' or '.join(map(repr, layouts))}; got {layout!r}")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ParameterError("output", f"{output} already exists; give a new or empty folder")
    folder = ModelFolder.find(model, revision)
    told = _told_by_name(folder, variant)
    if declared_layout(folder):
        raise ModelError(f"{model} is already quantized")
    _, load = outline(folder, EngineConfig(quantization=quantization))
    source, rounded = load.source, load.rounded
    kept = sorted(source.entries.keys() - {matrix.name for matrix in rounded.values()})

    def tensors() -> Iterator[dict[str, Tensor]]:
        yield from ({name: source.entries[name].read(...).contiguous()} for name in kept)
        for module, matrix in rounded.items():
            pieces = [piece for piece in matrix.pieces() if isinstance(piece, QuantizedTensor)]
            stored = layouts[layout].tensors(type(pieces[0]).cat(pieces))
            yield {f"{module}.{suffix}": tensor for suffix, tensor in stored.items()}

    dense = {name.removesuffix(".weight") for name in kept if len(source.entries[name].shape) == 2}
    # vLLM builds these even where a checkpoint ties them to others: the head, and Gemma's values.
    dense |= {"lm_head", *(name.replace(".k_proj", ".v_proj") for name in dense)} - rounded.keys()
    dense |= {name.replace(own, other) for name in dense for own, other in load.tied.items() if name.startswith(own)}
    folder.fetch(*(f"*{suffix}" for suffix in CODE))
    config = json.loads((folder.path / "config.json").read_bytes())
    if "auto_map" in config:
        classes = folder.config.section("auto_map")
        config["auto_map"] = {role: name for role, name in classes.items() if _has_code(folder, name)}
    declared = {"quant_method": layout, "ignore": sorted(dense), FORMAT_KEY: FORMAT_VERSION}
    config["quantization_config"] = declared | layouts[layout].declaration
    config |= told
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}-") as scratch:
        staged = Path(scratch, "model")
        staged.mkdir()
        for file in folder.path.iterdir():
            if file.suffix in (".json", ".jinja", ".txt", *CODE) and file.is_file() and file.name != INDEX:
                shutil.copyfile(file, staged / file.name)
        (staged / "config.json").write_text(json.dumps(config, indent=2))
        size = _write_shards(staged, tensors(), shard_bytes)
        staged.replace(output)
    return size


def _told_by_name(folder: ModelFolder, variant: str | None) -> dict[str, str | int]:
    """Config keys that keep what the source's name or `variant` says, since the copy will have another name."""
    keys: dict[str, str | int] = {}
    if chosen := variant_of(folder, variant):
        keys[VARIANT_KEY] = chosen.name
    if (from_name := family_of(folder).named_block_size) and (size := from_name(folder)):
        keys["block_size"] = size
    return keys


def _has_code(folder: ModelFolder, name: object) -> bool:
    """Whether the code that an `auto_map` entry names can be found.

    An entry is "module.Class", "repository--module.Class", or a list of those.
    """
    if isinstance(name, list):
        return all(_has_code(folder, each) for each in name if each)
    return "--" in str(name) or (folder.path / f"{str(name).rpartition('.')[0]}.py").is_file()


def _shards(groups: Iterator[dict[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for group in groups:
        added = sum(tensor.nbytes for tensor in group.values())
        if shard and size + added > limit:
            yield shard
            shard, size = {}, 0
        shard |= group
        size += added
    yield shard


def _write_shards(folder: Path, groups: Iterator[dict[str, Tensor]], limit: int) -> int:
    files: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(_shards(groups, limit), 1):
        file = f"model-{number:05}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        shutil.copymode(folder / "config.json", folder / file)  # safetensors lets only its owner read it
        files |= dict.fromkeys(shard, file)
        size += sum(tensor.nbytes for tensor in shard.values())
    if number == 1:
        (folder / file).rename(folder / WEIGHTS)
    else:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
    return size
