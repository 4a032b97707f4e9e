"""The answer form: the text that the model is to write, with one slot of one token for each question's label."""

from collections.abc import Sequence
from dataclasses import dataclass

from unmask.decisions.schema import Question, fault
from unmask.errors import ParameterError
from unmask.models.tokenizer import Tokenizer

MAX_LINES = 10  # more questions than this share one line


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
        for count in range(len(questions), 0, -1):
            group = questions[:count]
            shortest = _encode(tokenizer, group, _first_labels(group), one_line=count > MAX_LINES)
            if len(shortest) <= room and len((form := _form(group, tokenizer)).token_ids) <= room:
                break
        else:
            raise fault(questions[0].id, f"its id does not fit the {room} tokens that the canvas has for answers")
        forms.append(form)
        questions = questions[count:]
    return forms


def _form(questions: Sequence[Question], tokenizer: Tokenizer) -> Form:
    if len(questions) > MAX_LINES:
        try:
            return _find_slots(questions, tokenizer, one_line=True)
        except ParameterError:
            pass  # a label merges with its id
    return _find_slots(questions, tokenizer, one_line=False)


def _find_slots(questions: Sequence[Question], tokenizer: Tokenizer, one_line: bool) -> Form:
    """Changing a label must change exactly one token, and the same one for all of a question's labels."""
    first = _first_labels(questions)
    base = _encode(tokenizer, questions, first, one_line)
    slots, labels = [], []
    for number, question in enumerate(questions):
        changed = [[*first[:number], other.label, *first[number + 1 :]] for other in question.alternatives[1:]]
        variants = [_encode(tokenizer, questions, written, one_line) for written in changed]
        places = {i for ids in variants for i, (a, b) in enumerate(zip(ids, base, strict=False)) if a != b}
        fits = len(places) == 1 and all(len(ids) == len(base) for ids in variants)
        tokens = [ids[min(places)] for ids in (base, *variants)] if fits else []
        if len(set(tokens)) != len(question.alternatives):
            names = ", ".join(alternative.label for alternative in question.alternatives)
            raise fault(
                question.id, f"its labels ({names}) do not fit one slot: this model needs other than a token each"
            )
        slots.append(min(places))
        labels.append(tokens)
    return Form(questions, one_line, base, slots, labels)


def _first_labels(questions: Sequence[Question]) -> list[str]:
    return [question.alternatives[0].label for question in questions]


def _encode(tokenizer: Tokenizer, questions: Sequence[Question], labels: list[str], one_line: bool) -> list[int]:
    between, separator = ("", " ") if one_line else (": ", "\n")
    text = separator.join(question.id + between + label for question, label in zip(questions, labels, strict=True))
    return tokenizer.encode(text, add_special_tokens=False)
