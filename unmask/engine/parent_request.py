"""One request as its caller sees it: a prompt, its answers and its metrics."""

from dataclasses import dataclass, field, replace
from typing import Literal

from unmask.decoders.prompt import Prompt
from unmask.engine.output.answer import Answer
from unmask.engine.output.records import Logprob, RequestMetrics, RequestOutput
from unmask.sampler.params import SamplingParams

# When `Engine.step` reports a request: at its end, whenever tokens settle, or at every step, with drafts.
OutputKind = Literal["final", "text", "drafts"]


@dataclass(slots=True, eq=False)
class ParentRequest:
    id: str
    prompt: Prompt
    params: SamplingParams  # with the model's defaults filled in
    answers: list[Answer]
    report: OutputKind
    metrics: RequestMetrics = field(default_factory=RequestMetrics)
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    last_forward: int = -1

    @property
    def finished(self) -> bool:
        return all(answer.finish_reason for answer in self.answers)

    @property
    def cached_tokens(self) -> int:
        return min(self.answers[0].request.cached_tokens or 0, len(self.prompt.token_ids))

    def output(self) -> RequestOutput:
        """A snapshot, which later steps leave alone."""
        metrics = replace(
            self.metrics,
            denoising_steps=max(answer.decoder.denoising_steps for answer in self.answers),
            preemptions=sum(answer.request.preemptions for answer in self.answers),
        )
        return RequestOutput(
            request_id=self.id,
            prompt=self.prompt.text,
            prompt_token_ids=self.prompt.token_ids,
            outputs=[answer.output(self.report == "drafts", metrics.first_scheduled_time) for answer in self.answers],
            finished=self.finished,
            num_cached_tokens=self.cached_tokens,
            metrics=metrics,
            prompt_logprobs=self.prompt_logprobs and list(self.prompt_logprobs),
        )
