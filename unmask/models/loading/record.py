"""Records what a model's constructor loads, so that its weights can later be replaced, freed and allocated again."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from logging import Logger
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from unmask.kernels.interface import Kernels, Storage, Weight
from unmask.models.loading.adapter import Adapter
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader, Shard, Slice, common_storage, equal

_PROGRAM = (type, ModuleType, FrameType, Logger)  # these lead out of a model, to the whole program


@dataclass(slots=True, eq=False)
class LoadedWeight:
    """A weight that the model holds. The object stays the same while its memory is freed and allocated again."""

    weight: Weight
    shape: tuple[int, ...]
    storage: Storage
    parts: list[str]  # the checkpoint's name for each matrix that it joins, one expert after another
    unwritten: set[int] = field(default_factory=set)  # the indices of the parts that hold no values
    backup: list[Tensor] | None = None  # on the host, while it is freed

    def free(self, back_up: bool) -> None:
        """Frees the memory. With `back_up`, the host keeps the values until `allocate`."""
        if not back_up:
            self.backup, self.unwritten = None, set(range(len(self.parts)))
        elif vars(self.weight):
            self.backup = [tensor.to("cpu", copy=True) for tensor in tensors_in(self.weight)]
        vars(self.weight).clear()

    def allocate(self, kernels: Kernels) -> None:
        if vars(self.weight):
            return
        fresh = kernels.new_weight(self.shape, self.storage)
        if self.backup:
            for tensor, saved in zip(tensors_in(fresh), self.backup, strict=True):
                tensor.copy_(saved)
        vars(self.weight).update(vars(fresh))
        self.backup = None


@dataclass(slots=True, eq=False)
class LoadedTensor:
    """A plain tensor, such as a norm's, with the values that the constructor was given."""

    name: str
    value: Tensor
    is_in_model: bool  # the model holds this very tensor, unchanged. Otherwise `value` is a copy on the host
    unwritten: bool = False


@dataclass(slots=True, kw_only=True)
class LoadRecord:
    """One rank's weights, and all that it takes to run the model's constructor again."""

    construct: Callable[[Loader], object]
    folder: ModelFolder
    kernels: Kernels
    new_loader: Callable[..., Any]  # takes a source and a `Loader` class, and gives it the load's other arguments
    names: frozenset[str]  # of the checkpoint's tensors
    adapter: Adapter | None  # the one that is merged
    weights: list[LoadedWeight]  # in the order in which the constructor asks for them
    values: list[LoadedTensor]  # likewise
    tensors: list[Tensor]  # those that the model holds, which it may have computed from `values`
    tied: dict[str, str]  # for each head that has its embedding table's values: the two modules' names
    shared_heads: set[str]  # those of them that are the table itself, and not a quantized copy

    def first_unwritten(self) -> str | None:
        """The name of a tensor that holds no values, if there is one."""
        names = [each.parts[min(each.unwritten)] for each in self.weights if each.unwritten]
        names += [each.name for each in self.values if each.unwritten]
        return names[0] if names else None


class RecordingLoader(Loader):
    """A loader that collects the parts of a `LoadRecord`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.weights: list[LoadedWeight] = []
        self.tied_heads: dict[str, str] = {}
        self.shared_heads: set[str] = set()
        self._given: list[tuple[str, Tensor, int, Callable[[], Tensor]]] = []

    def tensor(self, name: str, *shape: int, dummy: float | None = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        with torch.inference_mode(False):  # so that the tensor's version counts the writes to it
            tensor = super().tensor(name, *shape, dummy=dummy, dtype=dtype)
        self._given.append((name, tensor, tensor._version, self.source.tensor(name, shape, dummy)))
        return tensor

    def values(self, held: list[Tensor]) -> list[LoadedTensor]:
        """The plain tensors that it gave out. Only those that the model does not hold as they were take more memory."""
        storages, values = {tensor.untyped_storage().data_ptr() for tensor in held}, []
        for name, tensor, version, read in self._given:
            is_in_model = tensor._version == version and tensor.untyped_storage().data_ptr() in storages
            value = tensor if is_in_model or tensor.is_meta else torch.empty_like(tensor, device="cpu").copy_(read())
            values.append(LoadedTensor(name, value, is_in_model))
        self._given.clear()  # the readers keep the checkpoint's files open
        return values

    def head(self, module: str, table_module: str, table: Weight, tied: bool, quantizable: bool = True) -> Weight:
        head = super().head(module, table_module, table, tied, quantizable)
        if head is table:
            self.shared_heads.add(module)
        if head is table or (tied and not self._stores_other_values(module, table_module, table)):
            self.tied_heads[module] = table_module
        return head

    def _stores_other_values(self, module: str, table_module: str, table: Weight) -> bool:
        if not self.source.has(f"{module}.weight"):
            return False
        rows, columns = table.shape
        own, shared = (self.source.matrix(each, (rows, columns)) for each in (module, table_module))
        return isinstance(own.storage, torch.dtype) and not equal(own, shared)

    def _pack(self, experts: list[list[Slice]], stack: bool) -> Weight:
        weight = super()._pack(experts, stack)
        matrices = [piece.matrix for slices in experts for piece in slices]
        self.weights.append(LoadedWeight(weight, weight.shape, common_storage(matrices), [m.name for m in matrices]))
        return weight


def model_tensors(model: object, load: Loader) -> list[Tensor]:
    """The plain tensors of a model that `load` has just built. Two builds of a model list theirs in the same order."""
    return tensors_in(model, (Weight, Kernels, Loader, Shard, ModelFolder), skipped=load.shard.all_reduce)


def tensors_in(root: object, opaque: tuple[type, ...] = (), skipped: object = None) -> list[Tensor]:
    """Every tensor that an object leads to, other than through `skipped` or an object of an `opaque` type."""
    tensors, seen, unvisited = [], {id(skipped): skipped}, [root]
    while unvisited:
        if id(each := unvisited.pop()) in seen or isinstance(each, (*_PROGRAM, *opaque)):
            continue
        seen[id(each)] = each
        if isinstance(each, Tensor):
            tensors.append(each)
        elif isinstance(each, FunctionType):  # its globals would lead to the whole program
            unvisited += [each.__closure__, each.__defaults__, each.__kwdefaults__]
        else:  # Attributes come again, to be visited first and in the order in which they were set.
            unvisited += [*gc.get_referents(each), *getattr(each, "__dict__", {}).values()]
    return tensors
