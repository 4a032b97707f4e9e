"""Masks the tokens that a grammar forbids at its frontier: the first position that it has not read yet."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from time import perf_counter

import numpy as np
import torch
from llguidance import LLExecutor
from torch import Tensor

from unmask.sampler.batch import SampleBatch, SampleRequest
from unmask.sampler.grammar.constraint import Constraint
from unmask.sampler.grammar.matcher import GrammarError, Matcher
from unmask.sampler.grammar.turns import Turns
from unmask.sampler.grammar.vocabulary import Mask, mask_bytes
from unmask.sampler.processors.base import ChunkProcessor, LogitsProcessor, ProcessorContext, RequestRows

SLOW_SECONDS = 0.002  # An answer whose last step took its grammar longer gets its mask in a call of its own.
LARGEST_GROUP = 32  # of the masks that one call makes, since a call cannot be interrupted
KNOWN_BYTES = 2**26  # for masks that other answers may need again
KEY_BYTES = 4096  # is counted for the key of each


@dataclass(slots=True)
class _StepMasks:
    """Which rows of the buffer hold one step's masks."""

    used: int = 0
    row_of: dict[Constraint, int] = field(default_factory=dict)
    makers: dict[Constraint, Hashable | None] = field(default_factory=dict)  # of new masks, with each one's key
    faults: dict[Constraint, str] = field(default_factory=dict)


class GrammarMask(LogitsProcessor):
    """The host makes the masks while the device runs the forward, and sends them as bits."""

    order = 10

    def __init__(self, context: ProcessorContext) -> None:
        super().__init__(context)
        bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
        self._bias_of_byte = torch.where(bits == 1, 0.0, -torch.inf).to(context.kernels.device, torch.float32)
        self._turns = Turns()
        self._masks = np.empty((context.max_requests, mask_bytes(context.vocab_size)), np.uint8)
        self._step = _StepMasks()
        self._known: OrderedDict[Hashable, Mask] = OrderedDict()  # by `mask_key`, least recently used first
        self._most_known = KNOWN_BYTES // (self._masks.shape[1] + KEY_BYTES)

    def start(self, request: SampleRequest) -> Constraint | None:
        return request.constraint

    def prepare(self, answers: list[tuple[Hashable, Constraint]], is_alone: bool) -> set[Constraint]:
        """Makes a step's masks, before `plan`. Returns the answers that there is time for, and the rest must wait.

        Each answer comes with its caller. `is_alone` says that the step has no other caller's rows.
        """
        chosen = self._turns.choose(answers, is_alone)
        self._step = step = _StepMasks()
        unknown = self._copy_known([each for each in chosen if each.guided and each.is_open])
        followers = self._choose_makers(unknown)
        deadline = perf_counter() + 2 * self._turns.allowance  # Masks can be slower than they were expected to be.
        for group in _groups(list(step.makers)):
            self._fill(dict(enumerate(group, step.used)))
            if perf_counter() > deadline:
                break
        for follower, maker in followers.items():
            if maker in step.row_of and maker not in step.faults:
                step.row_of[follower] = step.row_of[maker]
        return set(chosen) - (unknown.keys() - step.row_of.keys())

    def plan(self, batch: SampleBatch, users: list[RequestRows], faults: dict[str, str]) -> ChunkProcessor:
        step, self._step = self._step, _StepMasks()
        frontiers, mask_rows = [-1] * len(batch), [-1] * len(batch)  # for each proposal
        for request, constraint, start, end in users:
            if (row := step.row_of.get(constraint)) is None:
                continue
            frontiers[start:end], mask_rows[start:end] = [constraint.frontier] * (end - start), [row] * (end - start)
            if constraint in step.faults:
                faults[request.id] = step.faults[constraint]
            elif constraint in step.makers:
                try:
                    self._finish(request, constraint, self._masks[row], step.makers[constraint])
                except GrammarError as error:
                    faults[request.id] = str(error)
        masks, rows = self._masks[: step.used], np.flatnonzero(batch.positions == frontiers)
        if not len(rows):
            return lambda logits, chunk: None
        stage = self.context.stage
        sent_masks, sent_rows, sent_order = stage(masks.view(np.int32)), stage(rows), stage(np.take(mask_rows, rows))

        def apply(logits: Tensor, chunk: slice) -> None:
            first, last = np.searchsorted(rows, [chunk.start, chunk.stop])
            if first < last:
                own_masks = sent_masks.index_select(0, sent_order[first:last])
                self._apply(logits, sent_rows[first:last] - chunk.start, own_masks)

        return apply

    def warm_up(self, logits: Tensor) -> None:
        rows = torch.arange(min(len(logits), self.context.max_requests), device=logits.device)
        self._apply(logits, rows, rows.new_full((len(rows), mask_bytes(logits.shape[1]) // 4), -1, dtype=torch.int32))

    def bias(self, masks: Tensor) -> Tensor:
        """[masks, vocabulary]: 0 for each token that a mask allows, and -inf for the others."""
        bias = self._bias_of_byte.index_select(0, masks.view(torch.uint8).flatten().int())
        return bias.view(len(masks), -1)[:, : self.context.vocab_size]

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor()

    def _copy_known(self, guided: list[Constraint]) -> dict[Constraint, Hashable | None]:
        """Gives each mask that is known one row, however many need it. Returns the other answers, with their keys."""
        step, unknown = self._step, {}
        rows: dict[Hashable, int] = {}
        for constraint in guided:
            key = constraint.mask_key()
            if (row := rows.get(key)) is None:
                if (mask := self._known.get(key)) is None:
                    unknown[constraint] = key
                    continue
                self._known.move_to_end(key)
                row = rows[key] = len(rows)
                self._masks[row] = mask
            step.row_of[constraint] = row
        step.used = len(rows)
        return unknown

    def _choose_makers(self, unknown: dict[Constraint, Hashable | None]) -> dict[Constraint, Constraint]:
        """Lets one answer make each mask that several need. Returns the others, each with the one that it follows."""
        followers, first_with = {}, dict[Hashable, Constraint]()
        for constraint, key in unknown.items():
            if key in first_with:
                followers[constraint] = first_with[key]
            elif key is not None and constraint.shares_mask():
                first_with[key], self._step.makers[constraint] = constraint, key
            else:
                self._step.makers[constraint] = None
        return followers

    def _finish(self, request: SampleRequest, constraint: Constraint, mask: Mask, key: Hashable | None) -> None:
        """Turns a matcher's mask into the answer's, and remembers it for others."""
        constraint.restrict(mask, constraint.frontier < request.answer.start + (request.params.min_tokens or 0))
        if key is not None:
            self._known[key] = mask.copy()
            if len(self._known) > self._most_known:
                self._known.popitem(last=False)

    def _fill(self, group: dict[int, Constraint]) -> None:
        """Makes these rows' masks. A group's time is charged in equal parts, so a slow one is split next time."""
        left = list(group)
        if len(group) > 1:
            started = perf_counter()
            matchers = {row: constraint.parser.matcher for row, constraint in group.items()}
            left = Matcher.fill_together(self._executor, matchers, self._masks)
            share = (perf_counter() - started) / len(group)
            for constraint in group.values():
                constraint.meter.seconds += share
                constraint.meter.elapsed += share
        for row in left:
            try:
                group[row].parser.matcher.fill(self._masks[row])
            except GrammarError as error:
                self._step.faults[group[row]] = str(error)
        self._step.row_of.update((constraint, row) for row, constraint in group.items())
        self._step.used += len(group)

    def _apply(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        logits.index_add_(0, rows, self.bias(masks))


def _groups(constraints: list[Constraint]) -> Iterator[list[Constraint]]:
    """Cuts the answers into runs whose masks one call makes. The first are short, in case all have become slow."""
    group: list[Constraint] = []
    size = 1
    for constraint in constraints:
        is_known_quick = 0 < constraint.step_seconds < SLOW_SECONDS
        if group and (len(group) == size or not is_known_quick):
            yield group
            group, size = [], min(4 * size, LARGEST_GROUP)
        if is_known_quick:
            group.append(constraint)
        else:
            yield [constraint]
    if group:
        yield group
