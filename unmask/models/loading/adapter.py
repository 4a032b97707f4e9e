"""Reads a LoRA adapter as PEFT saves it, and merges one into weights as they are read."""

import glob
import re
import reprlib
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from unmask.errors import ModelError
from unmask.models.loading.checkpoint import Checkpoint, StoredMatrix
from unmask.models.loading.files import open_files
from unmask.models.loading.folder import Config, ModelFolder
from unmask.models.loading.hub import fetch_large, fetch_small

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
# Any other key that is set asks for a variant of LoRA, such as DoRA, whose arithmetic differs.
KNOWN = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "revision", "task_type", "inference_mode", "auto_mapping", "peft_version"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # initializations that leave the base model alone


def find_adapter(name: str) -> ModelFolder:
    """A folder, a Hub id, or a Hub id and a subfolder of it. Its config is checked before its weights are fetched."""
    path, parts = Path(name).expanduser().absolute(), name.split("/")
    repository, subfolder = "/".join(parts[:2]), Path(*parts[2:])
    failure = f"adapter {name!r} is not a folder, and could not be fetched from the Hub"
    config = glob.escape((subfolder / CONFIG).as_posix())
    snapshot = None if name and path.is_dir() else fetch_small(repository, None, [config], failure, subfolders=True)
    folder = ModelFolder(name, snapshot / subfolder if snapshot else path)
    _checked_config(folder)
    if snapshot:
        fetch_large(repository, snapshot, [(subfolder / WEIGHTS).as_posix()])
    return folder


def _checked_config(folder: ModelFolder) -> Config:
    if not (folder.path / CONFIG).is_file():
        raise ModelError(f"{folder.name} has no {CONFIG}, so it is not an adapter")
    config = folder.read(CONFIG)
    config.require(peft_type="LORA", bias="none")
    for key, value in config.items():
        if value not in PLAIN_STARTS if key == "init_lora_weights" else value and key not in KNOWN:
            raise ModelError(f"{key}={reprlib.repr(value)} in {config.name} is not supported; merge it with PEFT first")
    return config


@dataclass(frozen=True, slots=True)
class LowRank:
    """What an adapter adds to a module's weight: scale * B @ A. `a` and `b` are modules of the adapter's own file."""

    a: str  # [rank, in]
    b: str  # [out, rank]
    rank: int
    scale: float


class Adapter:
    def __init__(self, folder: ModelFolder, in_memory: bool) -> None:
        """`in_memory` copies the tensors out of the file, which a trainer may overwrite before they are read again."""
        self.name, self.config = folder.name, _checked_config(folder)
        self.tensors = Checkpoint(folder.name, open_files(folder, [WEIGHTS]))
        if not self.tensors.entries:
            raise ModelError(f"adapter {self.name} holds no tensor")
        for name, entry in self.tensors.entries.items() if in_memory else ():
            self.tensors.entries[name] = replace(entry, read=entry.read(...).clone().__getitem__)

    def update(self, module: str, shape: tuple[int, int]) -> LowRank | None:
        """The adapter's update to a matrix of the base model, or None if it leaves that matrix alone."""
        a, b = (f"{PREFIX}{module}.lora_{half}" for half in "AB")
        if not (self.tensors.has(f"{a}.weight") or self._targets(module)):
            return None
        config = self.config
        ranks, alphas = config.section("rank_pattern"), config.section("alpha_pattern")
        rank = ranks.size(key) if (key := self._pattern_for(module, ranks)) else config.size("r", 8)
        alpha = (
            alphas.typed(key, float) if (key := self._pattern_for(module, alphas)) else config.get("lora_alpha", 8.0)
        )
        for name, needed in {f"{a}.weight": (rank, shape[1]), f"{b}.weight": (shape[0], rank)}.items():
            entry = self.tensors.entries.get(name)
            if entry is None or entry.shape != needed:
                found = f"{name} is {list(entry.shape)}" if entry else f"it has no {name}"
                raise self._misfit(f"{found}, and at rank {rank} the model's {module} needs {list(needed)}")
            self.tensors.take(name, [needed])
        return LowRank(a, b, rank, alpha / (rank**0.5 if config.get("use_rslora", False) else rank))

    def merged(self, module: str, base: StoredMatrix, device: torch.device) -> StoredMatrix:
        """A matrix with its update added. The sums are float32, since rounding to bfloat16 loses small updates."""
        if (update := self.update(module, base.shape)) is None:
            return base
        if base.is_quantized:
            raise ModelError(
                f"adapter {self.name} cannot be merged into {base.name}, which is stored as {base.storage}; "
                "give the unquantized model, and set quantization"
            )
        a, b = (self.tensors.entries[f"{half}.weight"] for half in (update.a, update.b))

        def read(rows: range, columns: range) -> Tensor:
            pieces = base.read(rows, columns), b.piece(rows, range(update.rank)), a.piece(range(update.rank), columns)
            floats = [piece.to(device, torch.float32) for piece in pieces if isinstance(piece, Tensor)]
            return torch.addmm(*floats, alpha=update.scale)

        return replace(base, storage=torch.float32, read=read)

    def check_all_used(self, adaptable: str) -> None:
        if unused := self.tensors.unused:
            others = f" (nor are {len(unused) - 1} more)" if len(unused) > 1 else ""
            raise self._misfit(f"{min(unused)} is not a LoRA factor of {adaptable}{others}")

    def _targets(self, module: str) -> bool:
        """Whether the config clearly names this module. If the file then lacks it, the adapter is for another model."""
        if any(self.config.get(key) not in (None, []) for key in ("exclude_modules", "layers_to_transform")):
            return False
        if isinstance(targets := self.config.get("target_modules"), str):
            return self._matches(targets, module)
        return any(f".{module}".endswith(f".{target}") for target in self.config.get("target_modules", []))

    def _pattern_for(self, module: str, patterns: Config) -> str | None:
        return next((pattern for pattern in patterns if self._matches(rf"(.*\.)?({pattern})", module)), None)

    def _matches(self, pattern: str, module: str) -> bool:
        try:
            return bool(re.fullmatch(pattern, module))
        except re.error as error:
            raise ModelError(f"the pattern {pattern!r} in {self.config.name} is not valid: {error}") from None

    def _misfit(self, reason: str) -> ModelError:
        return ModelError(f"adapter {self.name} does not fit the model: {reason}")
