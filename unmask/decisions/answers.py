"""From a question's probabilities to its answer in the reply."""

from typing import Any

from unmask.decisions.schema import Question

SCORE_TEMPERATURE = 0.375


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
