"""Masks the tokens that a grammar forbids at its frontier: the first position that it has not read yet."""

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
from unmask.sampler.grammar.vocabulary import mask_bytes
from unmask.sampler.processors.base import ChunkProcessor, LogitsProcessor, ProcessorContext, RequestRows

SLOW_SECONDS = 0.002  # An answer whose last step took its grammar longer gets its mask in a call of its own.
LARGEST_GROUP = 32  # of the masks that one call makes, since a call cannot be interrupted
CPU_BIAS_BYTES = 2**21  # A CPU applies masks a few at a time, so that their floats stay in its cache.
KNOWN_BYTES = 2**26  # for masks that other answers may need again
KEY_BYTES = 8192  # is counted for the key of each


@dataclass(slots=True)
class _StepMasks:
    """Which rows of the buffer hold one step's masks."""

    used: int = 0
    row_of: dict[Constraint, int] = field(default_factory=dict)
    faults: dict[Constraint, str] = field(default_factory=dict)


class _KnownMasks:
    """Masks by `Constraint.mask_key`. Equal ones are one object. When it is full, it starts again."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, bytes] = {}
        self._distinct: dict[bytes, bytes] = {}

    def add(self, key: Hashable, mask: bytes) -> None:
        if len(self.by_key) * KEY_BYTES + len(self._distinct) * len(mask) > KNOWN_BYTES:
            self.by_key.clear()
            self._distinct.clear()
        self.by_key[key] = self._distinct.setdefault(mask, mask)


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
        self._known = _KnownMasks()

    def start(self, request: SampleRequest) -> Constraint | None:
        return request.constraint

    def prepare(self, answers: list[tuple[Hashable, Constraint]], is_alone: bool) -> set[Constraint]:
        """Makes a step's masks, before `plan`. Returns the answers that there is time for, and the rest must wait.

        Each answer comes with its caller. `is_alone` says that the step has no other caller's rows.
        """
        chosen = self._turns.choose(answers, is_alone)
        self._step = step = _StepMasks()
        deadline = perf_counter() + 2 * self._turns.allowance  # Masks can be slower than they were expected to be.
        unknown = self._copy_known([each for each in chosen if each.guided and each.is_open], deadline)
        keys = {same[0]: key for key, same in unknown.items()}  # The first answer makes the mask for all.
        for group in _groups(list(keys)):
            self._fill(dict(enumerate(group, step.used)))
            for maker in group:
                if maker not in step.faults and (key := keys[maker]) is not maker:
                    row = step.row_of[maker]
                    step.row_of |= dict.fromkeys(unknown[key], row)
                    self._known.add(key, self._masks[row].tobytes())
            if perf_counter() > deadline:
                break
        return set(chosen).difference(each for same in unknown.values() for each in same if each not in step.row_of)

    def plan(self, batch: SampleBatch, users: list[RequestRows], faults: dict[str, str]) -> ChunkProcessor:
        step, self._step = self._step, _StepMasks()
        if not step.row_of:
            return lambda logits, chunk: None
        frontiers, mask_rows = np.full((2, len(batch)), -1)  # for each proposal
        for request, constraint, start, end in users:
            if (row := step.row_of.get(constraint)) is None:
                continue
            frontiers[start:end], mask_rows[start:end] = constraint.frontier, row
            if constraint in step.faults:
                faults[request.id] = step.faults[constraint]
        masks, rows = self._masks[: step.used], np.flatnonzero(batch.positions == frontiers)
        stage = self.context.stage
        sent_masks, sent_rows, sent_order = stage(masks.view(np.int32)), stage(rows), stage(mask_rows[rows])

        def apply(logits: Tensor, chunk: slice) -> None:
            first, last = rows.searchsorted([chunk.start, chunk.stop]).tolist()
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

    def _copy_known(self, guided: list[Constraint], deadline: float) -> dict[Hashable, list[Constraint]]:
        """Gives each mask that is known one row, however many need it.

        Returns the other answers by their keys. One that has no key is its own.
        """
        step, known = self._step, self._known.by_key
        rows: dict[bytes, int] = {}
        unknown: dict[Hashable, list[Constraint]] = {}
        for constraint in guided:
            key = constraint.mask_key() if perf_counter() < deadline else None
            if (mask := known.get(key)) is None:
                unknown.setdefault(key or constraint, []).append(constraint)
            else:
                step.row_of[constraint] = rows.setdefault(mask, len(rows))
        for mask, row in rows.items():
            self._masks[row] = np.frombuffer(mask, np.uint8)
        step.used = len(rows)
        return unknown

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
        for row, constraint in group.items():
            self._step.row_of[constraint] = row
            try:
                if row in left:
                    constraint.parser.matcher.fill(self._masks[row])
                constraint.restrict(self._masks[row])
            except GrammarError as error:
                self._step.faults[constraint] = str(error)
        self._step.used += len(group)

    def _apply(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        size = max(CPU_BIAS_BYTES // (4 * logits.shape[1]), 1) if logits.is_cpu else len(rows)
        for start in range(0, len(rows), size):
            logits.index_add_(0, rows[start : start + size], self.bias(masks[start : start + size]))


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
