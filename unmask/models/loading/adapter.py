"""Reads a LoRA adapter as PEFT saves it, and merges one into weights as they are read."""

import glob
import re
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from unmask.errors import ModelError
from unmask.kernels.interface import Matrix
from unmask.models.loading.checkpoint import Checkpoint, open_files
from unmask.models.loading.folder import Config, ModelFolder
from unmask.models.loading.hub import fetch_large, fetch_small
from unmask.models.loading.source import Source, StoredMatrix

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
    def __init__(self, folder: ModelFolder) -> None:
        self.name, self.config = folder.name, _checked_config(folder)
        self.tensors = Checkpoint(folder.name, open_files(folder, [WEIGHTS]), None, torch.device("cpu"))
        self._unused = set(self.tensors.entries)
        if not self._unused:
            raise ModelError(f"adapter {self.name} holds no tensor")

    def keep_in_memory(self) -> None:
        """Copies the tensors out of the file, which a trainer may overwrite before they are read again."""
        for name, entry in self.tensors.entries.items():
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
            self._unused.discard(name)
        return LowRank(a, b, rank, alpha / (rank**0.5 if config.get("use_rslora", False) else rank))

    def check_all_used(self, adaptable: str) -> None:
        if self._unused:
            others = f" (nor are {len(self._unused) - 1} more)" if len(self._unused) > 1 else ""
            raise self._misfit(f"{min(self._unused)} is not a LoRA factor of {adaptable}{others}")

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


class Merged(Source):
    """A base with an adapter's updates added. The sums are float32, since rounding to bfloat16 loses small ones."""

    def __init__(self, base: Source, adapter: Adapter, device: torch.device) -> None:
        super().__init__(device)
        self._base, self.adapter, self.names = base, adapter, base.names

    def has(self, name: str) -> bool:
        return self._base.has(name)

    def tensor(self, name: str, shape: tuple[int, ...], dummy: float | None) -> Callable[[], Tensor]:
        return self._base.tensor(name, shape, dummy)

    def stacked(self, name: str, shape: tuple[int, int, int], expert: int, rows: range) -> StoredMatrix:
        return self._base.stacked(name, shape, expert, rows)

    def matrix(self, module: str, shape: tuple[int, int]) -> StoredMatrix:
        base, update = self._base.matrix(module, shape), self.adapter.update(module, shape)
        if update is None:
            return base
        if isinstance(base.storage, str):
            raise ModelError(
                f"adapter {self.adapter.name} cannot be merged into {base.name}, which is stored as {base.storage}; "
                "give the unquantized model, and set quantization"
            )
        a = self.adapter.tensors.matrix(update.a, (update.rank, shape[1]))
        b = self.adapter.tensors.matrix(update.b, (shape[0], update.rank))

        def read(rows: range, columns: range) -> Matrix:
            ranks = range(update.rank)
            pieces = self._floats([base.read(rows, columns), b.read(rows, ranks), a.read(ranks, columns)])
            return torch.addmm(*pieces, alpha=update.scale)

        return StoredMatrix(base.name, shape, torch.float32, read)

    def check_all_used(self) -> None:
        self._base.check_all_used()
        self.adapter.check_all_used("a linear layer that it has")

    def _floats(self, pieces: Sequence[Matrix]) -> list[Tensor]:
        return [piece.to(self._device, torch.float32) for piece in pieces if isinstance(piece, Tensor)]
