"""The cut-off of top-k and top-p, found by a search instead of a sort.

One pass over the logits finds the *peak* (the best logit) and the mass of every group of 32. These give a lower bound
for the cut-off. A program per row then searches only the groups whose peak reaches the bound: about k groups for top-k,
and the whole row only when top-p meets a flat distribution. The search runs over *keys*, integers that order as the
floats do, so it ends on an exact logit after at most 13 rounds, whatever the row holds.

So that those rounds do not each read a whole flat row, one logit of each group serves as a sample. It gives a narrow
bracket that should hold the cut-off. One pass checks that it does and gathers its logits, and the rounds read only
those. If the check fails, they read all that they otherwise would.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from unmask.kernels.interface import SamplingMetadata
from unmask.kernels.triton.launch import Launcher, ceil_div
from unmask.kernels.triton.tiles import power_of_two

GROUP = tl.constexpr(32)  # one cache line of logits
GROUPS = tl.constexpr(128)  # that a program reads at a time
GATHERED = tl.constexpr(8)  # A bracket may hold up to this many logits for each group.
INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
INF_KEY = tl.constexpr(0x7F800000)
UNALIGNED = ["temperatures", "top_ks", "top_ps"]


@triton.jit
def exp(x: tl.tensor, RATE: tl.constexpr = 1.0) -> tl.tensor:
    """e^(RATE x) in two instructions. `tl.exp` takes more, to keep results that are too small to matter here."""
    return tl.exp2(x * (RATE * LOG2_E))


@triton.jit
def capped_gap(x: tl.tensor, top: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """cap(x) - cap(top), and exactly 0 from the top on: a low temperature would magnify any rounding there."""
    gap = x - top
    if CAP > 0:  # tanh(u) = 1 - 2 / (1 + exp(2u))
        gap = 2 * CAP * (1 / (1 + exp(top, 2 / CAP)) - 1 / (1 + exp(x, 2 / CAP)))
    return tl.where(x >= top, 0.0, tl.minimum(gap, 0.0))


@triton.jit
def to_key(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True).to(tl.int64)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def from_key(key: tl.tensor) -> tl.tensor:
    return tl.where(key < 0, -key - 2**31, key).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _read(logits: tl.tensor, group: tl.tensor, vocabulary: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The logits of these groups, and which of them exist. NaN ranks highest, as it does in a sort."""
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    x = tl.load(logits + token, token < vocabulary, -INF)
    return tl.where(x < INF, x, INF), token < vocabulary


@triton.jit(do_not_specialize=UNALIGNED)
def _find_peaks(
    logits: tl.tensor,
    summaries: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    vocabulary: tl.tensor,
    CAP: tl.constexpr,
) -> None:
    """A row's summary is its groups' peaks, their masses (each relative to its own peak), and their samples."""
    row, groups = tl.program_id(0).to(tl.int64), tl.cdiv(vocabulary, GROUP)
    if (tl.load(top_ks + row) > 0) | (tl.load(top_ps + row) < 1):
        group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
        x, exists = _read(logits + row * vocabulary, group, vocabulary)
        peak = tl.max(x, 1)
        weight = exp(capped_gap(x, peak[:, None], CAP) / tl.load(temperatures + row))
        summary = summaries + row * 3 * groups + group
        tl.store(summary, peak, group < groups)
        tl.store(summary + groups, tl.sum(tl.where(exists, weight, 0.0), 1), group < groups)
        sampled = tl.arange(0, GROUP)[None, :] == group[:, None] % GROUP
        tl.store(summary + 2 * groups, tl.max(tl.where(sampled, x, -INF), 1), group < groups)


@triton.jit
def _measure(row: tl.tuple, first: tl.tensor, step: tl.tensor, CAP: tl.constexpr, BY_MASS: tl.constexpr) -> tl.tuple:
    """The number or the mass of the shortlisted logits that reach each of five evenly spaced keys.

    These are a tuple and not an axis, which the compiler would spread over threads by way of shared memory.
    """
    logits, vocabulary, shortlist, length, top, coldness = row
    pivots = [from_key(first + step * i) for i in (0, 1, 2, 3, 4)]
    totals = [tl.full((GROUPS, GROUP), 0.0, tl.float32) for _ in pivots]
    for start in tl.range(0, length, GROUPS, num_stages=3):
        place = start + tl.arange(0, GROUPS)
        x, exists = _read(logits, tl.load(shortlist + place, place < length, vocabulary), vocabulary)
        weight = tl.where(exists, exp(capped_gap(x, top, CAP) * coldness) if BY_MASS else 1.0, 0.0)
        totals = [totals[i] + tl.where(x >= pivots[i], weight, 0.0) for i in (0, 1, 2, 3, 4)]
    return [tl.sum(total) for total in totals]


@triton.jit
def _search(
    row: tl.tuple, low: tl.tensor, high: tl.tensor, need: tl.tensor, CAP: tl.constexpr, BY_MASS: tl.constexpr
) -> tl.tensor:
    """The highest key up to `high` whose measure reaches `need`, and at least `low`."""
    while low < high:
        step = (high - low) // 6 + 1
        measures = _measure(row, low + step, step, CAP, BY_MASS)
        for i in tl.static_range(5):  # Measures fall as keys rise, so those that suffice come first.
            low += tl.where((measures[i] >= need) & (low + step <= high), step, 0)
        high = tl.minimum(high, low + step - 1)
    return low


@triton.jit
def _bracket_end(
    sample: tl.tensor, low: tl.tensor, row: tl.tuple, dropped: tl.tensor, CAP: tl.constexpr, UPPER: tl.constexpr
) -> tl.tensor:
    """A key that is very likely below the cut-off, or above it, given the mass that is `dropped` below the cut-off."""
    _, _, _, _, top, coldness = row
    weights, high = exp(capped_gap(sample, top, CAP) * coldness) * GROUP, to_key(top)
    for _step in range(18):
        middle = (low + high) >> 1
        pivot = from_key(middle)
        # No logit below the pivot outweighs it, which bounds the variance of the sample's estimate.
        margin = 4 * tl.sqrt(exp(capped_gap(pivot, top, CAP) * coldness) * dropped * GROUP)
        too_low = tl.sum(tl.where(sample < pivot, weights, 0.0)) < (dropped + margin if UPPER else dropped - margin)
        low, high = tl.where(too_low, middle, low), tl.where(too_low, high, middle)
    return high if UPPER else low


@triton.jit
def _gather(
    row: tl.tuple, low: tl.tensor, high: tl.tensor, gathered: tl.tensor, room: tl.tensor, CAP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Copies the shortlisted logits from key `low` to key `high`, as many as there is room for.

    Returns how many there are, their mass, and the mass of those above them.
    """
    logits, vocabulary, shortlist, length, top, coldness = row
    lowest, highest, count = from_key(low), from_key(high), tl.full((), 0, tl.int32)
    within, above = tl.zeros((GROUPS,), tl.float32), tl.zeros((GROUPS,), tl.float32)
    for start in tl.range(0, length, GROUPS, num_stages=3):
        place = start + tl.arange(0, GROUPS)
        x, exists = _read(logits, tl.load(shortlist + place, place < length, vocabulary), vocabulary)
        weight = exp(capped_gap(x, top, CAP) * coldness)
        inside = exists & (x >= lowest) & (x <= highest)
        within += tl.sum(tl.where(inside, weight, 0.0), 1)
        above += tl.sum(tl.where(x > highest, weight, 0.0), 1)
        ones = tl.where(inside, 1.0, 0.0)  # Summed as integers, they would pass through the stack on sm_100.
        counts = tl.sum(ones, 1).to(tl.int32)
        slot = count + (tl.cumsum(counts, 0) - counts)[:, None] + tl.cumsum(ones, 1).to(tl.int32) - 1
        tl.store(gathered + slot, x, inside & (slot < room))
        count += tl.sum(counts)
    return count, tl.sum(within), tl.sum(above)


@triton.jit(do_not_specialize=UNALIGNED)
def _find_floor(
    logits: tl.tensor,
    summaries: tl.tensor,
    shortlists: tl.tensor,
    brackets: tl.tensor,
    floors: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    vocabulary: tl.tensor,
    CAP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    index, groups = tl.program_id(0).to(tl.int64), tl.cdiv(vocabulary, GROUP)
    top_k, top_p = tl.floor(tl.minimum(tl.load(top_ks + index), vocabulary)), tl.load(top_ps + index)
    low = tl.full((), -INF_KEY, tl.int64)
    if (top_k > 0) | (top_p < 1):
        coldness = tl.minimum(1 / tl.load(temperatures + index), 3e38)  # finite, since the top's gap is 0
        group = tl.arange(0, WIDTH)
        summary = summaries + index * 3 * groups + group
        peaks = tl.load(summary, group < groups, -INF)
        top = tl.max(peaks)
        weights = tl.where(group < groups, exp(capped_gap(peaks, top, CAP) * coldness), 0.0)
        masses = weights * tl.load(summary + groups, group < groups, 0.0)
        total = tl.sum(masses)
        need = tl.where(top_k > 0, top_k, top_p * total)

        # A group whose peak reaches a pivot has at least that one logit there. It also has all of its mass there, but
        # for what the other logits could weigh from below the pivot. The bound need not be tight, so this stops early.
        high = to_key(top)
        for _ in range(16):
            middle = (low + high) >> 1
            pivot = from_key(middle)
            certain = tl.maximum(weights, masses - GROUP * exp(capped_gap(pivot, top, CAP) * coldness))
            enough = tl.sum(tl.where(peaks >= pivot, tl.where(top_k > 0, 1.0, certain), 0.0)) >= need
            low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)

        listed = ((peaks >= from_key(low)) & (group < groups)).to(tl.int32)
        shortlist = shortlists + index * groups
        tl.store(shortlist + tl.cumsum(listed, 0) - 1, group, listed != 0)
        tl.debug_barrier()  # Threads read each other's entries.
        length, high = tl.sum(listed), to_key(top)
        row = logits + index * vocabulary, vocabulary, shortlist, length, top, coldness
        if top_k > 0:
            low = _search(row, low, high, top_k, CAP, False)
            if top_p < 1:
                need = top_p * _measure(row, low, 0, CAP, True)[0]
        elif WIDTH > 2 * GROUPS and length > 2 * GROUPS:  # The first test is made at compile time.
            sample = tl.load(summary + 2 * groups, group < groups, INF)
            first = _bracket_end(sample, low, row, total - need, CAP, False)
            last = _bracket_end(sample, low, row, total - need, CAP, True)
            gathered, room = brackets + index * groups * GATHERED, groups * GATHERED
            count, within, above = _gather(row, first, last, gathered, room, CAP)
            rest = tl.where(count <= room, need - above, -1.0)  # what the gathered logits must supply
            if (rest > 0) & (rest <= within):
                length = tl.cdiv(count, GROUP)
                tl.store(shortlist + group, group, group < length)
                tl.debug_barrier()
                low = _search((gathered, count, shortlist, length, top, coldness), first, last, rest, CAP, True)
                high = low  # Nothing is left to search.
        if top_p < 1:
            low = _search(row, low, high, need, CAP, True)
    tl.store(floors + index, from_key(low))


def logit_floor(launch: Launcher, logits: Tensor, sampling: SamplingMetadata, top_k: Tensor, top_p: Tensor) -> Tensor:
    logits, (rows, vocabulary) = logits.contiguous(), logits.shape
    groups = ceil_div(vocabulary, GROUP.value)
    summaries, floors = logits.new_empty(rows, 3, groups), logits.new_empty(rows)
    shortlists = logits.new_empty(rows, groups, dtype=torch.int32)
    settings = *(t.contiguous() for t in (sampling.temperature, top_k, top_p)), vocabulary, float(sampling.soft_cap)
    launch(_find_peaks, (rows, ceil_div(groups, GROUPS.value)), logits, summaries, *settings, num_warps=8)
    # From sm_100 on, the kernel spills registers with 16 warps, or with room for only a few groups.
    warps, least = (16, 1) if launch.target.capability < 100 else (8, 512)
    buffers = logits, summaries, shortlists, logits.new_empty(rows, groups * GATHERED.value), floors
    launch(_find_floor, (rows,), *buffers, *settings, max(power_of_two(groups), least), num_warps=warps)
    return floors
