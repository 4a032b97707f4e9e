"""The vocabulary reduction.

Each row is cut into segments, so that even one row fills the GPU. One pass summarizes every segment without the banned
token. A second kernel combines a row's summaries, adds the banned token, and reads again only the segment that the draw
falls in.
"""

import triton
import triton.language as tl
from torch import Tensor

from unmask.kernels.interface import SamplingMetadata, Stat
from unmask.kernels.triton.floor import INF, capped_gap
from unmask.kernels.triton.launch import Launcher, ceil_div
from unmask.kernels.triton.tiles import power_of_two

SEGMENT = 2048
MIN_SEGMENTS = 16  # that `_pick` makes room for. Triton 3.6 cannot compile its running sum over one or two
FIELDS = tl.constexpr(6)  # of a summary: best logit, its id, second logit, mass, sum of weight x log weight, raw mass
STATS = tl.constexpr(len(Stat))
UNALIGNED = ["temperatures", "uniforms", "floors", "rows", "banned"]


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
    """Weights are relative to the segment's best logit. A raw mass of NaN marks a logit of NaN or +inf."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    segment, segments = tl.program_id(1), tl.num_programs(1)
    real = row < rows
    token = segment * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x = tl.load(logits + row * vocabulary + token, real & (token < vocabulary), 0.0)
    sound = x < INF
    allowed = (token < vocabulary) & (token != banned)
    x = tl.where(allowed & sound, x, -INF)
    best = tl.max(x, 1, keep_dims=True)
    best_id = tl.min(tl.where(allowed & (x == best), token, vocabulary - 1), 1, keep_dims=True)
    second = tl.max(tl.where(token == best_id, -INF, x), 1, keep_dims=True)

    gap = capped_gap(x, best, CAP)
    raw_mass = tl.sum(tl.where(sound, tl.where(allowed, tl.exp(gap), 0.0), float("nan")), 1, keep_dims=True)
    if floors is not None:  # Where this lowers the floor, `_pick` drops the segment unless it holds the row's best.
        allowed &= x >= tl.minimum(tl.load(floors + row, real, 0.0), best)
    log_weight = gap / tl.load(temperatures + row, real, 1.0)
    weight = tl.where(allowed, tl.exp(log_weight), 0.0)
    summary = summaries + row * FIELDS * segments + segment
    tl.store(summary, best, real)
    tl.store(summary + segments, best_id.to(tl.float32), real)
    tl.store(summary + 2 * segments, second, real)
    tl.store(summary + 3 * segments, tl.sum(weight, 1, keep_dims=True), real)
    tl.store(summary + 4 * segments, tl.sum(tl.where(weight > 0, weight * log_weight, 0.0), 1, keep_dims=True), real)
    tl.store(summary + 5 * segments, raw_mass, real)


@triton.jit
def _weigh(
    x: tl.tensor, top: tl.tensor, floor: tl.tensor, temperature: tl.tensor, CAP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Relative to `top`: the weight in the row's distribution, its log (0 for no weight), and the raw weight."""
    gap = capped_gap(x, top, CAP)
    weight = tl.where(x >= floor, tl.exp(gap / temperature), 0.0)
    return weight, tl.where(weight > 0, gap / temperature, 0.0), tl.exp(gap)


@triton.jit
def _cross(weights: tl.tensor, ids: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The first id whose running sum passes `target`. Rounding never picks a zero weight; -1 if all are zero."""
    last = tl.max(tl.where(weights > 0, ids, -1), 1, keep_dims=True)
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 1) > target), ids, last), 1, keep_dims=True)


@triton.jit(do_not_specialize=UNALIGNED)
def _pick(
    logits: tl.tensor,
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
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    real = row < rows
    logits += row * vocabulary
    temperature, uniform = tl.load(temperatures + row, real, 1.0), tl.load(uniforms + row, real, -1.0)
    segment, segments = tl.arange(0, SEGMENTS)[None, :], (vocabulary + COLUMNS - 1) // COLUMNS
    summary, exists = summaries + row * FIELDS * segments + segment, real & (segment < segments)
    bests = tl.load(summary, exists, -INF)
    best_ids = tl.load(summary + segments, exists, 0.0).to(tl.int32)
    best = tl.max(bests, 1, keep_dims=True)
    best_id = tl.min(tl.where(exists & (bests == best), best_ids, vocabulary - 1), 1, keep_dims=True)
    seconds = tl.where(best_ids == best_id, tl.load(summary + 2 * segments, exists, -INF), bests)

    bans = tl.where(real, banned, -1).to(tl.uint32) < vocabulary
    ban = tl.load(logits + banned, bans, -INF)
    top = tl.maximum(best, ban)
    second = tl.maximum(tl.max(seconds, 1, keep_dims=True), ban)
    floor = (
        tl.full((ROWS, 1), -INF, tl.float32) if floors is None else tl.minimum(tl.load(floors + row, real, 0.0), best)
    )

    factor, log_factor, raw_factor = _weigh(bests, top, floor, temperature, CAP)
    ban_weight, ban_log, ban_raw = _weigh(ban, top, floor, temperature, CAP)
    ban_weight, ban_raw = tl.where(bans, ban_weight, 0.0), tl.where(bans, ban_raw, 0.0)
    masses = factor * tl.load(summary + 3 * segments, exists, 0.0)
    logs = factor * tl.load(summary + 4 * segments, exists, 0.0) + masses * log_factor
    raw_mass = tl.sum(raw_factor * tl.load(summary + 5 * segments, exists, 0.0), 1, keep_dims=True) + ban_raw
    masses = masses.to(tl.float64)  # In a flat distribution one token is near float32's resolution of the whole.
    drawable = tl.sum(masses, 1, keep_dims=True)
    valid = (raw_mass > 0) & (best > -INF) & (ban < INF)
    mass = tl.where(valid, drawable.to(tl.float32) + ban_weight, float("nan"))

    target = uniform.to(tl.float64) * drawable
    landed = _cross(masses, segment, target)
    target -= tl.sum(tl.where(segment < landed, masses, 0.0), 1, keep_dims=True)
    token = landed * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    read = valid & (uniform >= 0) & (landed >= 0) & (token < vocabulary)
    weights, _, _ = _weigh(tl.load(logits + token, read, 0.0), top, floor, temperature, CAP)
    drawn = _cross(tl.where(read & (token != banned), weights, 0.0), token, target.to(tl.float32))
    pick = tl.where(drawn >= 0, drawn, best_id)

    pick_weight, _, pick_raw = _weigh(tl.load(logits + pick, real, 0.0), top, floor, temperature, CAP)
    best_weight, _, _ = _weigh(best, top, floor, temperature, CAP)
    second_weight, _, _ = _weigh(second, top, floor, temperature, CAP)
    entropy = tl.log(mass) - (tl.sum(logs, 1, keep_dims=True) + ban_weight * ban_log) / mass
    stats += row * STATS  # in the order of `Stat`
    tl.store(stats, pick.to(tl.float32), real)
    tl.store(stats + 1, best_id.to(tl.float32), real)
    tl.store(stats + 2, pick_weight / mass, real)
    tl.store(stats + 3, tl.where(valid, pick_raw / raw_mass, float("nan")), real)
    tl.store(stats + 4, tl.where(entropy < 0, 0.0, entropy), real)
    tl.store(stats + 5, (best_weight - second_weight) / mass, real)
    tl.store(norms + row * 3, top, real)
    tl.store(norms + row * 3 + 1, floor, real)
    tl.store(norms + row * 3 + 2, mass, real)


@triton.jit(do_not_specialize=UNALIGNED)
def _normalize(
    logits: tl.tensor,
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
    place, inside = logits + row * vocabulary + token, real & (token < vocabulary)
    top, floor = tl.load(norms + row * 3, real, 0.0), tl.load(norms + row * 3 + 1, real, 0.0)
    weights, _, _ = _weigh(tl.load(place, inside, 0.0), top, floor, tl.load(temperatures + row, real, 1.0), CAP)
    tl.store(place, weights / tl.load(norms + row * 3 + 2, real, 1.0), inside)


def reduce_vocab(launch: Launcher, logits: Tensor, sampling: SamplingMetadata, keep_probabilities: bool) -> Tensor:
    rows, vocabulary = logits.shape
    tile = launch.target.elementwise(min(vocabulary, SEGMENT))
    grid = row_tiles, segments = ceil_div(rows, tile.rows), ceil_div(vocabulary, tile.columns)
    summaries = logits.new_empty(rows, FIELDS.value, segments)
    stats, norms = logits.new_empty(rows, len(Stat)), logits.new_empty(rows, 3)  # norms: top logit, floor, mass
    temperature, uniform = sampling.temperature.contiguous(), sampling.uniform.contiguous()
    floor = None if sampling.floor is None else sampling.floor.contiguous()
    sizes, constants = (rows, vocabulary, sampling.banned), (float(sampling.soft_cap), tile.rows, tile.columns)
    launch(_summarize, grid, logits, summaries, temperature, floor, *sizes, *constants, num_warps=tile.warps)
    arguments = logits, summaries, stats, norms, temperature, uniform, floor, *sizes, *constants
    launch(_pick, (row_tiles,), *arguments, max(power_of_two(segments), MIN_SEGMENTS), num_warps=tile.warps)
    if keep_probabilities:
        launch(_normalize, grid, logits, norms, temperature, rows, vocabulary, *constants, num_warps=tile.warps)
    return stats
