"""What the engine asks of a model, and the record that ties a family's parts together."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from unmask.decoders.base import Scheme
from unmask.kernels.interface import AttentionBatch, Kernels, KVCache, Weight
from unmask.models.folder import ModelFolder
from unmask.models.loader import Loader


class Model(ABC):
    kernels: Kernels
    context: int  # positions
    vocab_size: int
    hidden_size: int
    kv_shapes: list[tuple[int, int]]  # per layer: KV heads, head size
    head: Weight
    soft_cap: float = 0.0

    @abstractmethod
    def forward(self, ids: Tensor, batch: AttentionBatch, caches: Sequence[KVCache]) -> Tensor:
        """int32 [rows] -> the normed hidden states [rows, hidden]. Writes every row's KV, with no host sync."""

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Before the soft cap."""
        self.kernels.logits(hidden, self.head, out)


@dataclass(frozen=True, slots=True)
class Variant:
    """A way of decoding that only a model's name tells apart from its family's others."""

    name: str
    pattern: str  # a regular expression, searched for in the model's lower-case name
    scheme: Callable[[ModelFolder], Scheme]


@dataclass(frozen=True, slots=True)
class Family:
    model_type: str  # as in config.json
    architectures: tuple[str, ...]
    build: Callable[[ModelFolder, Loader], Model]
    scheme: Callable[[ModelFolder], Scheme]
    variants: tuple[Variant, ...] = ()  # the first has `scheme`, and is taken when the name says nothing
