"""The prompt's text. The super-decider model is tuned on exactly this, so do not change a character."""

from itertools import accumulate

from unmask.decisions.form import Form
from unmask.decisions.schema import Alternative, DecisionRequest, Question
from unmask.errors import ParameterError
from unmask.models.markers import Markers

SYSTEM = (
    "Answer a fixed set of questions about the state the user provides. Each question lists its allowed answers; "
    "reply with exactly one label per question."
)
REPLY_IN_LINES = 'Reply with one line per question, in this order, formatted as "id: label".'
REPLY_IN_ONE_LINE = (
    "Reply on one line with each question's id immediately followed by its label, separated by single spaces."
)
GAP = "\n\n"


def user_text(request: DecisionRequest, form: Form) -> str:
    """The user's message. The state comes first, so that all questions about it share its cached pages."""
    return GAP.join([request.state, *filter(None, [request.instructions]), *_paragraphs(form)])


def question_ranges(rendered: str, form: Form, markers: Markers) -> list[tuple[int, int]]:
    """The characters of each question in an escaped prompt. In the one-line form the last includes the closing line."""
    paragraphs = list(map(markers.escape, _paragraphs(form)))
    if (first := rendered.rfind(GAP.join(paragraphs))) < 0:
        raise ParameterError("preset", "the preset cannot be honoured: the chat template rewrites the questions' text")
    starts = accumulate((len(text + GAP) for text in paragraphs), initial=first)
    *ranges, closing = ((start, start + len(text)) for start, text in zip(starts, paragraphs, strict=False))
    return [*ranges[:-1], (ranges[-1][0], closing[1])] if form.one_line else ranges


def _paragraphs(form: Form) -> list[str]:
    return [*map(_question, form.questions), REPLY_IN_ONE_LINE if form.one_line else REPLY_IN_LINES]


def _question(question: Question) -> str:
    return "\n  ".join([f"Question {question.id}: {question.instructions}", *map(_line, question.alternatives)])


def _line(alternative: Alternative) -> str:
    name, description = alternative.name, alternative.description
    meaning = f"{name} ({description})" if name and description else name or description
    return f"{alternative.label}: {meaning}" if meaning else alternative.label
