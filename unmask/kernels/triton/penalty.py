"""The repetition penalty, which touches only the logits of tokens that were seen."""

import triton
import triton.language as tl
from torch import Tensor

from unmask.kernels.triton.launch import Launcher, ceil_div

BLOCK = 4096
PARTS = 8  # programs for each row, at most. Few, so that a row which is skipped costs next to nothing


@triton.jit(do_not_specialize=["slots", "repetition"])
def _penalize(
    logits: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    repetition: tl.tensor,
    vocabulary: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    if slot >= 0:
        factor = tl.load(repetition + row)
        for start in range(tl.program_id(1) * BLOCK, vocabulary, tl.num_programs(1) * BLOCK):
            token = start + tl.arange(0, BLOCK)
            seen = tl.load(counts + slot * vocabulary + token, token < vocabulary, 0) > 0
            place = logits + row * vocabulary + token
            x = tl.load(place, seen, 0.0)
            tl.store(place, tl.where(x < 0, x * factor, tl.div_rn(x, factor)), seen)


def penalize(launch: Launcher, logits: Tensor, counts: Tensor, slots: Tensor, repetition: Tensor) -> None:
    rows, vocabulary = logits.shape
    grid = rows, min(PARTS, ceil_div(vocabulary, BLOCK))
    launch(_penalize, grid, logits, counts, slots.contiguous(), repetition.contiguous(), vocabulary, BLOCK, num_warps=8)
