"""Log-probabilities of one token a row and of the row's likeliest, in one pass over the logits.

The pass leaves three numbers for each *span* of a row: its best logit, its mass, and how many of its logits beat the
token's. A program for each row adds these up. It then takes the likeliest tokens one at a time, each from the span that
has the best logit left, so it reads one span for each token that it reports.
"""

import triton
import triton.language as tl
from torch import Tensor

from unmask.kernels.interface import Score
from unmask.kernels.triton.floor import INF, capped_gap, exp, from_key, to_key
from unmask.kernels.triton.launch import Launcher, ceil_div
from unmask.kernels.triton.tiles import power_of_two

SPAN = tl.constexpr(256)
SPANS = tl.constexpr(16)  # that a program of the pass reads
SCORES = tl.constexpr(len(Score))
LAST_ID = tl.constexpr(2**31 - 1)
NOTHING = tl.constexpr(-(2**63) + 1)  # below the order of every token
UNALIGNED = ["rows", "tokens", "top"]


@triton.jit
def _read(logits: tl.tensor, token: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    """NaN ranks highest, as it does in a sort."""
    x = tl.load(logits + token, token < vocabulary, -INF)
    return tl.where(x < INF, x, INF)


@triton.jit
def _order(x: tl.tensor, token: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    """An integer that is higher for a higher logit, and on a tie for a lower id."""
    return tl.where(token < vocabulary, to_key(x) << 32 | (token ^ LAST_ID), NOTHING)


@triton.jit
def _token_of(order: tl.tensor) -> tl.tensor:
    return order.to(tl.int32) ^ LAST_ID


@triton.jit(do_not_specialize=UNALIGNED)
def _scan_spans(
    logits: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    summaries: tl.tensor,
    vocabulary: tl.tensor,
    CAP: tl.constexpr,
) -> None:
    index, spans = tl.program_id(1).to(tl.int64), tl.cdiv(vocabulary, SPAN)
    logits += tl.load(rows + index) * vocabulary
    span = tl.program_id(0) * SPANS + tl.arange(0, SPANS)
    token = span[:, None] * SPAN + tl.arange(0, SPAN)[None, :]
    x, own = _read(logits, token, vocabulary), tl.load(logits + tl.load(tokens + index))
    peak = tl.max(x, 1)
    weight = tl.where(token < vocabulary, exp(capped_gap(x, peak[:, None], CAP)), 0.0)
    summary = summaries + index * 3 * spans + span
    tl.store(summary, peak, span < spans)
    tl.store(summary + spans, tl.sum(weight, 1), span < spans)
    tl.store(summary + 2 * spans, tl.sum(tl.where(x > own, 1.0, 0.0), 1), span < spans)


@triton.jit(do_not_specialize=UNALIGNED)
def _score(
    logits: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    summaries: tl.tensor,
    vocabulary: tl.tensor,
    scores: tl.tensor,
    top: tl.tensor,
    CAP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    index, spans = tl.program_id(0).to(tl.int64), tl.cdiv(vocabulary, SPAN)
    logits += tl.load(rows + index) * vocabulary
    span = tl.arange(0, WIDTH)
    summary, exists = summaries + index * 3 * spans + span, span < spans
    peaks = tl.load(summary, exists, -INF)
    best = tl.max(peaks)
    mass = tl.sum(exp(capped_gap(peaks, best, CAP)) * tl.load(summary + spans, exists, 0.0))
    log_mass = tl.where(tl.abs(best) < INF, tl.log(mass), float("nan"))

    own = tl.load(tokens + index)
    scores += index * (SCORES + 2 * top)  # in the order of `Score`
    tl.store(scores, own.to(tl.float32))
    tl.store(scores + 1, capped_gap(tl.load(logits + own), best, CAP) - log_mass)
    tl.store(scores + 2, 1 + tl.sum(tl.load(summary + 2 * spans, exists, 0.0)))

    # Tokens come out in falling order, so those that are left are the ones below the last.
    waiting, last = _order(peaks, span * SPAN, vocabulary), tl.full((), 2**63 - 1, tl.int64)
    for place in range(top):
        source = _token_of(tl.max(waiting)) // SPAN
        token = source * SPAN + tl.arange(0, SPAN)
        order = _order(_read(logits, token, vocabulary), token, vocabulary)
        last = tl.max(tl.where(order < last, order, NOTHING))
        waiting = tl.where(span == source, tl.max(tl.where(order < last, order, NOTHING)), waiting)
        tl.store(scores + SCORES + place, _token_of(last).to(tl.float32))
        tl.store(scores + SCORES + top + place, capped_gap(from_key(last >> 32), best, CAP) - log_mass)


def score_tokens(launch: Launcher, logits: Tensor, rows: Tensor, tokens: Tensor, top: int, soft_cap: float) -> Tensor:
    count, vocabulary, cap = len(tokens), logits.shape[1], float(soft_cap)
    spans = ceil_div(vocabulary, SPAN.value)
    summaries, scores = logits.new_empty(count, 3, spans), logits.new_empty(count, len(Score) + 2 * top)
    inputs = logits, rows.contiguous(), tokens.contiguous(), summaries, vocabulary
    launch(_scan_spans, (ceil_div(spans, SPANS.value), count), *inputs, cap, num_warps=8)
    launch(_score, (count,), *inputs, scores, top, cap, power_of_two(spans))
    return scores
