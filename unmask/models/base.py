"""What the engine asks of a model, and the record that ties a family's parts together."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MethodType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from unmask.decoders.base import Scheme
from unmask.decoders.prompt import Image
from unmask.kernels.interface import AttentionBatch, Kernels, KVCache, Weight
from unmask.models.loading.adapter import Adapter
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader
from unmask.models.loading.record import LoadRecord

if TYPE_CHECKING:
    from PIL.Image import Image as Picture


@dataclass(frozen=True, slots=True)
class SideInputs:
    """Further inputs for each row of a forward, for a model whose rows are not all plain tokens."""

    modes: Tensor  # int32 [rows], each a `RowMode`
    vectors: Tensor  # [rows, hidden]


class Vision(ABC):
    """The part of a model that reads images."""

    placeholder: int  # the token that the chat template writes for an image

    @abstractmethod
    def place(self, picture: "Picture", position: int) -> tuple[list[int], Image]:
        """The tokens that replace a placeholder at `position`, and the image prepared for `embed`. Thread-safe."""

    @abstractmethod
    def largest(self) -> Image:
        """A blank image of the size that costs the most memory. Neither this nor `embed` needs Pillow."""

    @abstractmethod
    def embed(self, image: Image) -> Tensor:
        """Runs the vision tower, and gives a vector for each token of the image: [tokens, hidden]."""


class Model(ABC):
    """A network, as the engine runs it. docs/families.md describes what a subclass provides."""

    kernels: Kernels
    context: int  # positions
    vocab_size: int
    hidden_size: int
    kv_shapes: list[tuple[int, int]]  # per layer: this rank's KV heads, and the head size
    kv_windows: list[int]  # per layer: its sliding window, or 0 for full attention
    head: Weight
    soft_cap: float = 0.0
    takes_side_inputs = False
    conditions_itself = False  # each step's `expected_embedding` is a side input of the next step
    # Above 0 if it has `first_part` and `second_part`, so that rows which nobody reads can stop between them. It is
    # the size of the aligned blocks of positions that go on or stop together.
    read_block = 0
    vision: Vision | None = None
    load_record: LoadRecord  # set by the loading code, for updates and sleep

    @property
    def sliding_window(self) -> int:
        """The window of the sliding layers, or 0 if there are none."""
        return max(self.kv_windows)

    @abstractmethod
    def forward(self, ids: Tensor, batch: AttentionBatch, caches: Sequence[KVCache]) -> Tensor:
        """int32 [rows] -> the normed hidden states [rows, hidden]. Writes every row's KV, with no host sync."""

    def first_part(
        self, ids: Tensor, batch: AttentionBatch, caches: Sequence[KVCache], side: SideInputs | None
    ) -> Tensor:
        """Writes every row's KV in every layer, and returns the last layer's input, [rows, hidden]."""
        raise NotImplementedError

    def second_part(self, x: Tensor, batch: AttentionBatch, cache: KVCache, modes: Tensor | None) -> Tensor:
        """The rest of the last layer, for the rows that are read. It gives their normed hidden states.

        `x` is their rows of the first part's result, and may be overwritten. `batch` and `modes` are theirs too.
        """
        raise NotImplementedError

    def run(self, ids: Tensor, batch: AttentionBatch, caches: Sequence[KVCache], side: SideInputs | None) -> Tensor:
        """A whole forward, in which every row runs both parts."""
        if not self.read_block:
            return self.forward(ids, batch, caches)
        x = self.first_part(ids, batch, caches, side)
        return self.second_part(x, batch, caches[-1], side.modes if side else None)

    def expected_embedding(self, probabilities: Tensor) -> Tensor:
        """The embeddings' mean under each row's probabilities: [rows, vocabulary] -> [rows, hidden].

        The probabilities are in float32 or in the backend's type.
        """
        raise NotImplementedError

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Writes the rows' logits, before any soft cap, to `out`: float32 [rows, vocabulary]."""
        self.kernels.logits(hidden, self.head, out)

    @property
    def has_plain_logits(self) -> bool:
        """Whether `logits` is the bare product above, which a backend can sample from without writing it out."""
        return self.logits == MethodType(Model.logits, self)


@dataclass(frozen=True, slots=True)
class Variant:
    """A way of decoding that only a name or a config key tells apart from its family's others."""

    name: str
    pattern: str  # a regular expression, searched for in `ModelFolder.own_names`
    scheme: Callable[[ModelFolder], Scheme]
    config_key: str = ""  # in place of the name: a model is this variant if, and only if, its config has this key
    adapter_pattern: str = ""  # like `pattern`, for the name of an adapter that makes a model this variant
    build: Callable[[ModelFolder, Loader], Model] | None = None  # in place of the family's, if it needs other inputs


@dataclass(frozen=True, slots=True)
class Family:
    """One kind of checkpoint: how its config names it, how its network is built, and how it is decoded."""

    model_type: str  # as in config.json
    architectures: tuple[str, ...]
    build: Callable[[ModelFolder, Loader], Model]
    scheme: Callable[[ModelFolder], Scheme]
    variants: tuple[Variant, ...] = ()  # the first one's scheme must be `scheme`
    build_drafting: Callable[[ModelFolder, Loader, Adapter], Model] | None = None  # `build`, with a draft adapter
    # Gives the block size in a model's name, or None. For a family whose published configs may leave it out.
    named_block_size: Callable[[ModelFolder], int | None] | None = None
    template_defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)  # for chat template variables
