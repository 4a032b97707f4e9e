"""Uniform-noise diffusion: a canvas of random tokens is redrawn as a whole until it settles, and then encoded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unmask.config.sampling import SamplingParams, settings_in
from unmask.decoders.base import Decoder, Lack, Scheme, Step, output_positions
from unmask.decoders.plan import Insert, Plan, RowMode
from unmask.decoders.prompt import Image, Prompt
from unmask.errors import ParameterError
from unmask.kernels.interface import Stat
from unmask.sampler.batch import Flags, OpenBlock, SampleRequest
from unmask.sampler.output import SampleOutput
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
        yield Lack(["return_trajectory"], "this model's steps also see noise and the last step's distributions")
        yield from super().lacks(params)

    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        return CanvasDecoder(request, prompt, self, max_model_len)

    def noise(self, seed: int, positions: range, step: int) -> NDArray[np.int64]:
        bits = random_bits(seed, np.arange(positions.start, positions.stop), step, Stream.NOISE)
        return (bits % np.uint64(self.vocab_size)).astype(np.int64)


def lay_canvas(
    decoder: Decoder, ids: list[int], block: OpenBlock, images: Sequence[Image], spans: Sequence[Span] = ()
) -> Insert:
    """Plans a canvas after the decoder's tokens. Those are encoded causally, except for their images and `spans`."""
    start, end = len(decoder.tokens), len(decoder.tokens) + len(ids)
    decoder.tokens += ids
    before = sorted([*spans, *(image.span for image in images)], key=lambda span: span.start)
    layout = Layout(spans=(*before, Span(start, end, max_anchor=start)))
    canvas = Insert(start, end, RowMode.CANVAS)
    inserts = [Insert(image.span.start, image.span.end, RowMode.EMBEDDING, image=image) for image in images]
    decoder.plan = Plan(decoder.tokens, layout, start, start, [block], inserts=[*inserts, canvas])
    return canvas


class CanvasDecoder(Decoder):
    """Denoises one canvas after another. A finished canvas is encoded in the next one's first forward."""

    accepted: Flags  # the positions that keep the last step's draw. The others get fresh noise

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

    def write(self, step: Step, first: int) -> None:
        output, own, pinned = step.output, step.proposals(first, first + 1), self.pinned
        self._drawn, self.accepted = output.tokens[own], output.accepted[own]
        best = likeliest(output, own)
        best[:pinned] = self.best[:pinned]
        self._note(best)
        self.denoising_steps += 1
        self.block.step += 1
        stable = self._unchanged >= (self._params.stability_threshold or 0)
        confident = output.entropy[own][pinned:].mean() < (self._params.confidence_threshold or 0)
        self.finished = self.block.step == self.block.steps or bool(stable and confident)

    def settle(self) -> None:
        self.finished = self.finished and not self._bans_more()
        if self.finished:
            self.tokens[self.positions.start :] = self.best.tolist()
            self.commit_steps[self.positions.start :] = self.changed_at.tolist()
            self.settled = min(self.settled + len(self.positions), len(self.generated))
            self._canvas.vectors = self.block.expected_embedding = None

    def plan_next(self) -> None:
        if self.finished:
            return self._open(self.block.index + 1)
        noise = self._scheme.noise(self.request.seed, self.positions, self.denoising_steps)
        tokens = np.where(self.accepted, self._drawn, noise)
        tokens[: self.pinned] = self.best[: self.pinned]
        self.tokens[self.positions.start :] = tokens.tolist()
        self._canvas.vectors = self.block.expected_embedding
        self._cool()

    def restart(self) -> None:
        """Starts the positions that are not pinned again from noise."""
        self.block.step, self.block.expected_embedding, self.accepted = 0, None, np.zeros_like(self.accepted)

    @property
    def has_draft(self) -> bool:
        return not self.finished

    def draft(self) -> list[int | None]:
        return [None if token < 0 else token for token in self.best.tolist()]

    @property
    def most_steps(self) -> int:
        return -(-len(self.generated) // self._width) * (self._params.steps or 1)

    def max_tokens_within(self, length: int) -> int:
        return (length - self.generated[0]) // self._width * self._width

    def _open(self, index: int, given: Sequence[int] = ()) -> None:
        self.positions = positions = range(len(self.tokens), min(len(self.tokens) + self._width, self.max_length))
        if len(given) > len(positions):
            message = f"canvas_token_ids has {len(given)} tokens, and the canvas holds {len(positions)}"
            raise ParameterError("canvas_token_ids", message)
        noise = self._scheme.noise(self.request.seed, positions, self.denoising_steps).tolist()
        greedy, steps = self._params.temperature == 0, self._params.steps or 1
        self.block = OpenBlock(self.request, index, 0.0, greedy, list(positions), steps=steps, keeps_best=True)
        self._canvas = lay_canvas(self, [*given, *noise[len(given) :]], self.block, self._images)
        self.best = np.full(len(positions), -1)  # the likeliest tokens at the last step
        self.changed_at = np.zeros(len(positions), np.int64)  # the step at which each of those last changed
        self._unchanged = 0  # steps in a row that left `best` as it was
        self.pinned = 0  # how many of the first positions a grammar has fixed
        self.finished = False
        self._cool()

    def _cool(self) -> None:
        """Sets the next step's temperature."""
        block, (low, high) = self.block, self._scheme.temperatures
        block.temperature = self._params.temperature or low + (high - low) * (block.steps - block.step) / block.steps
        block.wants_expected_embedding = block.step + 1 < block.steps

    def _note(self, best: NDArray[np.int64]) -> None:
        changed = np.flatnonzero(best != self.best)
        self.best = best
        self.changed_at[changed] = self.denoising_steps
        self._unchanged = 0 if len(changed) else self._unchanged + 1
        self.edits = (changed + self.positions.start).tolist() if self.block.step else []

    def _bans_more(self) -> bool:
        """Bans the last token of each bad word that the canvas spells. If it bans any, the last step is repeated."""
        if not (words := self.request.bad_words):
            return False
        block, start = self.block, max(self.positions.start - words.reach, self.generated[0])
        tokens = (self.tokens[start : self.positions.start] + self.best.tolist())[: self.generated[-1] + 1 - start]
        found = {(start + at, tokens[at]) for at in words.ends(tokens) if start + at in self.positions}
        if found <= (banned := block.banned or frozenset()):  # only a mixin can write one again
            return False
        block.banned, block.step = banned | found, block.step - 1
        return True


def likeliest(output: SampleOutput, proposals: slice) -> NDArray[np.int64]:
    """What a canvas would end with after this step: the best tokens, except where a mixin has chosen another."""
    stats, drawn = output.stats[proposals], output.tokens[proposals]
    set_by_mixin = output.accepted[proposals] & (drawn != stats[:, Stat.TOKEN])
    return np.where(set_by_mixin, drawn, stats[:, Stat.BEST].astype(np.int64))
