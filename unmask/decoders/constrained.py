"""Holds any decoder to a grammar, by checking each step before and after the decoder writes it.

The *frontier* is the first position that the grammar has not accepted yet. An answer runs exactly as a free one until
the grammar has to step in. From then on it is *guided*: each step masks the frontier's logits, and writes there.

If the grammar steps in at the very first token, that step is not lost. It has also drawn a *spare* for the position,
under the grammar's mask (engine/worker/spares.py), and with that it goes on as if it had been guided.
"""

from dataclasses import dataclass

import numpy as np

from unmask.decoders.base import Decoder, Step
from unmask.decoders.canvas import CanvasDecoder, likeliest
from unmask.decoders.masked import MaskedDecoder
from unmask.decoders.open_blocks import MaskedBlock
from unmask.kernels.interface import Stat
from unmask.sampler.grammar.constraint import NO_VALID_PROPOSAL, Constraint
from unmask.sampler.grammar.matcher import GrammarError


class Constrained:
    """Takes the place of a decoder's `advance`, so that no token settles before the grammar has read it.

    A decoder needs no code for this, if each of its steps appends tokens, fills masked blocks or draws a canvas.
    """

    def __init__(self, decoder: Decoder, constraint: Constraint) -> None:
        self._decoder, self._constraint = decoder, constraint
        self._check: _Appended | _Blocks | _Canvas | None = None  # for the planned step; None until the answer begins
        self._prepare()

    def advance(self, step: Step, first: int) -> None:
        decoder, check, now = self._decoder, self._check, self._decoder.denoising_steps
        if check is None:
            decoder.advance(step, first)
            return self._prepare()
        if self._constraint.guided:
            check.review(step, first)
        decoder.write(step, first)
        if self._constraint.wants_spare:
            self._check_first_token(step, first)
        check.verify(now)
        decoder.settle()
        if not decoder.has_draft and self._constraint.is_open:
            self._append_forced(now)
        if decoder.settled < len(decoder.generated):
            decoder.plan_next()
            self._prepare()

    def _prepare(self) -> None:
        """Chooses the check that suits the step which the decoder has planned."""
        decoder, constraint = self._decoder, self._constraint
        if is_first := self._check is None:
            if decoder.request.thought_end is None:
                return
            constraint.begin(decoder.request.answer, decoder.request.params.min_tokens or 0)
        if isinstance(decoder, MaskedDecoder) and decoder.open:
            self._check = _Blocks(decoder, constraint)
        elif isinstance(decoder, CanvasDecoder):
            self._check = _Canvas(decoder, constraint)
        else:
            self._check = _Appended(decoder, constraint, decoder.settled, constraint.guided)
            self._check.keep_rows_open()
        constraint.wants_spare = is_first and self._may_use_spare()

    def _may_use_spare(self) -> bool:
        """Whether the first token is final once it is written, and a spare is what a guided step would propose."""
        params, blocks = self._decoder.request.params, self._decoder.plan.blocks
        if params.logprobs is not None or params.min_p or params.bad_words or params.allowed_token_ids:
            return False
        return any(b.edit_threshold is None and b.banned is None and not b.keeps_best for b in blocks[:1])

    def _check_first_token(self, step: Step, first: int) -> None:
        """Puts the spare in the place of the answer's first token, if the grammar rejects that."""
        decoder, constraint = self._decoder, self._constraint
        position, spare = constraint.frontier, step.spares.get(first)
        if spare is None or (written := step.writes[first].get(position, spare)) == spare:
            return
        if not constraint.read([written]):
            decoder.tokens[position] = spare
            decoder.request.draw_step += 1  # The spare has taken the next step's draw.

    def _append_forced(self, now: int) -> None:
        """Settles the text that the grammar leaves no choice about. The next forward stores it, as it does a prompt."""
        decoder, constraint = self._decoder, self._constraint
        while (forced := constraint.forced()) and (decoder.in_order or constraint.guided):
            constraint.read_forced(forced)
            decoder.request.draw_step += len(forced)  # Later draws are then those that a free answer would make.
            for token in forced:
                decoder.append(token, now)


@dataclass(slots=True)
class _Appended:
    """The check of a step that appends tokens. It takes back any that the grammar does not accept."""

    _decoder: Decoder
    _constraint: Constraint
    _settled: int  # before the step
    _guided: bool  # a guided step appends only one token

    def keep_rows_open(self) -> None:
        """Changes the plan so that no KV is kept for rows which may run again, or on other tokens."""
        plan = self._decoder.plan
        if plan.reusable > plan.shareable:  # Forced text could replace the drafts.
            self._decoder.plan = plan._replace(reusable=0)
        elif plan.shareable > plan.window_start and not self._guided:  # A rejected token's row runs again.
            self._decoder.plan = plan._replace(shareable=plan.layout.cut(plan.window_start), reusable=plan.shareable)

    def review(self, step: Step, first: int) -> None:
        """Replaces the step's token by the head's own, if a mixin wrote one that the grammar rejects."""
        ((position, token),) = step.writes[first].items()
        step.writes[first][position] = self._constraint.commit(token, step.proposed(first))

    def verify(self, now: int) -> None:
        """Reads the new tokens, and keeps them up to a rejected one or up to forced text."""
        decoder, constraint, kept = self._decoder, self._constraint, self._settled
        if self._guided:  # `review` has read it.
            return
        for token in decoder.of_output(decoder.tokens, kept, decoder.settled):
            is_read = decoder.generated[kept] < constraint.frontier  # by `_check_first_token`
            if not (is_read or constraint.read([token])):
                break
            kept += 1
            if constraint.forced() or constraint.guided:
                break
        if kept < decoder.settled:
            del decoder.tokens[decoder.generated[kept] :]
            decoder.settled = kept


@dataclass(slots=True)
class _Canvas:
    """The check of a step that draws a canvas. It pins the tokens before the frontier, and the rest is drawn again."""

    _decoder: CanvasDecoder
    _constraint: Constraint

    def review(self, step: Step, first: int) -> None:
        """Reads the frontier's token, and undoes a mixin's choice there if the grammar rejects it."""
        output, row = step.output, step.proposals(first, first + 1).start + self._decoder.pinned
        (written,) = likeliest(output, slice(row, row + 1)).tolist()
        if self._constraint.commit(written, int(output.stats[row, Stat.BEST])) != written:
            output.tokens[row] = output.stats[row, Stat.TOKEN]

    def verify(self, now: int) -> None:
        """Moves the frontier over the tokens that are sure and over forced text, and pins those."""
        canvas, constraint, positions = self._decoder, self._constraint, self._decoder.positions
        if canvas.finished or constraint.guided:
            ahead = slice(constraint.frontier - positions.start, None)
            sure = canvas.finished | np.logical_and.accumulate(canvas.accepted[ahead])
            constraint.read(canvas.best[ahead][sure].tolist())
        while (forced := constraint.forced()[: positions.stop - constraint.frontier]) and constraint.guided:
            start = constraint.frontier - positions.start
            canvas.best[start : start + len(forced)], canvas.changed_at[start : start + len(forced)] = forced, now
            constraint.read_forced(forced)
        canvas.pinned = constraint.frontier - positions.start
        is_valid = canvas.pinned == len(positions) or not constraint.is_open
        if canvas.finished and not is_valid:
            canvas.restart()
        canvas.finished = is_valid


@dataclass(slots=True)
class _Blocks:
    """The check of a step that fills masked blocks. No block finishes ahead of the frontier."""

    _decoder: MaskedDecoder
    _constraint: Constraint
    _proposed_at: int = -1  # the last position that took a masked proposal, which the grammar has to accept

    def review(self, step: Step, first: int) -> None:
        """Adds the frontier's token to the step's writes, and drops the edits that the grammar rejects."""
        constraint = self._constraint
        position = constraint.frontier
        edits: dict[int, int] = {}
        running = list(enumerate([block for block in self._decoder.open if not block.done], first))
        for number, block in running:
            writes = step.writes[number]
            if block.editable:
                edits |= {at: writes.pop(at) for at in block.editable if at in writes and at < position}
            if constraint.parser.ended:
                writes.clear()
            elif constraint.is_open and position in block.candidates[:1]:
                proposed = step.proposed(number)
                if block.edit_threshold is None and writes.setdefault(position, proposed) == proposed:
                    self._proposed_at = position  # It costs less to read it with the tokens after it.
                else:
                    writes[position] = constraint.commit(writes.get(position), proposed)
        if edits:
            settled = self._decoder.open[0].first_unsettled
            if not constraint.revise(settled, edits):
                alone = ({at: token} for at, token in edits.items() if at < constraint.frontier)
                edits = {at: edits[at] for edit in alone if constraint.revise(settled, edit) for at in edit}
            for number, block in running:
                step.writes[number] |= {at: edits[at] for at in block.editable if at in edits}

    def verify(self, now: int) -> None:
        """Moves the frontier as far as it goes, and writes the text that is forced there."""
        if self._decoder.denoising_steps == now:  # The decoder has written nothing, and will run the step again.
            return
        constraint, end = self._constraint, self._decoder.open[-1].positions[-1] + 1
        while constraint.is_open and constraint.frontier < end:
            if not constraint.read(self._decoder.tokens[constraint.frontier : self._readable(end)]):
                if constraint.frontier == self._proposed_at:
                    raise GrammarError(NO_VALID_PROPOSAL)
                self._mask_from(constraint.frontier)
            if not (tokens := constraint.forced()[: end - constraint.frontier]):
                break
            forced = list(enumerate(tokens, constraint.frontier))
            if not constraint.guided and self._contradicts(forced):
                constraint.guide()
            if not constraint.guided:
                break
            for position, token in forced:
                self._write(position, token, now)
            constraint.read_forced(tokens)
        if constraint.guided and constraint.parser.ended:  # edits may go on, but nothing is left to fill
            for position in [position for block in self._decoder.open for position in block.masks]:
                self._write(position, self._decoder.tokens[constraint.frontier - 1], now)

    def _readable(self, end: int) -> int:
        """How far the grammar may read. Until the answer is guided, an edit may yet mend a token that is not final."""
        if self._constraint.guided:
            return next((block.masks[0] for block in self._decoder.open if block.masks), end)
        return next((block.first_unsettled for block in self._decoder.open if not block.done), end)

    def _block_at(self, position: int) -> MaskedBlock:
        return next(block for block in self._decoder.open if position <= block.positions[-1])

    def _contradicts(self, forced: list[tuple[int, int]]) -> bool:
        """Whether a final token cannot be part of the forced text, even if hidden tokens move that to the right."""
        possible = set()
        for position, token in forced:
            possible.add(token)
            block, written = self._block_at(position), self._decoder.tokens[position]
            final = block.edit_threshold is None and position not in block.masks
            if final and written not in possible and not self._constraint.parser.hides(written):
                return True
        return False

    def _write(self, position: int, token: int, now: int) -> None:
        block = self._block_at(position)
        if position not in block.masks:
            if self._decoder.tokens[position] == token:
                return
            self._mask_from(position)
        block.fill(position)
        self._decoder.tokens[position], self._decoder.commit_steps[position] = token, now

    def _mask_from(self, position: int) -> None:
        """Masks a rejected token and all after it, since those were written to follow it."""
        for block in self._decoder.open:
            for masked in block.reopen(position):
                self._decoder.tokens[masked] = self._decoder.scheme.mask_id
