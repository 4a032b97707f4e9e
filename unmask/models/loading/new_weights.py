"""The new weights that a user gives a running model: a folder of safetensors, or named tensors."""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from unmask.errors import ModelError, ParameterError
from unmask.models.loading.checkpoint import FLOATS, CheckpointLayout
from unmask.models.loading.damage import has_unusable_values, row_summary
from unmask.models.loading.files import Entry, open_entries
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.layouts import declared_layout

WeightSource = str | os.PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
NewWeights = Path | dict[str, Tensor]  # a `WeightSource` that has been collected

# In safetensors' spelling, which a checkpoint's layouts use.
DTYPE_NAMES = {dtype: name for name, dtype in FLOATS.items()} | {
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.int32: "I32",
    torch.int64: "I64",
}


def collect(source: WeightSource) -> NewWeights:
    """Checks the form of a source, and takes all its pairs.

    An iterator's tensors are copied to the host as they come, since it may reuse one buffer, or make each on a GPU.
    """
    if isinstance(source, str | os.PathLike):
        if not (os.fspath(source) and (path := Path(source).expanduser().absolute()).is_dir()):
            raise ParameterError("source", f"{os.fspath(source)!r} is not a folder")
        return path
    if not isinstance(source, Iterable):
        raise ParameterError("source", f"give a folder or (name, tensor) pairs; got {type(source).__name__}")
    tensors: dict[str, Tensor] = {}
    for pair in source.items() if isinstance(source, Mapping) else source:
        name, tensor = _checked(pair)
        if name in tensors:
            raise ModelError(f"tensor {name} is given twice")
        tensors[name] = tensor if isinstance(source, Collection) else tensor.to("cpu", copy=True)
    return tensors


def _checked(pair: object) -> tuple[str, Tensor]:
    match pair:
        case (str(name), Tensor() as tensor):
            tensor = tensor.detach()
            if type(tensor) is not Tensor or tensor.is_meta or tensor.layout != torch.strided:
                raise ModelError(f"tensor {name} is not a plain tensor with values; gather a sharded one first")
            return name, tensor
    raise ParameterError("source", f"give a folder or (name, tensor) pairs; one item is a {type(pair).__name__}")


def open_new(
    new: NewWeights, base: ModelFolder, device: torch.device
) -> tuple[dict[str, Entry], CheckpointLayout | None]:
    """The tensors, and how any quantized ones are laid out. Without a config of their own, that is as in `base`."""
    if isinstance(new, Path):
        folder = ModelFolder(str(new), new)
        return open_entries(folder), declared_layout(folder if (new / "config.json").exists() else base)
    return {name: _entry(name, tensor, device) for name, tensor in new.items()}, declared_layout(base)


def _entry(name: str, tensor: Tensor, device: torch.device) -> Entry:
    if tensor.dtype not in DTYPE_NAMES:
        raise ModelError(f"tensor {name} is {tensor.dtype}; give float32, bfloat16 or float16")
    if tensor.numel() and has_unusable_values(name, tensor, row_summary(tensor)):
        raise ModelError(f"tensor {name} holds NaN or an infinity")
    return Entry(tuple(tensor.shape), DTYPE_NAMES[tensor.dtype], lambda index: tensor[index].to(device))
