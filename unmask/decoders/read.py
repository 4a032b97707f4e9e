"""Reading slots: lays an answer template after a prompt, and takes a probability for each slot's labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unmask.decoders.base import Decoder, Scheme, Step
from unmask.decoders.bidirectional import Bidirectional, seen_whole
from unmask.decoders.block import BlockDiffusion
from unmask.decoders.canvas import CanvasDiffusion, lay_canvas
from unmask.decoders.hybrid import Hybrid
from unmask.decoders.plan import Plan
from unmask.decoders.prompt import Prompt, Template
from unmask.errors import ContextLengthError
from unmask.sampler.batch import OpenBlock, SampleRequest
from unmask.scheduler.layout import Layout, Span


def start_read(scheme: Scheme, request: SampleRequest, prompt: Prompt, template: Template, context: int) -> Decoder:
    """Diffusion models read all slots in one forward. The others read one a forward, after the best labels so far."""
    if (length := len(request.tokens) + len(template.token_ids)) > context:
        message = f"This model's maximum context length is {context} tokens, but the state and questions take {length}"
        raise ContextLengthError("state", message)
    if isinstance(scheme, CanvasDiffusion):
        return CanvasRead(request, template, prompt, scheme)
    if isinstance(scheme, BlockDiffusion | Bidirectional):
        return MaskedRead(request, template, scheme, context)
    if isinstance(scheme, Hybrid) and scheme.bidirectional_prompt:
        return SequentialRead(request, template, seen_whole(len(request.tokens)).spans)
    return SequentialRead(request, template, template.ranges)


class Read(Decoder):
    """A *slot* here is a position of the template that takes one of a few tokens, its labels."""

    def __init__(self, request: SampleRequest, template: Template) -> None:
        self.start = len(request.tokens)
        super().__init__(request, [self.start + slot for slot in template.slots])
        self.template = template
        self.readings: list[list[float]] = []  # for each slot, its labels' probabilities
        self.max_length = self.start + len(template.token_ids)
        self.commit_steps = [0] * self.max_length

    def write(self, step: Step, first: int) -> None:
        block, output = self.plan.blocks[0], step.output
        for row, (position, labels) in enumerate(zip(block.candidates, block.choices, strict=True)):
            logits = output.choice_logits[output.batch.starts[first] + row, : len(labels)].astype(np.float64)
            weights = np.exp(logits - logits.max())
            self.readings.append((weights / weights.sum()).tolist())
            self.tokens[position : position + 1] = [labels[int(logits.argmax())]]
            self.commit_steps[position] = self.denoising_steps
        self.denoising_steps += 1
        self.settled = len(self.readings)

    def output_fields(self) -> dict[str, Any]:
        return {"readings": list(self.readings)}

    def _block_for(self, slots: slice) -> OpenBlock:
        positions, labels = list(self.generated[slots]), self.template.labels[slots]
        return OpenBlock(self.request, self.settled, 0.0, candidates=positions, choices=labels)

    def _with_slots(self, fillers: Sequence[int]) -> list[int]:
        ids = list(self.template.token_ids)
        for slot in self.template.slots:
            ids[slot] = fillers[slot]
        return ids


class CanvasRead(Read):
    def __init__(self, request: SampleRequest, template: Template, prompt: Prompt, scheme: CanvasDiffusion) -> None:
        super().__init__(request, template)
        noise = scheme.noise(request.seed, range(self.start, self.max_length), 0).tolist()
        lay_canvas(self, self._with_slots(noise), self._block_for(slice(None)), prompt.images, template.ranges)


class MaskedRead(Read):
    def __init__(
        self, request: SampleRequest, template: Template, scheme: BlockDiffusion | Bidirectional, context: int
    ) -> None:
        closing = []
        if isinstance(scheme, Bidirectional) and request.tokens[-1] == scheme.closing_id:
            closing = [request.tokens.pop()]
        super().__init__(request, template)
        self.tokens += self._with_slots([scheme.mask_id] * len(template.token_ids)) + closing
        if isinstance(scheme, Bidirectional):
            self.layout = seen_whole(len(self.tokens))
        else:
            self.layout = scheme.layout_after(self.start, request.params)
            if not scheme.aligned_to_prompt:  # the last block is whole, as it is in generation
                end = min(self.layout.reach(len(self.tokens) - 1), context)
                self.tokens += [scheme.mask_id] * (end - len(self.tokens))
            if template.ranges:  # a span holds whole blocks, so neighbouring ranges meet
                end = min(self.layout.reach(template.ranges[-1].end - 1), len(self.tokens))
                self.layout = replace(self.layout, spans=(Span(self.layout.cut(template.ranges[0].start), end, end),))
        start = self.layout.cut(min(self.start, self.generated[0] - scheme.shift))
        self.max_length = len(self.tokens)
        self.min_rows = max(self.layout.block, self.max_length - start)
        self.plan = Plan(self.tokens, self.layout, start, start, [self._block_for(slice(None))], scheme.shift).trimmed()


class SequentialRead(Read):
    def __init__(self, request: SampleRequest, template: Template, spans: tuple[Span, ...]) -> None:
        super().__init__(request, template)
        self.layout = Layout(spans=spans)
        self.plan_next()

    def plan_next(self) -> None:
        self.tokens += self.template.token_ids[len(self.tokens) - self.start : self.template.slots[self.settled]]
        length, block = len(self.tokens), self._block_for(slice(self.settled, self.settled + 1))
        self.plan = Plan(self.tokens, self.layout, length - 1, length, [block], shift=1)
