"""Records what a model's constructor loads, so that its weights can later be replaced, freed and allocated again."""

import gc
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from logging import Logger
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from unmask.kernels.interface import Kernels, Weight
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import LoadedWeight, Loader, Shard

_PROGRAM = (type, ModuleType, FrameType, Logger)  # these lead out of a model, to the whole program


@dataclass(slots=True, eq=False)
class LoadedTensor:
    """A plain tensor, such as a norm's, with the values that the constructor was given."""

    name: str
    value: Tensor
    is_in_model: bool  # the model holds this very tensor, unchanged. Otherwise `value` is a copy on the host


class LoadRecord(Loader):
    """The loader that built a running model. It keeps all that it takes to run the model's constructor again."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.names = frozenset(self.source.entries)
        self.values: list[LoadedTensor] = []  # in the order in which the constructor asked for them
        # The names of what holds no values: by `LoadedTensor`, or by `LoadedWeight` and the index of its part.
        self.unwritten: dict[Hashable, str] = {}
        self._given: list[tuple[str, Tensor, int, Callable[[], Tensor]]] = []
        self._backups: dict[LoadedWeight, list[Tensor]] = {}  # on the host, of freed weights

    def tensor(self, name: str, *shape: int, dummy: float | None = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        with torch.inference_mode(False):  # so that the tensor's version counts the writes to it
            tensor = super().tensor(name, *shape, dummy=dummy, dtype=dtype)
        self._given.append((name, tensor, tensor._version, self.source.tensor(name, shape, dummy)))
        return tensor

    def finish(self, model: object, construct: Callable[[Loader], object], folder: ModelFolder) -> None:
        """Ends the load. If the model does not hold a plain tensor as it was given, the host keeps a copy."""
        self.construct, self.folder, self.tensors = construct, folder, model_tensors(model, self)
        held = {tensor.untyped_storage().data_ptr() for tensor in self.tensors}
        for name, tensor, version, read in self._given:
            is_in_model = tensor._version == version and tensor.untyped_storage().data_ptr() in held
            value = tensor if is_in_model or tensor.is_meta else torch.empty_like(tensor, device="cpu").copy_(read())
            self.values.append(LoadedTensor(name, value, is_in_model))
        del self.source, self._given  # They keep the checkpoint's files open.

    def free(self, back_up: bool) -> None:
        """Frees the weights' memory. With `back_up`, the host keeps their values until `allocate`."""
        for each in self.weights:
            if not back_up:
                self._backups.pop(each, None)
                self.unwritten |= {(each, part): name for part, name in enumerate(each.parts)}
            elif vars(each.weight):
                self._backups[each] = [tensor.to("cpu", copy=True) for tensor in tensors_in(each.weight)]
            vars(each.weight).clear()

    def allocate(self) -> None:
        """Gives the freed weights their memory again."""
        for each in self.weights:
            if not vars(each.weight):
                fresh = self.kernels.new_weight(each.shape, each.storage)
                for tensor, saved in zip(tensors_in(fresh), self._backups.get(each, ()), strict=each in self._backups):
                    tensor.copy_(saved)
                vars(each.weight).update(vars(fresh))
                self._backups.pop(each, None)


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
