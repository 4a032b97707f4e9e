"""Where a loader gets tensors: a checkpoint, which accounts for every one that it has, or dummy weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh32_intdigest

from unmask.errors import ModelError
from unmask.kernels.formats.base import QuantizedTensor, WeightFormat
from unmask.kernels.interface import Matrix, Storage
from unmask.models.loading.files import Entry

FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
QUANTIZED = ("F8_E4M3", "F8_E5M2", "I8", "U8")
# Tensors that change no result here: buffers computed from the config, and what other engines use for 8-bit attention.
REDUNDANT = (
    *("rotary_emb.inv_freq", "embeddings.position_ids"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale", ".prob_output_scale"),
    *(".q_zero_point", ".k_zero_point", ".v_zero_point", ".k_proj.k_bias", ".v_proj.v_bias"),
)
# What transformers appends to the name of a stack of FP8 experts, and the suffix of the same tensor in a lone module.
STACKED = {"": "weight", "_scale_inv": "weight_scale_inv", "_activation_scale": "activation_scale"}
PIECE = 2**21  # elements read at once
CPU = torch.device("cpu")

Reader = Callable[[range, range], Matrix]  # reads these rows and columns of a matrix


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    """A matrix that has not been read yet."""

    name: str
    shape: tuple[int, int]
    storage: Storage
    read: Reader

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.storage, str)

    def pieces(self, rows: range | None = None, columns: range | None = None) -> Iterator[Matrix]:
        """Reads these rows and columns, by default all, a few rows at a time."""
        rows, columns = range(self.shape[0]) if rows is None else rows, columns or range(self.shape[1])
        height = max(1, PIECE // len(columns) // 64) * 64
        return (self.read(rows[start : start + height], columns) for start in range(0, len(rows), height))


class CheckpointLayout(ABC):
    """The names, shapes and declaration under which one tool's checkpoints hold a format."""

    storage: str  # the format's name
    declaration: dict[str, Any]  # what to write in `quantization_config`, beside its `quant_method`
    unused: tuple[str, ...] = ()  # suffixes of a module's tensors that change no result here
    fp8_activations: bool = False  # the checkpoint declares that its products take FP8 inputs

    @abstractmethod
    def open(self, checkpoint: "Checkpoint", module: str, shape: tuple[int, int]) -> Reader | None:
        """Takes the module's tensors from the checkpoint. None if the module is not stored quantized."""

    @abstractmethod
    def tensors(self, matrix: Any) -> dict[str, Tensor]:
        """What to write for a whole quantized matrix, by suffix."""


class Checkpoint:
    """Asking for a tensor checks its shape and marks it as used, and reads nothing yet."""

    def __init__(
        self, name: str, entries: dict[str, Entry], layout: CheckpointLayout | None = None, device: torch.device = CPU
    ) -> None:
        self.name, self.entries, self._layout = name, entries, layout
        self.device = CPU if device.type == "meta" else device  # where it computes, as when it quantizes
        self.unused = set(entries)
        self._passed_over: set[str] = set()  # quantized modules' tensors that change no result

    def has(self, name: str) -> bool:
        return name in self.entries

    def has_any_form(self, name: str) -> bool:
        """Like `has`, but a weight also counts under the name that compressed-tensors gives its packed codes."""
        return self.has(name) or self.has(f"{name}_packed")

    def stored_as(self, name: str, *dtypes: str) -> bool:
        return self.has(name) and self.entries[name].dtype in dtypes

    def tensor(self, name: str, shape: tuple[int, ...], dummy: float | None) -> Callable[[], Tensor]:
        """A tensor that is read whole. `dummy` is its value among dummy weights, where None is random."""
        module = name.removesuffix(".weight")
        if len(shape) == 2 and module != name and (matrix := self.matrix(module, shape)).is_quantized:
            # The scheme covers a module that runs unquantized here.
            return lambda: torch.cat([p.dequantize() for p in matrix.pieces() if isinstance(p, QuantizedTensor)])
        entry = self.take(name, [shape])
        return lambda: entry.read(...)

    def matrix(self, module: str, shape: tuple[int, int]) -> StoredMatrix:
        """A module's weight, as it is stored."""
        name, layout = f"{module}.weight", self._layout
        if layout and (read := layout.open(self, module, shape)):
            self._passed_over |= {f"{module}.{suffix}" for suffix in layout.unused}
            return StoredMatrix(name, shape, layout.storage, read)
        entry = self.take(name, [shape])
        return StoredMatrix(name, shape, FLOATS[entry.dtype], entry.piece)

    def stacked(self, name: str, shape: tuple[int, int, int], expert: int, rows: range) -> StoredMatrix:
        """Some rows of one expert's matrix, in a tensor that holds all the experts."""
        module, entries = f"{name}[{expert}]", {}
        for ending, suffix in STACKED.items():
            if not ending or (self._layout and self.has(name + ending)):
                stack = self.entries.get(name + ending)
                one = stack.shape[1:] if stack and ending else shape[1:]  # the layout checks a scale's shape
                stack = self.take(name + ending, [(shape[0], *one)], [stack.dtype] if stack else FLOATS)
                entries[f"{module}.{suffix}"] = stack.at(expert)
        whole = Checkpoint(self.name, entries, self._layout, self.device).matrix(module, shape[1:])

        def read(own: range, columns: range) -> Matrix:
            return whole.read(rows[own.start : own.stop], columns)

        return StoredMatrix(name, (len(rows), shape[2]), whole.storage, read)

    def unknown(self) -> set[str]:
        """The tensors that nothing has asked for, apart from those that are known to change no result."""
        return {name for name in self.unused - self._passed_over if not name.endswith(REDUNDANT)}

    def take(self, name: str, shapes: list[tuple[int, ...]], dtypes: Collection[str] = FLOATS) -> Entry:
        """Checks a tensor against the shapes and types that it may have, and marks it as used."""
        entry = self.entries.get(name)
        if entry is None:
            raise ModelError(f"tensor {name} is missing from {self.name}")
        if entry.dtype in QUANTIZED and not self._layout:
            raise ModelError(
                f"tensor {name} is stored as {entry.dtype}, but no quantization_config declares its scheme"
            )
        if entry.dtype not in dtypes:
            raise ModelError(f"tensor {name} is stored as {entry.dtype}, but its config implies {' or '.join(dtypes)}")
        if entry.shape not in shapes:
            raise ModelError(f"tensor {name} has shape {list(entry.shape)}, but its config implies {list(shapes[0])}")
        self.unused.discard(name)
        return entry

    def quantized(self, fused: Sequence[StoredMatrix], format: WeightFormat) -> list[StoredMatrix]:
        """Quantizes matrices that are joined into one weight. They are rounded only as they are read."""
        if (width := fused[0].shape[1]) % format.group and not format.ragged:
            name = fused[0].name
            raise ModelError(f"{name} has {width} columns, and {format.name} needs a multiple of {format.group}")
        read = self._rounding(fused, format)
        return [replace(matrix, storage=format.name, read=partial(read, matrix)) for matrix in fused]

    def _rounding(self, fused: Sequence[StoredMatrix], format: WeightFormat) -> Callable[..., Matrix]:
        """A function that reads rows and columns of one of the matrices, and rounds them."""

        def dense(piece: Matrix) -> Tensor:
            assert isinstance(piece, Tensor)
            return piece.to(self.device)

        @cache
        def row_largest(matrix: StoredMatrix) -> Tensor:
            by_row = torch.cat([dense(piece).abs().amax(1) for piece in matrix.pieces()])
            if not by_row.isfinite().all():
                raise ModelError(f"{matrix.name} holds values that are not finite, so it cannot be quantized")
            return by_row

        def read(matrix: StoredMatrix, rows: range, columns: range) -> Matrix:
            largest = torch.cat([row_largest(each) for each in (fused if format.shares_scale else [matrix])]).max()
            piece = dense(matrix.read(rows, columns))
            return format.quantize(piece, row_largest(matrix)[rows.start : rows.stop], largest)

        return read


class DummyCheckpoint(Checkpoint):
    """Random weights that depend only on their names."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__("the dummy weights", {}, None, device)
        self._dtype = dtype

    def tensor(self, name: str, shape: tuple[int, ...], dummy: float | None) -> Callable[[], Tensor]:
        return lambda: self._dense(shape, self._generator(name)) if dummy is None else torch.full(shape, dummy)

    def matrix(self, module: str, shape: tuple[int, int]) -> StoredMatrix:
        def read(rows: range, columns: range) -> Matrix:
            return self._dense((len(rows), len(columns)), self._generator(module, rows, columns))

        return StoredMatrix(module, shape, self._dtype, read)

    def _rounding(self, fused: Sequence[StoredMatrix], format: WeightFormat) -> Callable[..., Matrix]:
        def read(matrix: StoredMatrix, rows: range, columns: range) -> Matrix:
            return format.random(len(rows), len(columns), self._generator(matrix.name, rows, columns))

        return read

    def _generator(self, *words: object) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(xxh32_intdigest(" ".join(map(str, words)).encode()))

    def _dense(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        values = torch.empty(shape, device=self.device).uniform_(-0.035, 0.035, generator=generator)
        return values.to(self._dtype)  # a standard deviation of 0.02
