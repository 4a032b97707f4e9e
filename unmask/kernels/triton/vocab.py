"""Picks a token from each row of logits, and measures the row's distribution.

Each row is cut into *segments*, so that even one row fills the GPU. One pass summarizes every segment without the
banned token. A second kernel combines a row's summaries, adds the banned token, and looks again only at the segment
that the draw falls in. The head's product (head.py) can write the summaries in place of the logits. The second kernel
then computes again the few logits that it needs.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from unmask.kernels.interface import SamplingMetadata, Stat
from unmask.kernels.triton.floor import INF, capped_gap, exp
from unmask.kernels.triton.launch import Launcher, ceil_div
from unmask.kernels.triton.tiles import power_of_two

SEGMENT = 2048
MIN_SEGMENTS = 16  # that `_pick` makes room for. Triton 3.6 cannot compile its running sum over one or two
GROUP = tl.constexpr(32)  # the tokens of a segment whose logits a draw computes again
FIELDS = tl.constexpr(6)  # of a summary: best logit, its id, second logit, mass, sum of weight x log weight, raw mass
NORMS = tl.constexpr(4)  # of a row: top logit, floor, mass, the banned token's weight
STATS = tl.constexpr(len(Stat))
UNALIGNED = ["temperatures", "uniforms", "floors", "rows", "banned"]


@dataclass(frozen=True, slots=True)
class Product:
    """What stands in for logits that were never written."""

    x: Tensor  # [rows, depth]
    head: Tensor  # [vocabulary, depth]
    group_masses: Tensor  # [rows, segments, groups of a segment], each relative to its segment's best logit
    banned_logits: Tensor  # [rows]


@triton.jit
def store_masses(
    gap: tl.tensor, kept: tl.tensor, temperature: tl.tensor, summary: tl.tensor, segments: tl.tensor, real: tl.tensor
) -> tl.tensor:
    """Stores the last three fields of a summary, and returns each token's weight relative to the best.

    `gap` is each token's capped logit less the best's, and `kept` is the same with -inf below the floor.
    """
    log_weight = tl.maximum(kept * tl.minimum(1 / temperature, 1e30), -3e38)  # finite, to be multiplied by 0
    weight = exp(log_weight)
    tl.store(summary + 5 * segments, tl.sum(exp(gap), 1, keep_dims=True), real)
    tl.store(summary + 4 * segments, tl.sum(weight * log_weight, 1, keep_dims=True), real)
    tl.store(summary + 3 * segments, tl.sum(weight, 1, keep_dims=True), real)
    return weight


@triton.jit(do_not_specialize=UNALIGNED)
def _summarize(
    logits: tl.tensor,
    summaries: tl.tensor,
    temperatures: tl.tensor,
    floors: tl.tensor,
    rows: tl.tensor,
    vocabulary: tl.tensor,
    banned: tl.tensor,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    segment, segments = tl.program_id(1), tl.num_programs(1)
    real = row < rows
    token = segment * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x = tl.load(logits + row * vocabulary + token, real & (token < vocabulary), 0.0)
    allowed = (token < vocabulary) & (token != banned)
    x = tl.where(allowed, tl.where(x < INF, x, INF), -INF)  # NaN counts as +inf, for which `_pick` looks
    summary = summaries + row * FIELDS * segments + segment
    best = tl.max(x, 1, keep_dims=True)
    best_id = tl.min(tl.where(allowed & (x == best), token, vocabulary), 1, keep_dims=True)
    tl.store(summary, best, real)
    tl.store(summary + segments, best_id.to(tl.float32), real)
    tl.store(summary + 2 * segments, tl.max(tl.where(token == best_id, -INF, x), 1, keep_dims=True), real)
    gap = tl.where(allowed, capped_gap(x, best, CAP), -INF)
    kept = gap
    if floors is not None:  # Where this lowers the floor, `_pick` drops the segment unless it holds the row's best.
        kept = tl.where(x >= tl.minimum(tl.load(floors + row, real, 0.0), best), gap, -INF)
    store_masses(gap, kept, tl.load(temperatures + row, real, 1.0), summary, segments, real)


@triton.jit
def weigh(
    x: tl.tensor, top: tl.tensor, floor: tl.tensor, temperature: tl.tensor, CAP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Relative to `top`: the weight in the row's distribution, its log (0 for no weight), and the raw weight."""
    gap = capped_gap(x, top, CAP)
    weight = tl.where(x >= floor, exp(gap / temperature), 0.0)
    return weight, tl.where(weight > 0, gap / temperature, 0.0), exp(gap)


@triton.jit
def _cross(weights: tl.tensor, ids: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first id whose running sum passes `target`, and what is left of the target where that id begins.

    Rounding never picks a zero weight. If all are zero, the id is -1.
    """
    last = tl.max(tl.where(weights > 0, ids, -1), 1, keep_dims=True)
    found = tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 1) > target), ids, last), 1, keep_dims=True)
    return found, target - tl.sum(tl.where(ids < found, weights, 0.0), 1, keep_dims=True)


@triton.jit
def _compute_logits(x: tl.tensor, head: tl.tensor, token: tl.tensor, wanted: tl.tensor, depth: tl.tensor) -> tl.tensor:
    """The logits of a group of tokens for each row of hidden states that `x` points at."""
    COUNT: tl.constexpr = token.numel
    k = tl.arange(0, 128)[None, :]
    x, head = x.broadcast_to(token.shape).reshape(COUNT, 1), head + token.to(tl.int64).reshape(COUNT, 1) * depth
    total = tl.zeros((COUNT, 128), tl.float32)
    for start in range(0, depth, 128):
        inside = wanted.reshape(COUNT, 1) & (start + k < depth)
        left, right = tl.load(x + start + k, inside, 0.0), tl.load(head + start + k, inside, 0.0)
        total += left.to(tl.float32) * right.to(tl.float32)
    return tl.sum(total, 1).reshape(token.shape)


@triton.jit(do_not_specialize=UNALIGNED)
def _pick(
    logits: tl.tensor,
    x: tl.tensor,
    head: tl.tensor,
    group_masses: tl.tensor,
    banned_logits: tl.tensor,
    depth: tl.tensor,
    summaries: tl.tensor,
    stats: tl.tensor,
    norms: tl.tensor,
    temperatures: tl.tensor,
    uniforms: tl.tensor,
    floors: tl.tensor,
    rows: tl.tensor,
    vocabulary: tl.tensor,
    banned: tl.tensor,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    """It takes either `logits`, or the tensors of a `Product` and their depth."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    real = row < rows
    temperature, uniform = tl.load(temperatures + row, real, 1.0), tl.load(uniforms + row, real, -1.0)

    # The row's best logits.
    segment, segments = tl.arange(0, SEGMENTS)[None, :], (vocabulary + COLUMNS - 1) // COLUMNS
    summary, exists = summaries + row * FIELDS * segments + segment, real & (segment < segments)
    bests = tl.load(summary, exists, -INF)
    best_ids = tl.load(summary + segments, exists, 0.0).to(tl.int32)
    best = tl.max(bests, 1, keep_dims=True)
    best_id = tl.min(tl.where(exists & (bests == best), best_ids, vocabulary), 1, keep_dims=True)
    best_id = tl.minimum(best_id, vocabulary - 1)  # A broken row still gets a valid id.
    seconds = tl.where(best_ids == best_id, tl.load(summary + 2 * segments, exists, -INF), bests)
    bans = tl.where(real, banned, -1).to(tl.uint32) < vocabulary
    ban = tl.load(banned_logits + row if logits is None else logits + row * vocabulary + banned, bans, -INF)
    top = tl.maximum(best, ban)
    second = tl.maximum(tl.max(seconds, 1, keep_dims=True), ban)
    floor = (
        tl.full((ROWS, 1), -INF, tl.float32) if floors is None else tl.minimum(tl.load(floors + row, real, 0.0), best)
    )

    # Its masses, relative to the top logit.
    factor, log_factor, raw_factor = weigh(bests, top, floor, temperature, CAP)
    ban_weight, ban_log, ban_raw = weigh(ban, top, floor, temperature, CAP)
    ban_weight, ban_raw = tl.where(bans, ban_weight, 0.0), tl.where(bans, ban_raw, 0.0)
    masses = factor * tl.load(summary + 3 * segments, exists, 0.0)
    logs = factor * tl.load(summary + 4 * segments, exists, 0.0) + masses * log_factor
    raw_mass = tl.sum(raw_factor * tl.load(summary + 5 * segments, exists, 0.0), 1, keep_dims=True) + ban_raw
    masses = masses.to(tl.float64)  # In a flat distribution one token is near float32's resolution of the whole.
    drawable = tl.sum(masses, 1, keep_dims=True)
    valid = (raw_mass > 0) & (best > -INF) & (best < INF) & (ban < INF)
    mass = tl.where(valid, drawable.to(tl.float32) + ban_weight, float("nan"))

    # The draw falls in a segment, then in one of its groups if the logits have to be computed, and then on a token.
    landed, rest = _cross(masses, segment, uniform.to(tl.float64) * drawable)
    draws, target = valid & (uniform >= 0) & (landed >= 0), rest.to(tl.float32)
    if logits is not None:
        token = landed * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        read = draws & (token < vocabulary)
        near = tl.load(logits + row * vocabulary + token, read, 0.0)
    else:
        group = landed * (COLUMNS // GROUP) + tl.arange(0, COLUMNS // GROUP)[None, :]
        shares = tl.load(group_masses + row * segments * (COLUMNS // GROUP) + group, draws, 0.0)
        shares *= tl.sum(tl.where(segment == landed, factor, 0.0), 1, keep_dims=True)
        chosen, target = _cross(shares, group, target)
        token = chosen * GROUP + tl.arange(0, GROUP)[None, :]
        read = draws & (chosen >= 0) & (token < vocabulary)
        # A logit that is computed again may round differently, which a low temperature would magnify in the best.
        near = tl.where(token == best_id, best, _compute_logits(x + row * depth, head, token, read, depth))
    weights, _, _ = weigh(near, top, floor, temperature, CAP)
    drawn, _ = _cross(tl.where(read & (token != banned), weights, 0.0), token, target)
    picked = tl.where(drawn >= 0, tl.max(tl.where(token == drawn, near, -INF), 1, keep_dims=True), best)

    pick_weight, _, pick_raw = weigh(picked, top, floor, temperature, CAP)
    best_weight, _, _ = weigh(best, top, floor, temperature, CAP)
    second_weight, _, _ = weigh(second, top, floor, temperature, CAP)
    entropy = tl.log(mass) - (tl.sum(logs, 1, keep_dims=True) + ban_weight * ban_log) / mass
    stats += row * STATS  # in the order of `Stat`
    tl.store(stats, tl.where(drawn >= 0, drawn, best_id).to(tl.float32), real)
    tl.store(stats + 1, best_id.to(tl.float32), real)
    tl.store(stats + 2, pick_weight / mass, real)
    tl.store(stats + 3, tl.where(valid, pick_raw / raw_mass, float("nan")), real)
    tl.store(stats + 4, tl.where(entropy < 0, 0.0, entropy), real)
    tl.store(stats + 5, (best_weight - second_weight) / mass, real)
    has_mass = drawable > 0
    chance = tl.where(has_mass, pick_weight / tl.where(has_mass, drawable, 1.0).to(tl.float32), 1.0)
    tl.store(stats + 6, tl.where(valid, chance, float("nan")), real)
    norms += row * NORMS
    tl.store(norms, top, real)
    tl.store(norms + 1, floor, real)
    tl.store(norms + 2, mass, real)
    tl.store(norms + 3, ban_weight, real)


@triton.jit(do_not_specialize=UNALIGNED)
def _normalize(
    logits: tl.tensor,
    probabilities: tl.tensor,
    norms: tl.tensor,
    temperatures: tl.tensor,
    rows: tl.tensor,
    vocabulary: tl.tensor,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = row < rows
    place, inside = row * vocabulary + token, real & (token < vocabulary)
    norms += row * NORMS
    top, floor, temperature = tl.load(norms, real), tl.load(norms + 1, real), tl.load(temperatures + row, real, 1.0)
    weights, _, _ = weigh(tl.load(logits + place, inside, 0.0), top, floor, temperature, CAP)
    tl.store(probabilities + place, weights / tl.load(norms + 2, real, 1.0), inside)


def pick(
    launch: Launcher, source: Tensor | Product, summaries: Tensor, columns: int, sampling: SamplingMetadata
) -> tuple[Tensor, Tensor]:
    """The stats and the norms of each row, from the summaries of its segments of `columns` tokens."""
    rows, _, segments = summaries.shape
    if isinstance(source, Product):
        vocabulary, depth = source.head.shape
        inputs: tuple[object, ...] = None, source.x, source.head, source.group_masses, source.banned_logits, depth
        tile = launch.target.elementwise(SEGMENT)
    else:
        vocabulary, inputs, tile = source.shape[1], (source, *[None] * 5), launch.target.elementwise(columns)
    stats, norms = summaries.new_empty(rows, len(Stat)), summaries.new_empty(rows, NORMS.value)
    floor = None if sampling.floor is None else sampling.floor.contiguous()
    settings = sampling.temperature.contiguous(), sampling.uniform.contiguous(), floor
    constants = float(sampling.soft_cap), tile.rows, columns, max(power_of_two(segments), MIN_SEGMENTS)
    arguments = *inputs, summaries, stats, norms, *settings, rows, vocabulary, sampling.banned, *constants
    launch(_pick, (ceil_div(rows, tile.rows),), *arguments, num_warps=tile.warps)
    return stats, norms


def reduce_vocab(launch: Launcher, logits: Tensor, sampling: SamplingMetadata, probabilities: Tensor | None) -> Tensor:
    """Returns the stats, and writes each row's distribution to `probabilities`, which may be the logits themselves."""
    rows, vocabulary = logits.shape
    tile = launch.target.elementwise(min(vocabulary, SEGMENT))
    grid = _, segments = ceil_div(rows, tile.rows), ceil_div(vocabulary, tile.columns)
    summaries, temperature = logits.new_empty(rows, FIELDS.value, segments), sampling.temperature.contiguous()
    floor = None if sampling.floor is None else sampling.floor.contiguous()
    sizes, constants = (rows, vocabulary), (float(sampling.soft_cap), tile.rows, tile.columns)
    inputs = logits, summaries, temperature, floor, *sizes, sampling.banned
    launch(_summarize, grid, *inputs, *constants, num_warps=tile.warps)
    stats, norms = pick(launch, logits, summaries, tile.columns, sampling)
    if probabilities is not None:
        launch(_normalize, grid, logits, probabilities, norms, temperature, *sizes, *constants, num_warps=tile.warps)
    return stats
