"""One decision, as up to three rounds of engine requests: reads, thoughts, and reads after the thoughts.

A read is a request that generates no text, and gives the probability of each label at each slot of an answer form. A
group is the questions that share one form.
"""

import time
from contextlib import suppress
from typing import Any

from unmask.decisions.requests import RequestBuilder
from unmask.decisions.schema import DecisionRequest, Question
from unmask.engine.inputs.processor import InputProcessor
from unmask.engine.output.records import RequestOutput
from unmask.engine.request import ParentRequest, Rounds
from unmask.errors import ContextLengthError, GenerationError, ParameterError

MAX_AUTO_QUESTIONS = 2  # `auto` does not think about a larger group
SCORE_TEMPERATURE = 0.375


def decide(inputs: InputProcessor, request: DecisionRequest, model_name: str | None = None) -> Rounds:
    """The rounds of requests that answer a decision. The caller runs them, so they share its batch with other work."""
    started = time.perf_counter()
    requests = RequestBuilder(inputs, request)
    mode = request.settings.thinking or "auto"
    if mode == "always" and not requests.can_think:
        cause = "a decision thinks between the tags of a chat template, and this model does not think that way"
        raise ParameterError("thinking", f"thinking='always' cannot be honoured: {cause}")
    forms, groups = requests.forms, list(range(len(requests.forms)))
    readings: dict[str, list[float]] = {}
    reads: list[RequestOutput] = []
    thoughts: list[list[int]] = []

    def record(outputs: list[RequestOutput]) -> None:
        """Stores a round's probabilities. A second read replaces only the answers that were unsure."""
        reads.extend(outputs)
        for group, output in zip(groups, _succeeded(outputs), strict=True):
            for question, probabilities in zip(forms[group].questions, output.outputs[0].readings, strict=True):
                if question.id not in readings or is_unsure(question, readings[question.id]):
                    readings[question.id] = probabilities

    def thought_for(group: int) -> ParentRequest | None:
        if mode == "always":
            return requests.thought(group)
        questions = forms[group].questions
        may_think = mode == "auto" and requests.can_think and not request.images
        if may_think and len(questions) <= MAX_AUTO_QUESTIONS and any(is_unsure(q, readings[q.id]) for q in questions):
            with suppress(ContextLengthError):  # with no room for a thought, the first answers stand
                return requests.thought(group)
        return None

    if mode != "always":
        record((yield [requests.read(group) for group in groups]))
    output_tokens = sum(len(form.token_ids) for form in forms)
    planned = {group: thought for group in groups if (thought := thought_for(group))}
    if groups := list(planned):
        thoughts = [requests.tokens_of(output.outputs[0]) for output in _succeeded((yield list(planned.values())))]
        record((yield [requests.read(group, thought) for group, thought in zip(groups, thoughts, strict=True)]))

    thought_tokens = sum(map(len, thoughts))
    return {
        "model": model_name or inputs.model_name,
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


def is_unsure(question: Question, probabilities: list[float]) -> bool:
    """Whether `thinking="auto"` thinks about the question, and then reads its answer again."""
    return max(probabilities) < (0.85 if question.type == "noul" else 0.7)


def answer_for(question: Question, probabilities: list[float], calibrated: bool) -> dict[str, Any]:
    """A question's answer. `calibrated`, the super-decider preset, sharpens scores and moves yes or no from 0.5."""
    if question.type == "noul":
        yes = probabilities[0]
        return {"type": "noul", "noul": (0.801 if yes >= 0.5 else 0.199) if calibrated and 0.2 < yes < 0.8 else yes}
    if question.type == "choice":
        by_name = {alternative.name: p for alternative, p in zip(question.alternatives, probabilities, strict=True)}
        choice = max(by_name, key=by_name.__getitem__)
        return {"type": "choice", "choice": choice, "probabilities": by_name, "confidence": by_name[choice]}
    if calibrated:
        sharpened = [p ** (1 / SCORE_TEMPERATURE) for p in probabilities]
        probabilities = [p / sum(sharpened) for p in sharpened]
    return {
        "type": "score",
        "score": sum(level * p for level, p in enumerate(probabilities)),
        "legend": {str(level): text for level, text in enumerate(question.levels)},
        "probabilities": {str(level): p for level, p in enumerate(probabilities)},
        "confidence": max(probabilities),
    }
