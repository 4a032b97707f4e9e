"""Masked diffusion at its plainest: one request, no cache, the whole sequence in every forward.

It shares nothing with the engine but the counter-based random function.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from unmask.sampler.random import Stream, random_bits, uniform


def even_quota(block, steps):
    base, extra = divmod(len(block.positions), steps)
    return max(base + (block.step < extra), 1)


def rounded_quota(block, steps):
    return round(len(block.masks) / max(steps - block.step, 1))


def noise_quota(block, steps):
    level = torch.linspace(1, 0.001, steps + 1, dtype=torch.float64)
    if block.step + 1 >= steps:
        return len(block.masks)
    return math.floor(len(block.masks) * (1 - level[block.step + 1] / level[block.step]))


@dataclass(frozen=True)
class Traits:
    """What belongs to the model."""

    mask: int
    stops: tuple[int, ...]
    grid: str = "absolute"  # or "prompt", aligned to the prompt's end, or "none", fully bidirectional
    shift: int = 0
    quota: Callable = even_quota
    raw_confidence: bool = False


@dataclass(frozen=True)
class Request:
    commit: str
    block_size: int = 8
    max_tokens: int = 21
    temperature: float = 0.0
    top_p: float = 1.0  # the loop has no filter
    seed: int = 5
    ignore_eos: bool = True
    steps: int | None = None
    threshold: float | None = None
    min_tokens_per_step: int | None = None
    rank_by: str = "probability"
    sub_block_size: int | None = None
    entropy_bound: float | None = None
    apd_aggressiveness: float = 0.0
    delay_endings: bool = False
    stop_token_ids: tuple[int, ...] = ()
    edit_threshold: float | None = None
    max_edit_steps: int | None = None
    max_open_blocks: int = 1
    open_block_threshold: float | None = None
    semi_complete_threshold: float | None = None


@dataclass
class Block:
    positions: list[int]
    generated: list[int]
    masks: list[int]
    step: int = 0
    post_steps: int = 0
    finished: bool = False

    def progress(self):
        return (len(self.positions) - len(self.masks)) / len(self.positions)


@dataclass(frozen=True)
class Proposal:
    token: int
    confidence: float
    margin: float
    entropy: float


class DenseLoop:
    """`forward(ids, visible)` gives logits [length, vocabulary]. `gaps` are positions of the prompt to fill."""

    def __init__(self, forward, traits, prompt, request, gaps=()):
        self.forward, self.traits, self.request = forward, traits, request
        self.seed = random_bits(request.seed, 0, 0, Stream.SAMPLE)[0]
        self.stops = {*request.stop_token_ids, *(() if request.ignore_eos else traits.stops)}
        self.x, self.start = list(prompt), len(prompt)
        self.wanted = list(gaps) or list(range(len(prompt), len(prompt) + request.max_tokens))
        self.written_at = {}
        self.steps = self.forwards = self.edits = self.most_open = 0
        if traits.grid == "none" and not gaps:
            self.x += [traits.mask] * request.max_tokens
        self._run()
        tokens = [self.x[position] for position in self.wanted if position < len(self.x)]
        self.tokens = tokens[: next((i for i, token in enumerate(tokens, 1) if token in self.stops), None)]
        self.commit_steps = [self.written_at[position] for position in self.wanted[: len(self.tokens)]]

    def _run(self):
        request, size = self.request, self.request.block_size
        if self.traits.grid == "absolute":
            starts = range(self.start // size * size, self.wanted[-1] + 1, size)
            to_come = [list(range(start, start + size)) for start in starts]
        else:
            to_come = [self.wanted[i : i + size] for i in range(0, len(self.wanted), size)]
        opening_bar = 0.1 if request.open_block_threshold is None else request.open_block_threshold
        semi_bar = 0.9 if request.semi_complete_threshold is None else request.semi_complete_threshold
        blocks = []
        while True:
            stopped = any(self.x[p] in self.stops for p in self.wanted if p < len(self.x))
            room = not blocks or (len(blocks) < request.max_open_blocks and blocks[-1].progress() >= opening_bar)
            if to_come and room and not stopped:
                blocks.append(self._open(to_come.pop(0)))
            if not blocks:
                return
            self.most_open = max(self.most_open, len(blocks))
            logits = self._logits()
            has_quota = [True] + [block.progress() >= semi_bar for block in blocks[:-1]]
            for block, bound in zip(blocks, has_quota, strict=True):
                if not block.finished:
                    proposals = {p: self._propose(logits, p, request.temperature) for p in block.generated}
                    if request.commit == "refine":
                        self._refine(block, proposals)
                    else:
                        self._denoise(block, proposals, bound)
            self.steps += 1
            self.forwards += 1
            while blocks and blocks[0].finished:
                blocks.pop(0)

    def _open(self, positions):
        if self.traits.grid == "none":
            return Block(positions, positions, list(positions))
        if self.traits.shift and positions[0] == len(self.x):
            token = self._propose(self._logits(), len(self.x), temperature=0).token
            self.written_at[len(self.x)] = self.steps
            self.x.append(token)
            self.forwards += 1
        new = [position for position in positions if position >= len(self.x)]
        self.x += [self.traits.mask] * len(new)
        return Block(positions, new, list(new))

    def _logits(self):
        size = self.request.block_size
        offset = -self.start % size if self.traits.grid == "prompt" else 0
        block = (torch.arange(len(self.x)) + offset) // size * (self.traits.grid != "none")
        return self.forward(self.x, block[None, :] <= block[:, None]).double()

    def _draw(self, position, step, stream):
        return float(uniform(self.seed, position, step, stream)[0])

    def _propose(self, logits, position, temperature):
        row = logits[position - self.traits.shift]
        tempered = (row / (temperature or 1)).softmax(0)
        allowed = tempered.clone()
        allowed[self.traits.mask] = 0
        token = int(allowed.argmax())
        if temperature:
            token = int((allowed.cumsum(0) <= self._draw(position, self.forwards, Stream.TOKEN) * allowed.sum()).sum())
        raw = self.traits.raw_confidence or self.request.commit == "apd"
        first, second = tempered.topk(2).values.tolist()
        margin = first - second if tempered.argmax() != self.traits.mask else second - first
        confidence = float((row.softmax(0) if raw else tempered)[token])
        return Proposal(token, confidence, margin, float(torch.special.entr(tempered).sum()))

    def _write(self, position, token):
        self.x[position] = token
        self.written_at[position] = self.steps

    def _edit(self, block, proposals, bar):
        filled = [p for p in block.generated if p not in block.masks]
        edits = [p for p in filled if proposals[p].token != self.x[p] and proposals[p].confidence > bar]
        for position in edits:
            self._write(position, proposals[position].token)
        self.edits += len(edits)
        return edits

    def _denoise(self, block, proposals, has_quota):
        request = self.request
        editing = request.edit_threshold is not None
        edits = self._edit(block, proposals, request.edit_threshold) if editing else []
        quiet = not block.masks and not edits
        if block.masks:
            for position in self._accept(block, proposals, has_quota):
                self._write(position, proposals[position].token)
                block.masks.remove(position)
            block.step += has_quota
        else:
            block.post_steps += 1
        block.finished = not block.masks and (not editing or quiet or block.post_steps >= request.max_edit_steps)

    def _accept(self, block, proposals, has_quota):
        request, size = self.request, len(block.positions)
        steps, piece = request.steps or size, request.sub_block_size or size
        leftmost = block.positions.index(block.masks[0]) // piece
        candidates = [p for p in block.masks if block.positions.index(p) // piece == leftmost]
        if not has_quota and request.commit not in ("threshold", "apd"):
            return []
        if request.commit == "ancestral":
            # One draw per position: given that it was at least t / steps, it is below (t + 1) / steps with
            # probability 1 / (steps - t).
            draws = {p: self._draw(p, 0, Stream.ORDER) for p in candidates}
            return next(due for t in range(steps) if (due := [p for p in candidates if draws[p] < (t + 1) / steps]))
        if request.commit == "entropy_bound":
            rising = sorted(candidates, key=lambda p: proposals[p].entropy)
            spent = [sum(proposals[p].entropy for p in rising[:i]) for i in range(len(rising))]
            return [p for p, total in zip(rising, spent, strict=True) if total <= request.entropy_bound]
        if request.commit == "apd":
            quota = request.min_tokens_per_step or math.ceil(size / steps)
            return self._apd(block, candidates, proposals, steps, quota * has_quota)

        while has_quota and not request.min_tokens_per_step and not self.traits.quota(block, steps):
            block.step += 1
        quota = (request.min_tokens_per_step or self.traits.quota(block, steps)) * has_quota
        if request.commit == "left_to_right":
            return candidates[:quota]
        badness = {
            "probability": lambda p: -proposals[p].confidence,
            "margin": lambda p: -proposals[p].margin,
            "entropy": lambda p: proposals[p].entropy,
        }
        best = sorted(candidates, key=badness[request.rank_by])[:quota]
        if request.commit == "static":
            return best
        confident = [p for p in candidates if proposals[p].confidence > request.threshold]
        return confident if len(confident) >= len(best) else best

    def _apd(self, block, candidates, proposals, steps, quota):
        request = self.request
        if quota and block.step >= steps - 1:
            return candidates
        u = max(0, (block.step / (steps - 1) - 0.15) / 0.85) if steps > 1 else 1
        bar = (0.5 + 0.2 * (1 + math.cos(math.pi * u))) * (1 - request.apd_aggressiveness)
        taken = [p for p in candidates if proposals[p].confidence >= bar]
        endings = [p for p in candidates if request.delay_endings and proposals[p].token in self.stops]
        if any(p not in taken and p not in endings for p in candidates):
            taken = [p for p in taken if p not in endings]
        rest = sorted((p for p in candidates if p not in taken), key=lambda p: (p in endings, -proposals[p].confidence))
        return taken + rest[: max(0, quota - len(taken))]

    def _refine(self, block, proposals):
        bar, last = 0.7 - 0.1 * block.step, block.step == (self.request.steps or 2) - 1
        self._edit(block, proposals, bar)
        for position in [p for p in block.masks if last or proposals[p].confidence > bar]:
            self._write(position, proposals[position].token)
            block.masks.remove(position)
        for position in block.generated:
            if not last and position not in block.masks and self._draw(position, block.step, Stream.NOISE) < 0.1:
                self.x[position] = self.traits.mask
                block.masks.append(position)
        block.step += 1
        block.finished = last
