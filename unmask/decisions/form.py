"""The text of a decision: the prompt, and the answer form.

The form is what the model is to write, with one slot of one token for each question's label.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from unmask.decisions.schema import Alternative, DecisionRequest, Question, question_error
from unmask.errors import ParameterError
from unmask.models.markers import Markers
from unmask.models.tokenizer import Tokenizer

MAX_LINES = 10  # more questions than this share one line
# The super-decider model is tuned on exactly this prompt, so do not change a character of what `user_text` writes.
SYSTEM = (
    "Answer a fixed set of questions about the state the user provides. Each question lists its allowed answers; "
    "reply with exactly one label per question."
)
REPLY_IN_LINES = 'Reply with one line per question, in this order, formatted as "id: label".'
REPLY_IN_ONE_LINE = (
    "Reply on one line with each question's id immediately followed by its label, separated by single spaces."
)
GAP = "\n\n"


@dataclass(frozen=True, slots=True)
class Form:
    questions: Sequence[Question]
    one_line: bool
    token_ids: list[int]  # with every question's first label
    slots: list[int]
    labels: list[list[int]]  # per slot, the token of each alternative


def forms_for(questions: Sequence[Question], tokenizer: Tokenizer, room: int | None) -> list[Form]:
    """The questions in order, in the fewest groups whose forms take at most `room` tokens each."""
    if room is None:
        return [_form(questions, tokenizer)]
    forms = []
    while questions:
        forms.append(_longest_form(questions, tokenizer, room))
        questions = questions[len(forms[-1].questions) :]
    return forms


def _longest_form(questions: Sequence[Question], tokenizer: Tokenizer, room: int) -> Form:
    def shortest(count: int) -> int:
        return len(_encode(tokenizer, questions[:count], 0, one_line=True))

    for count in range(bisect_right(range(1, len(questions) + 1), room, key=shortest), 0, -1):
        if len((form := _form(questions[:count], tokenizer)).token_ids) <= room:
            return form
    raise question_error(questions[0].id, f"its id does not fit the {room} tokens that the canvas has for answers")


def _form(questions: Sequence[Question], tokenizer: Tokenizer) -> Form:
    """One form for the questions. Many share a line, unless a label would then merge with its id into one token."""
    for one_line in (True, False) if len(questions) > MAX_LINES else (False,):
        if form := _find_slots(questions, tokenizer, one_line):
            return form

    def is_faulty(number: int) -> bool:
        return _find_slots(questions[: number + 1], tokenizer, one_line=False) is None

    question = questions[bisect_left(range(len(questions)), True, key=is_faulty)]
    names = ", ".join(alternative.label for alternative in question.alternatives)
    raise question_error(question.id, f"its labels ({names}) do not fit one slot: this model lacks a token for some")


def _find_slots(questions: Sequence[Question], tokenizer: Tokenizer, one_line: bool) -> Form | None:
    """Finds each question's slot, which is the one token that changes with its label. None if there is no such token.

    All questions' labels change together, so the form is tokenized at most 26 times, however many questions there are.
    """
    counts = [len(question.alternatives) for question in questions]
    variants = [_encode(tokenizer, questions, number, one_line) for number in range(max(counts))]
    slots = [i for i, tokens in enumerate(zip(*variants, strict=False)) if len(set(tokens)) > 1]
    if len(slots) != len(questions) or len(set(map(len, variants))) > 1:
        return None
    labels = [[ids[slot] for ids in variants[:count]] for slot, count in zip(slots, counts, strict=True)]
    distinct = [len(set(own)) for own in labels] == counts
    return Form(questions, one_line, variants[0], slots, labels) if distinct else None


def _encode(tokenizer: Tokenizer, questions: Sequence[Question], number: int, one_line: bool) -> list[int]:
    """The form's tokens when each question is given its label of that number, or its last if it has fewer."""
    labels = [question.alternatives[: number + 1][-1].label for question in questions]
    between, separator = ("", " ") if one_line else (": ", "\n")
    text = separator.join(question.id + between + label for question, label in zip(questions, labels, strict=True))
    return tokenizer.encode(tokenizer.markers.escape(text), add_special_tokens=False, escaped=True, continues=True)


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
