"""A decision, with its prompt and answer form written out in full."""

import pytest

SYSTEM = (
    "Answer a fixed set of questions about the state the user provides. Each question lists its allowed answers; "
    "reply with exactly one label per question."
)
STATE = {"ticket": "My café was charged twice.", "tier": 2}
QUESTIONS = {
    "refund": {"type": "noul", "instructions": "Is money wanted back?", "criteria": {"true": "a refund is asked for"}},
    "team": {"type": "choice", "instructions": "Who?", "criteria": {"billing": "payments", "tech": None, "sales": ""}},
    "anger": {"type": "score", "instructions": "How angry?", "criteria": ["calm", "annoyed", "furious"]},
}
PARAGRAPHS = [
    "Question refund: Is money wanted back?\n  yes: a refund is asked for\n  no",
    "Question team: Who?\n  A: billing (payments)\n  B: tech\n  C: sales",
    "Question anger: How angry?\n  1: calm\n  2: annoyed\n  3: furious",
]
USER = (
    '{"ticket": "My café was charged twice.", "tier": 2}\n\nBe strict.\n\n'
    + "\n\n".join(PARAGRAPHS)
    + '\n\nReply with one line per question, in this order, formatted as "id: label".'
)
REQUEST = {"state": STATE, "questions": QUESTIONS, "instructions": "Be strict."}


def messages(user=USER):
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": user}]


def probabilities(reply):
    """Per question, in the order of its labels."""
    return [
        [answer["noul"], 1 - answer["noul"]] if answer["type"] == "noul" else list(answer["probabilities"].values())
        for answer in reply["answers"].values()
    ]


def assert_close(reply, expected):
    for ours, theirs in zip(probabilities(reply), expected, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)


def choices(count, name="q"):
    question = {"type": "choice", "instructions": "?", "criteria": {"x": None, "y": None}}
    return {f"{name}{number}": question for number in range(count)}
