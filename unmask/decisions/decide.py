"""One decision, as up to three rounds of ordinary engine requests: reads, thoughts, and reads after the thoughts."""

import time

from unmask.decisions.answers import answer_for, is_unsure
from unmask.decisions.requests import Requests
from unmask.decisions.schema import DecisionRequest
from unmask.engine.engine import Engine
from unmask.engine.outputs import RequestOutput
from unmask.engine.rounds import Rounds
from unmask.errors import GenerationError, ParameterError

MAX_RETHOUGHT_GROUP = 2


def decide(engine: Engine, request: DecisionRequest, model_name: str | None = None) -> Rounds:
    """The caller runs the requests, so a decision shares the batch with anything else. Any thread may advance it."""
    started = time.perf_counter()
    requests = Requests(engine, request)
    mode = request.settings.thinking or ("auto" if requests.can_think else "off")
    if mode != "off" and not requests.can_think:
        raise ParameterError("thinking", f"thinking={mode!r} cannot be honoured: this model has no thought tags")
    forms, groups = requests.forms, list(range(len(requests.forms)))
    readings: dict[str, list[float]] = {}
    reads: list[RequestOutput] = []
    thoughts: list[RequestOutput] = []

    def note(outputs: list[RequestOutput]) -> None:
        """A second read replaces only the answers that were unsure."""
        reads.extend(outputs)
        for group, output in zip(groups, _succeeded(outputs), strict=True):
            for question, probabilities in zip(forms[group].questions, output.outputs[0].readings, strict=True):
                if question.id not in readings or is_unsure(question, readings[question.id]):
                    readings[question.id] = probabilities

    def needs_thought(group: int) -> bool:
        questions = forms[group].questions
        unsure = any(is_unsure(question, readings[question.id]) for question in questions)
        return mode == "auto" and not request.images and len(questions) <= MAX_RETHOUGHT_GROUP and unsure

    if mode != "always":
        note((yield [requests.read(group) for group in groups]))
    output_tokens = sum(len(form.token_ids) for form in forms)
    if groups := [group for group in groups if mode == "always" or needs_thought(group)]:
        thoughts = _succeeded((yield [requests.thought(group) for group in groups]))
        pairs = zip(groups, thoughts, strict=True)
        note((yield [requests.read(group, thought.outputs[0].token_ids) for group, thought in pairs]))

    thought_tokens = sum(len(thought.outputs[0].token_ids) for thought in thoughts)
    return {
        "model": model_name or engine.config.model,
        "answers": {q.id: answer_for(q, readings[q.id], requests.preset) for q in request.questions},
        "usage": {
            "input_tokens": sum(len(read.prompt_token_ids) for read in reads),
            "output_tokens": output_tokens + thought_tokens,
        },
        "diagnostics": {
            "reads": len(reads),
            "thought_tokens": thought_tokens,
            "adaptive_think": mode == "auto" and bool(thoughts),
            "seconds": time.perf_counter() - started,
        },
    }


def _succeeded(outputs: list[RequestOutput]) -> list[RequestOutput]:
    for answer in (output.outputs[0] for output in outputs):
        if answer.finish_reason in ("error", "abort"):
            raise GenerationError(answer.error or "the request was aborted")
    return outputs
