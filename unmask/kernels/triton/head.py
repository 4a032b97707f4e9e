"""The vocabulary head's product for rows that need no logits.

Each tile of the product is a segment (see vocab.py), and leaves its summary in place of its logits. Where the whole
distribution is wanted, the tile also leaves its tokens' weights in 16 bits, and one more pass makes
probabilities of them.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from unmask.kernels.interface import Sampled, SamplingMetadata
from unmask.kernels.triton.floor import INF, exp
from unmask.kernels.triton.launch import INTERPRETED, Launcher, ceil_div, operand_type
from unmask.kernels.triton.tables import LIBRARY, Problem, Tile, type_name
from unmask.kernels.triton.tiles import Target
from unmask.kernels.triton.vocab import FIELDS, GROUP, NORMS, UNALIGNED, Product, pick, store_masses, weigh

STEP = tl.constexpr(64)  # input features of one loop iteration
ALIGNMENT = 8  # A tensor descriptor's rows start at multiples of 16 bytes.
RESCALED = 4096  # weights that one program rescales


@triton.jit
def _store_best(
    x: tl.tensor, first_token: tl.tensor, summary: tl.tensor, segments: tl.tensor, real: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Stores the first three fields of a summary. Returns each row's best logit, and x less that.

    It compares nothing, since a tile has too few registers left for the results. As an unsigned integer, x - best is 0
    for the best and rises as x falls. With each 0 replaced by its column, the least integer is thus the best token's
    column. Read as a float again, a column is as good as 0.
    """
    best = tl.max(x, 1, keep_dims=True)
    finite = tl.maximum(best, -3e38)
    bits = tl.maximum((x - finite).to(tl.uint32, bitcast=True), tl.arange(0, x.shape[1])[None, :].to(tl.uint32))
    column = tl.minimum(tl.min(bits, 1, keep_dims=True), x.shape[1] - 1).to(tl.uint32)
    second = tl.min(bits - (column + 1), 1, keep_dims=True) + (column + 1)  # The best wraps round to the highest.
    tl.store(summary, best, real)
    tl.store(summary + segments, (first_token + column).to(tl.float32), real)
    tl.store(summary + 2 * segments, finite + second.to(tl.float32, bitcast=True), real)
    return finite, bits.to(tl.float32, bitcast=True)


@triton.jit
def _cap_gap(gap: tl.tensor, best: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """`capped_gap` of best + gap, without the comparisons and divisions for which a tile has no registers left."""
    high, low = tl.rsqrt(1 + exp(best, 2 / CAP)), tl.rsqrt(1 + exp(best + gap, 2 / CAP))
    capped = tl.minimum(2 * CAP * (high * high - low * low), 0.0)
    # The cap only narrows a gap, so the best's stays 0. The last term carries -inf and NaN over, and nothing else.
    return tl.maximum(capped, gap) + gap * 1e-30


@triton.jit(do_not_specialize=UNALIGNED)
def _project(
    x: tl.tensor_descriptor,
    head: tl.tensor_descriptor,
    weights: tl.tensor_descriptor,
    summaries: tl.tensor,
    group_masses: tl.tensor,
    banned_logits: tl.tensor,
    temperatures: tl.tensor,
    rows: tl.tensor,
    vocabulary: tl.tensor,
    banned: tl.tensor,
    depth: tl.tensor,
    CAP: tl.constexpr,
    OPERAND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A descriptor reads zeros past its tensor's edges and writes nothing there, so the loop needs no mask."""
    # The tiles of one segment run side by side, so that the head is read from memory once.
    row_tiles, segments = tl.cdiv(rows, ROWS), tl.cdiv(vocabulary, COLUMNS)
    first_row, segment = tl.program_id(0) % row_tiles * ROWS, tl.program_id(0) // row_tiles
    first_token, logits = segment * COLUMNS, tl.zeros((ROWS, COLUMNS), tl.float32)
    tl.assume(depth > 0)  # If the loop might not run, ptxas waits after every wgmma.
    for k in range(0, depth, STEP):
        left, right = x.load([first_row, k]).to(OPERAND), head.load([first_token, k]).to(OPERAND)
        logits = tl.dot(left, right.T, logits, input_precision="ieee")

    row, column = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    real, ban, end = row < rows, banned - first_token, vocabulary - first_token
    if end < COLUMNS:  # Few tiles need a mask.
        logits = tl.where(column < end, logits, -INF)
    if (ban >= 0) & (ban < COLUMNS):
        tl.store(banned_logits + row, tl.sum(tl.where(column == ban, logits, 0.0), 1, keep_dims=True), real)
        logits = tl.where(column == ban, -INF, logits)

    summary = summaries + row * FIELDS * segments + segment
    best, gap = _store_best(logits, first_token, summary, segments, real)
    if CAP > 0:
        gap = _cap_gap(gap, best, CAP)
    weight = store_masses(gap, gap, tl.load(temperatures + row, real, 1.0), summary, segments, real)
    GROUPS: tl.constexpr = COLUMNS // GROUP
    group = (row * segments + segment) * GROUPS + tl.arange(0, GROUPS)[None, :]
    tl.store(group_masses + group, tl.sum(weight.reshape(ROWS, GROUPS, GROUP), 2), real)
    if weights is not None:
        weights.store([first_row, first_token], weight.to(weights.dtype))


@triton.jit(do_not_specialize=UNALIGNED)
def _rescale(
    weights: tl.tensor,
    summaries: tl.tensor,
    norms: tl.tensor,
    temperatures: tl.tensor,
    width: tl.tensor,
    banned: tl.tensor,
    CAP: tl.constexpr,
    COLUMNS: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    """Turns weights that are relative to their segment's best logit into probabilities, in place."""
    row, segments = tl.program_id(1).to(tl.int64), tl.cdiv(width, COLUMNS)
    segment = tl.program_id(0) * SEGMENTS + tl.arange(0, SEGMENTS)[:, None]
    token = segment * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    place = weights + row * width + token
    weight = tl.load(place, token < width, 0.0).to(tl.float32)
    norms += row * NORMS
    best = tl.load(summaries + row * FIELDS * segments + segment, segment < segments, -INF)
    factor, _, _ = weigh(best, tl.load(norms), -INF, tl.load(temperatures + row), CAP)
    weight = tl.where(token == banned, tl.load(norms + 3), weight * factor)
    tl.store(place, weight * (1 / tl.load(norms + 2)), token < width)


def head_tile(target: Target, x: Tensor, head: Tensor) -> Tile:
    """The product is used only where it was measured to beat PyTorch's, followed by a pass over the logits."""
    if head.shape[1] % ALIGNMENT or (target.capability < 90 and not INTERPRETED):  # Older chips lack descriptors.
        return LIBRARY
    problem = Problem("head", type_name(head.dtype), type_name(x.dtype), tuple(head.shape), len(x))
    return target.measured(problem) or LIBRARY


def sample_hidden(
    launch: Launcher, x: Tensor, head: Tensor, tile: Tile, sampling: SamplingMetadata, keep_probabilities: bool
) -> Sampled:
    x, rows, (vocabulary, depth) = x.contiguous(), len(x), head.shape
    segments, width = ceil_div(vocabulary, tile.columns), ceil_div(vocabulary, ALIGNMENT) * ALIGNMENT
    temperature, banned, cap = sampling.temperature.contiguous(), sampling.banned, float(sampling.soft_cap)
    summaries = temperature.new_empty(rows, FIELDS.value, segments)
    extras = temperature.new_empty(rows, segments, tile.columns // GROUP.value), temperature.new_empty(rows)
    weights = x.new_empty(rows, width) if keep_probabilities else None
    descriptors = (
        TensorDescriptor.from_tensor(x, [tile.rows, STEP.value]),
        TensorDescriptor.from_tensor(head, [tile.columns, STEP.value]),
        None if weights is None else TensorDescriptor.from_tensor(weights, [tile.rows, tile.columns]),
    )
    constants = cap, operand_type(x.dtype), tile.rows, tile.columns
    arguments = *descriptors, summaries, *extras, temperature, rows, vocabulary, banned, depth, *constants
    launch(_project, (ceil_div(rows, tile.rows) * segments,), *arguments, num_warps=tile.warps, num_stages=tile.stages)
    stats, norms = pick(launch, Product(x, head, *extras), summaries, tile.columns, sampling)
    if weights is None:
        return Sampled(stats, None)
    grid, sizes = (ceil_div(width, RESCALED), rows), (tile.columns, RESCALED // tile.columns)
    launch(_rescale, grid, weights, summaries, norms, temperature, width, banned, cap, *sizes)
    return Sampled(stats, weights[:, :vocabulary])
