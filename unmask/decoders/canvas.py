"""Uniform-noise diffusion: a canvas of random tokens is redrawn as a whole until it settles, and then encoded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unmask.config.sampling import SamplingParams, settings_in
from unmask.decoders.base import Decoder, Scheme, Step, output_positions
from unmask.decoders.inserts import Insert, RowMode
from unmask.decoders.prompt import Image, Prompt
from unmask.decoders.settings import Lack
from unmask.errors import ParameterError
from unmask.kernels.interface import Stat
from unmask.sampler.batch import Flags, OpenBlock, SampleRequest
from unmask.sampler.grammar.constraint import Constraint
from unmask.sampler.random import Stream, random_bits
from unmask.scheduler.layout import Layout, Span


@dataclass(frozen=True, kw_only=True)
class CanvasDiffusion(Scheme):
    vocab_size: int
    width: int  # of the canvas that the model was trained on
    temperatures: tuple[float, float]  # a canvas's steps cool from the second towards the first

    settings = frozenset({"commit", "block_size", "steps", "entropy_bound"}).union(
        ("confidence_threshold", "stability_threshold", "canvas_token_ids")
    )

    def lacks(self, params: SamplingParams) -> Iterator[Lack]:
        if (params.block_size or 0) > self.width:
            yield Lack(["block_size"], f"this model's canvas is at most {self.width} wide")
        if params.commit != "entropy_bound":
            yield Lack(["commit"], "a model with no mask token needs 'entropy_bound'")
        yield Lack(settings_in("penalty"), "this model's canvas starts as random tokens, which a penalty would count")
        yield from super().lacks(params)

    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        return CanvasDecoder(request, prompt, self, max_model_len)

    def noise(self, seed: int, positions: range, step: int) -> NDArray[np.int64]:
        bits = random_bits(seed, np.arange(positions.start, positions.stop), step, Stream.NOISE)
        return (bits % np.uint64(self.vocab_size)).astype(np.int64)


def lay_canvas(decoder: Decoder, ids: list[int], images: Sequence[Image], spans: Sequence[Span] = ()) -> Insert:
    """Plans a canvas after the decoder's tokens. Those are encoded causally, but for their images and `spans`."""
    start, end = len(decoder.tokens), len(decoder.tokens) + len(ids)
    decoder.tokens += ids
    decoder.shareable = decoder.window_start = start
    before = sorted([*spans, *(image.span for image in images)], key=lambda span: span.start)
    decoder.layout = Layout(spans=(*before, Span(start, end, max_anchor=start)))
    whole = (span.end - span.start for span in decoder.layout.spans if span.bidirectional)
    decoder.min_rows = max(decoder.min_rows, *whole)
    decoder.max_length = max(decoder.max_length, end)
    canvas = Insert(start, end, RowMode.CANVAS)
    decoder.inserts = [*(Insert(i.span.start, i.span.end, RowMode.EMBEDDING, image=i) for i in images), canvas]
    return canvas


class CanvasDecoder(Decoder):
    """A finished canvas only moves `shareable`, so it is encoded in the forward that starts the next."""

    def __init__(self, request: SampleRequest, prompt: Prompt, scheme: CanvasDiffusion, max_model_len: int) -> None:
        generated = output_positions(request, max_model_len)
        super().__init__(request, generated)
        self._scheme = scheme
        self._params = request.params
        self._images = prompt.images
        self._width = self._params.block_size or scheme.width
        # The last canvas is whole, so that a shorter answer is the start of a longer one.
        self.max_length = min(generated.stop + -len(generated) % self._width, max_model_len)
        self._open(0, self._params.canvas_token_ids or ())

    def advance(self, step: Step, first: int) -> None:
        output, block, positions = step.output, self.blocks[0], self._positions
        own = slice(*output.batch.starts[first : first + 2])
        stats, drawn, accepted = output.stats[own], output.tokens[own], output.accepted[own]
        set_by_mixin = accepted & (drawn != stats[:, Stat.TOKEN])
        best = np.where(set_by_mixin, drawn, stats[:, Stat.BEST].astype(np.int64))
        pinned = 0
        if (constraint := self.constraint) and constraint.guided:
            pinned = constraint.frontier - positions.start
            best[:pinned] = self._best[:pinned]
            best[pinned] = constraint.commit(int(best[pinned]), int(stats[pinned, Stat.BEST]))
        self._note(best)
        self.denoising_steps += 1
        block.step += 1
        stable = self._unchanged >= (self._params.stability_threshold or 0)
        confident = output.entropy[own][pinned:].mean() < (self._params.confidence_threshold or 0)
        finished = block.step == block.steps or (stable and confident)
        if constraint:
            pinned = self._pin(constraint, accepted, finished)
            if finished and constraint.is_open and pinned < len(positions):  # the rest starts again from noise
                block.step, block.expected_embedding, accepted = 0, None, np.zeros_like(accepted)
            finished = pinned == len(positions) or not constraint.is_open
        if finished and not self._bans_more():
            return self._close()
        noise = self._scheme.noise(self.request.seed, positions, self.denoising_steps)
        self.tokens[positions.start :] = np.where(accepted, drawn, noise).tolist()
        self.tokens[positions.start : positions.start + pinned] = self._best[:pinned].tolist()
        self._canvas.vectors = block.expected_embedding
        self._plan()

    def draft(self) -> list[int | None]:
        return [None if token < 0 else token for token in self._best.tolist()]

    @property
    def most_steps(self) -> int:
        return -(-len(self.generated) // self._width) * (self._params.steps or 1)

    def max_tokens_within(self, length: int) -> int:
        return (length - self.generated[0]) // self._width * self._width

    def _open(self, index: int, given: Sequence[int] = ()) -> None:
        self._positions = positions = range(len(self.tokens), min(len(self.tokens) + self._width, self.max_length))
        if len(given) > len(positions):
            message = f"canvas_token_ids has {len(given)} tokens, and the canvas holds {len(positions)}"
            raise ParameterError("canvas_token_ids", message)
        noise = self._scheme.noise(self.request.seed, positions, self.denoising_steps).tolist()
        self._canvas = lay_canvas(self, [*given, *noise[len(given) :]], self._images)
        self._best = np.full(len(positions), -1)  # the likeliest tokens at the last step
        self._changed_at = np.zeros(len(positions), np.int64)
        self._unchanged = 0  # steps in a row that left `_best` as it was
        greedy, steps = self._params.temperature == 0, self._params.steps or 1
        self.blocks = [OpenBlock(self.request, index, 0.0, greedy, list(positions), steps=steps, keeps_best=True)]
        self._plan()

    def _plan(self) -> None:
        block, (low, high) = self.blocks[0], self._scheme.temperatures
        block.temperature = self._params.temperature or low + (high - low) * (block.steps - block.step) / block.steps
        block.wants_expected_embedding = block.step + 1 < block.steps

    def _note(self, best: NDArray[np.int64]) -> None:
        changed = np.flatnonzero(best != self._best)
        self._best = best
        self._changed_at[changed] = self.denoising_steps
        self._unchanged = 0 if len(changed) else self._unchanged + 1
        self.edits = (changed + self._positions.start).tolist() if self.blocks[0].step else []

    def _pin(self, constraint: Constraint, accepted: Flags, finished: bool) -> int:
        """Moves the frontier over the tokens that are sure, and over forced text. Returns how many it has passed."""
        start, best = self._positions.start, self._best
        if finished or constraint.guided:
            ahead = best[constraint.frontier - start :]
            sure = finished | np.logical_and.accumulate(accepted[constraint.frontier - start :])
            constraint.read(ahead[sure].tolist())
        while (forced := constraint.forced()[: self._positions.stop - constraint.frontier]) and constraint.guided:
            own = slice(constraint.frontier - start, constraint.frontier - start + len(forced))
            best[own], self._changed_at[own] = forced, self.denoising_steps - 1
            constraint.read_forced(forced)
        return constraint.frontier - start

    def _bans_more(self) -> bool:
        """A canvas that spells a bad word repeats its last step, without the word's last token at that position."""
        if not (words := self.request.bad_words):
            return False
        block, start = self.blocks[0], max(self._positions.start - words.reach, self.generated[0])
        tokens = (self.tokens[start : self._positions.start] + self._best.tolist())[: self.generated[-1] + 1 - start]
        found = {(start + at, tokens[at]) for at in words.ends(tokens) if start + at in self._positions}
        if found <= block.banned:  # only a mixin can write one again
            return False
        block.banned, block.step = block.banned | found, block.step - 1
        return True

    def _close(self) -> None:
        self.tokens[self._positions.start :] = self._best.tolist()
        self.commit_steps.update(zip(self._positions, self._changed_at.tolist(), strict=True))
        self.settled = min(self.settled + len(self._positions), len(self.generated))
        self._canvas.vectors = self.blocks[0].expected_embedding = None
        self._append_forced(self.denoising_steps - 1)
        if self.settled < len(self.generated):
            self._open(self.blocks[0].index + 1)
