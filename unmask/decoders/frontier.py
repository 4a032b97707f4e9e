"""Holds a masked model's open blocks to a grammar. They share one frontier, which no block finishes ahead of."""

from unmask.decoders.base import Step
from unmask.decoders.open_blocks import MaskedBlock
from unmask.sampler.grammar.constraint import Constraint


class Frontier:
    """`blocks`, `tokens` and `commit_steps` are the decoder's own, and are changed in place."""

    def __init__(
        self,
        constraint: Constraint,
        blocks: list[MaskedBlock],
        tokens: list[int],
        commit_steps: dict[int, int],
        mask_id: int,
    ) -> None:
        self._constraint = constraint
        self._blocks = blocks
        self._tokens = tokens
        self._commit_steps = commit_steps
        self._mask_id = mask_id

    def review(self, step: Step, first: int) -> None:
        """Before a guided step is applied: adds the frontier's token to its writes, and drops the edits that fail."""
        constraint = self._constraint
        if not constraint.guided:
            return
        position = constraint.frontier
        edits: dict[int, int] = {}
        running = [(number, block) for number, block in enumerate((b for b in self._blocks if not b.done), first)]
        for number, block in running:
            writes = step.writes[number]
            edits |= {at: writes.pop(at) for at in block.editable if at in writes and at < position}
            if constraint.parser.ended:
                writes.clear()
            elif constraint.is_open and position in block.candidates[:1]:
                writes[position] = constraint.commit(writes.get(position), step.proposed(number))
        if edits:
            settled = self._blocks[0].first_unsettled
            if not constraint.revise(settled, edits):
                alone = ({at: token} for at, token in edits.items() if at < constraint.frontier)
                edits = {at: edits[at] for edit in alone if constraint.revise(settled, edit) for at in edit}
            for number, block in running:
                step.writes[number] |= {at: edits[at] for at in block.editable if at in edits}

    def verify(self, now: int) -> None:
        """After a step is applied: moves the frontier as far as it goes, and writes the text that is forced there."""
        constraint, end = self._constraint, self._blocks[-1].positions[-1] + 1
        while constraint.is_open and constraint.frontier < end:
            if not constraint.read(self._tokens[constraint.frontier : self._readable(end)]):
                self._mask_from(constraint.frontier)
            forced = list(zip(range(constraint.frontier, end), constraint.forced(), strict=False))
            if not constraint.guided and self._contradicts(forced):
                constraint.guide()
            if not (forced and constraint.guided):
                break
            for position, token in forced:
                self._write(position, token, now)
            constraint.read_forced([token for _, token in forced])
        if constraint.guided and constraint.parser.ended:  # edits may go on, but nothing is left to fill
            for position in [position for block in self._blocks for position in block.masks]:
                self._write(position, self._tokens[constraint.frontier - 1], now)

    def _readable(self, end: int) -> int:
        """Until the answer is guided only final tokens are read, since an edit may yet mend the others."""
        if self._constraint.guided:
            return next((block.masks[0] for block in self._blocks if block.masks), end)
        return next((block.first_unsettled for block in self._blocks if not block.done), end)

    def _block_at(self, position: int) -> MaskedBlock:
        return next(block for block in self._blocks if position <= block.positions[-1])

    def _contradicts(self, forced: list[tuple[int, int]]) -> bool:
        """Whether a final token cannot be part of the forced text, even if hidden tokens move that to the right."""
        possible = set()
        for position, token in forced:
            possible.add(token)
            block, written = self._block_at(position), self._tokens[position]
            final = block.edit_threshold is None and position not in block.masks
            if final and written not in possible and not self._constraint.parser.hides(written):
                return True
        return False

    def _write(self, position: int, token: int, now: int) -> None:
        block = self._block_at(position)
        if position not in block.masks:
            if self._tokens[position] == token:
                return
            self._mask_from(position)
        block.fill(position)
        self._tokens[position], self._commit_steps[position] = token, now

    def _mask_from(self, position: int) -> None:
        """The tokens after a rejected one were written to follow it, and inside a string they would all pass."""
        for block in self._blocks:
            for masked in block.reopen(position):
                self._tokens[masked] = self._mask_id
