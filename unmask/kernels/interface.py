"""What a backend provides, and the plain data that crosses into it.

Activations are [rows, features] in the backend's `dtype`, flat over all requests, with contiguous rows. No operation
reads a tensor's values on the host, so a forward never waits for the device and can be captured in a CUDA graph.
"""

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor

from unmask.kernels.formats.base import QuantizedTensor
from unmask.kernels.routing import Routing, SoftmaxRouting

Matrix = Tensor | QuantizedTensor
# Activations on their way into a product: a Tensor, or the `QuantizedTensor` that a backend made of it for one weight.
Rows = Any
Storage = torch.dtype | str  # or the name of a format of quantized weights
Activation = Literal["silu", "gelu", "gelu_tanh", "sigmoid"]
KVCacheDtype = Literal["auto", "fp8"]


class Weight(ABC):
    """A matrix [out, in], or a stack [experts, out, in], in the layout that its backend multiplies fastest."""

    shape: tuple[int, ...]

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that it holds."""

    @abstractmethod
    def write(self, start: int, rows: Matrix, expert: int = 0) -> None:
        """Fills the output rows from `start` on. Loading goes by such pieces, so no weight ever exists twice."""


@dataclass(frozen=True, slots=True)
class KVCache:
    """One layer's pages. The first dimension is the page; the rest of the layout is the backend's."""

    keys: Tensor
    values: Tensor
    page_size: int


@dataclass(frozen=True, slots=True)
class AttentionBatch:
    """Where each row's KV goes and which keys it sees. Every tensor is int32.

    A row sees its own request's positions [lo, hi): lo is 0, or max(0, anchor - window + 1) in a sliding layer.
    Neither bound need be monotonic. Padding rows have slot -1 and hi 0, and a request may have no rows.
    """

    positions: Tensor  # [rows]
    slots: Tensor  # [rows] page * page_size + offset
    hi: Tensor  # [rows]
    anchors: Tensor  # [rows]
    row_starts: Tensor  # [requests + 1] request r owns rows row_starts[r] to row_starts[r + 1]
    page_starts: Tensor  # [requests] position p of request r is on pages[page_starts[r] + p // page_size]
    pages: Tensor  # the page tables. Entries for pages wholly before a request's lowest lo may be stale
    sliding: "AttentionBatch | None" = None  # the same rows, with the slots and pages of the sliding-window layers


@dataclass(frozen=True, slots=True)
class HeadTransform:
    """What happens to each head between the projection and attention: RMS norms, then the rotation of q and k."""

    # float32 [positions, width], cosines then sines. The first `width` dimensions turn, d paired with d + width / 2.
    rotary: Tensor | None = None
    q_norm: Tensor | None = None  # [head_dim]
    k_norm: Tensor | None = None  # [head_dim]
    v_norm: bool = False  # it has no weight
    eps: float = 1e-6
    q_scales: Tensor | None = None  # [positions, 1, 1], a last factor on the queries of each position


@dataclass(frozen=True, slots=True)
class RoutedRows:
    """A call of `Kernels.experts` that is still to be made, so that a backend can fuse its sum into what follows."""

    x: Rows
    gate_up: Weight
    down: Weight
    topk_ids: Tensor
    topk_weights: Tensor
    activation: Activation

    @property
    def arguments(self) -> tuple[Rows, Weight, Weight, Tensor, Tensor, Activation]:
        return self.x, self.gate_up, self.down, self.topk_ids, self.topk_weights, self.activation


@dataclass(frozen=True, slots=True)
class BranchNorms:
    """The weights of the RMS norms that end a layer whose dense MLP runs beside its experts."""

    dense: Tensor
    routed: Tensor
    both: Tensor  # of the two branches' sum
    following: Tensor  # the next layer's first norm, or the model's last
    eps: float


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """How to pick a token from each row of logits. Tensors are float32 [rows].

    The row's *distribution* is softmax(cap(logits) / temperature) over the tokens whose uncapped logit is at least
    `floor`. The banned token counts in it but is never picked, and the best other token is never below the floor.
    """

    temperature: Tensor  # above 0
    uniform: Tensor  # in [0, 1): draw by inverse CDF in token order. Negative: take the best, the lowest id on a tie
    floor: Tensor | None = None  # from `Kernels.logit_floor`
    banned: int = -1
    soft_cap: float = 0.0  # cap(x) = soft_cap * tanh(x / soft_cap); 0 is no cap


class Stat(IntEnum):
    """The columns of `Kernels.reduce_vocab`. Token ids are exact in float32."""

    TOKEN = 0  # the pick
    BEST = 1  # the likeliest token that is not banned
    PROBABILITY = 2  # of the pick, in the row's distribution
    RAW_PROBABILITY = 3  # of the pick, at temperature 1 and with no floor
    ENTROPY = 4  # of the row's distribution, in nats
    MARGIN = 5  # in the row's distribution: BEST's probability minus the highest among all other tokens
    DRAW_PROBABILITY = 6  # of the pick, in the row's distribution without the banned token. 1 if that leaves no mass


class Sampled(NamedTuple):
    stats: Tensor  # float32 [rows, len(Stat)]
    probabilities: Tensor | None  # if they were asked for: [rows, vocabulary], in float32 or the backend's `dtype`


class Score(IntEnum):
    """The first columns of `Kernels.score_tokens`. The likeliest ids follow them, and then their log-probabilities."""

    TOKEN = 0
    LOGPROB = 1
    RANK = 2  # from 1. Tokens with equal logits share one


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    return torch.tanh(logits / cap) * cap if cap else logits


class Kernels(ABC):
    """The operations that models and the vocabulary head are built from. Vectors (biases, norms) are in `dtype`."""

    name: ClassVar[str]
    keeps_logits: ClassVar[bool] = False  # whether `sample_logits` leaves the logits as they were
    # A product with a quantized weight may round its input to 8 bits or fewer. Each row, or each group of columns
    # within a row, has its own scale, so no result depends on the other rows. The backend chooses the group and the
    # type. Products with unquantized weights do not change.
    quantize_activations: bool = False
    # With "fp8", `store_kv` rounds each key and value to the nearest float8 E4M3, unscaled and saturating at 448,
    # and `attend` sees only those, a row's own included. With "auto" they are in `dtype`.
    kv_cache_dtype: KVCacheDtype = "auto"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def configure(self, quantize_activations: bool = False, kv_cache_dtype: KVCacheDtype = "auto") -> Self:
        """Sets the options, before any weight or cache is made."""
        self.quantize_activations, self.kv_cache_dtype = quantize_activations, kv_cache_dtype
        return self

    def on_meta(self) -> Self:
        """A backend with the same options, which holds no memory and launches nothing."""
        twin = copy(self)
        twin.device = torch.device("meta")
        return twin

    @property
    def multiplies_fp8(self) -> bool:
        """Whether the hardware multiplies FP8 by FP8, and so runs FP8 weights fastest with `quantize_activations`."""
        return False

    @property
    def kv_dtype(self) -> torch.dtype:
        """The type of the cached keys and values."""
        return torch.float8_e4m3fn if self.kv_cache_dtype == "fp8" else self.dtype

    @abstractmethod
    def new_weight(self, shape: tuple[int, ...], storage: Storage) -> Weight:
        """Room for a weight that is stored as `storage`. A quantized one stays packed.

        It refuses a format that it cannot multiply on this hardware and with these options.
        """

    def widen(self, weight: Weight, storage: torch.dtype) -> None:
        """Gives an unquantized weight the type that `new_weight` would for a wider `storage`, which may move it."""
        return

    @abstractmethod
    def new_kv_cache(self, num_pages: int, page_size: int, kv_heads: int, head_dim: int) -> KVCache:
        """Uninitialized pages: a slot that no row may see can hold anything, NaN included."""

    @abstractmethod
    def embed(self, ids: Tensor, table: Weight) -> Tensor:
        """The rows `ids` (int32) of an unquantized weight, so that a tied head needs no second copy."""

    @abstractmethod
    def linear(self, x: Rows, weight: Weight, bias: Tensor | None = None) -> Tensor:
        """x @ weight.T + bias."""

    @abstractmethod
    def gated_linear(self, x: Rows, gate_up: Weight, activation: Activation) -> Tensor:
        """activation(gate) * up, where the weight holds all the gate rows and then all the up rows."""

    @abstractmethod
    def logits(self, x: Tensor, head: Weight, out: Tensor) -> None:
        """Writes x @ head.T to `out`, contiguous float32 [rows, vocabulary]."""

    @abstractmethod
    def mix_rows(self, probabilities: Tensor, table: Weight) -> Tensor:
        """`Sampled.probabilities` [rows, out] @ an unquantized table [out, in]: the expected embedding of each row."""

    @abstractmethod
    def experts(
        self, x: Rows, gate_up: Weight, down: Weight, topk_ids: Tensor, topk_weights: Tensor, activation: Activation
    ) -> Tensor:
        """Each row's weighted sum of its experts' gated MLPs. Ids are int64 and weights float32, both [rows, k]."""

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """The activation of each element, in x's type."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        """x / sqrt(mean(x^2) + eps) * weight, computed in float32."""

    @abstractmethod
    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        """Adds x to `residual` in place, and returns the norm of the sum."""

    @abstractmethod
    def store_kv(
        self, q: Tensor, k: Tensor, v: Tensor, transform: HeadTransform, cache: KVCache, batch: AttentionBatch
    ) -> Tensor:
        """Transforms the heads, writes k and v to their slots, and returns q, contiguous.

        Inputs are [rows, heads, head_dim] with any stride between rows, and are left unchanged: v may be k itself.
        Either q, or both k and v, may have no heads. The call then does only the other half of its work.
        """

    @abstractmethod
    def attend(self, q: Tensor, cache: KVCache, batch: AttentionBatch, scale: float, window: int = 0) -> Tensor:
        """Paged attention, [rows, heads * head_dim]. Window 0 is a full layer. A row that sees nothing gets zeros.

        `scale` is above 0.
        """

    @abstractmethod
    def penalize(self, logits: Tensor, counts: Tensor, slots: Tensor, repetition: Tensor) -> None:
        """The repetition penalty, in place on contiguous float32 [rows, vocabulary].

        A row takes the counts of its slot (int32 [rows]; -1 skips the row) in contiguous int32 [slots, vocabulary].
        Where a count is above 0, a negative logit is multiplied by `repetition` (float32 [rows]) and any other divided.
        """

    @abstractmethod
    def logit_floor(self, logits: Tensor, sampling: SamplingMetadata, top_k: Tensor, top_p: Tensor) -> Tensor:
        """The lowest logit of each row that top-k and then top-p keep, or -inf where both are off.

        `top_k` (0 is off) and `top_p` (1 is off) are float32 [rows]. Top-p keeps the fewest best tokens that hold at
        least that share of what top-k left, after the cap and the temperature.
        """

    @abstractmethod
    def reduce_vocab(self, logits: Tensor, sampling: SamplingMetadata, keep_probabilities: bool = False) -> Tensor:
        """Reduces contiguous float32 [rows, vocabulary] to float32 [rows, len(Stat)].

        `logits` is scratch: with `keep_probabilities` it ends up holding each row's distribution. -inf is a valid
        logit. A row with NaN or +inf, or no finite logit to pick, gets valid token ids and NaN in the other columns.
        """

    # The rest are made of the operations above. A backend that pays for each launch fuses them. A `consumer` is the
    # only weight that a result will meet, so that a backend can quantize the result as it writes it.

    def add_rms_norm_for(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, consumer: Weight | None
    ) -> Rows:
        return self.add_rms_norm(x, residual, weight, eps)

    def gated_linear_for(self, x: Rows, gate_up: Weight, activation: Activation, consumer: Weight) -> Rows:
        return self.gated_linear(x, gate_up, activation)

    def sample_logits(self, logits: Tensor, sampling: SamplingMetadata, keep_probabilities: bool) -> Sampled:
        """`reduce_vocab`, with the distributions in whichever place and type suit `mix_rows` best."""
        stats = self.reduce_vocab(logits, sampling, keep_probabilities)
        return Sampled(stats, logits if keep_probabilities else None)

    def sample_hidden(
        self, x: Tensor, head: Weight, scratch: Tensor, sampling: SamplingMetadata, keep_probabilities: bool
    ) -> Sampled:
        """`sample_logits` of x @ head.T, with no floor. `scratch` has room for the logits, if a backend needs them."""
        self.logits(x, head, scratch)
        return self.sample_logits(scratch, sampling, keep_probabilities)

    def score_tokens(self, logits: Tensor, rows: Tensor | None, tokens: Tensor, top: int, cap: float) -> Tensor:
        """Log-probabilities under softmax(cap(logits)): of one token for each of `rows`, and of its `top` likeliest.

        `rows` (None is all) and `tokens` are int64. The result is float32 [len(tokens), len(Score) + 2 * top].
        """
        logprobs = soft_cap(logits if rows is None else logits[rows], cap).log_softmax(dim=-1)
        own = logprobs.gather(1, tokens[:, None])
        rank = (logprobs > own).sum(dim=-1, keepdim=True, dtype=torch.int32) + 1
        values, ids = logprobs.topk(top, dim=-1)
        return torch.cat([tokens[:, None].float(), own, rank.float(), ids.float(), values], dim=1)

    def cap_logits(self, logits: Tensor, cap: float) -> None:
        """Applies the soft cap in place, to contiguous float32 [rows, vocabulary]."""
        for part in logits if logits.is_cpu else [logits]:  # By rows, a CPU's tanh rounds alike in any batch.
            part.div_(cap).tanh_().mul_(cap)

    def select_experts(self, x: Tensor, router: Weight, routing: Routing) -> tuple[Tensor, Tensor]:
        """The ids and weights for `experts`, best first, from the float32 logits x @ router.T. Ties go either way."""
        logits = x.new_empty(len(x), router.shape[0], dtype=torch.float32)
        self.logits(x, router, logits)
        return routing.select(logits if isinstance(routing, SoftmaxRouting) else self.activate(logits, "sigmoid"))

    def sandwich_norm(
        self,
        x: Tensor,
        residual: Tensor,
        weight: Tensor,
        next_weights: tuple[Tensor, ...],
        eps: float,
        consumers: tuple[Weight | None, ...] = (),
    ) -> tuple[Rows, ...]:
        """Adds the norm of x to `residual` in place, and returns the sum's norm under each of `next_weights`."""
        first = self.add_rms_norm(self.rms_norm(x, weight, eps), residual, next_weights[0], eps)
        return first, *[self.rms_norm(residual, other, eps) for other in next_weights[1:]]

    def merge_branches(
        self,
        dense: Tensor,
        routed: Tensor | RoutedRows,
        residual: Tensor,
        norms: BranchNorms,
        row_scales: Tensor,
        consumer: Weight | None = None,
    ) -> Rows:
        """Sets `residual` to (residual + norm(norm(dense) + norm(routed))) * row_scales, and returns its norm."""
        routed = self.experts(*routed.arguments) if isinstance(routed, RoutedRows) else routed
        dense, routed = self.rms_norm(dense, norms.dense, norms.eps), self.rms_norm(routed, norms.routed, norms.eps)
        residual.add_(self.add_rms_norm(routed, dense, norms.both, norms.eps)).mul_(row_scales[:, None])
        return self.rms_norm(residual, norms.following, norms.eps)
