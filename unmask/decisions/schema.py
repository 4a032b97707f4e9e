"""Checks a decision request, and gives each answer its label."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from string import ascii_uppercase
from typing import Any, Literal

from unmask.config.options import construct, option, validate
from unmask.engine.inputs.images import MAX_IMAGES
from unmask.errors import ParameterError

MAX_QUESTIONS = 64
MAX_ID_LENGTH = 256
MAX_ALTERNATIVES = len(ascii_uppercase)
NOT_OFFERED = ("span", "spans", "depends_on", "ask_if")


@dataclass(frozen=True, slots=True)
class Alternative:
    """One allowed answer to a question."""

    label: str  # what the model writes
    name: str  # what the reply calls it; empty for yes and no
    description: str = ""


@dataclass(frozen=True, slots=True)
class Question:
    id: str
    type: str
    instructions: str
    alternatives: tuple[Alternative, ...]
    levels: tuple[Any, ...] = ()  # a score's criteria, as they were given


@dataclass(frozen=True, kw_only=True)
class DecisionSettings:
    thinking: Literal["off", "auto", "always"] | None = option(None, "By default auto, where the model can think.")
    seed: int = option(42, "For the noise in the slots, and for thoughts.", low=-(2**63), high=2**64 - 1)
    preset: Literal["super-decider", "none"] | None = option(None, "By default, on for the model of that name.")
    cache_salt: str | None = option(None, "Requests share cached pages only if their salts are equal.")

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True, slots=True)
class DecisionRequest:
    state: str
    questions: tuple[Question, ...]
    instructions: str
    images: tuple[Mapping[str, Any], ...]  # as content parts
    settings: DecisionSettings

    @classmethod
    def parse(cls, body: Any, open_files: bool = False) -> "DecisionRequest":
        """Checks a request's fields. An image must be a data URL, unless `open_files` allows paths too."""
        if not isinstance(body, Mapping):
            raise ParameterError("body", "a decision request is an object with a state and questions")
        fields = {name: value for name, value in body.items() if value is not None and name != "model"}
        state, questions = fields.pop("state", None), fields.pop("questions", None)
        instructions, images = fields.pop("instructions", None), fields.pop("images", [])
        if not isinstance(images, list | tuple) or len(images) > MAX_IMAGES:
            raise ParameterError("images", f"images must be a list of at most {MAX_IMAGES}")
        text = _text(state, "state")
        if not text.strip() and not images:
            raise ParameterError("state", "there is no state to decide about")
        if not isinstance(questions, Mapping) or not 1 <= len(questions) <= MAX_QUESTIONS:
            raise ParameterError("questions", f"questions must map from 1 to {MAX_QUESTIONS} ids to their questions")
        parts = (
            {"type": "image", "image": image} if open_files else {"type": "image_url", "image_url": {"url": image}}
            for image in images
        )
        parsed = tuple(_question(key, question) for key, question in questions.items())
        return cls(text, parsed, _text(instructions, "instructions"), tuple(parts), construct(DecisionSettings, fields))


def question_error(key: Any, problem: str) -> ParameterError:
    name = str(key)[:MAX_ID_LENGTH]
    return ParameterError(f"questions.{name}", f"question {name!r}: {problem}")


def _question(key: Any, question: Any) -> Question:
    if fault := _fault_of(key, question):
        raise question_error(key, fault)
    kind, criteria = question["type"], question.get("criteria") or {}
    text = partial(_text, param=f"questions.{key}")
    if kind == "noul":
        yes, no = text(criteria.get("true")), text(criteria.get("false"))
        alternatives = [Alternative("yes", "", yes), Alternative("no", "", no)]
    elif kind == "choice":
        alternatives = list(map(Alternative, ascii_uppercase, criteria, map(text, criteria.values())))
    else:
        labels = "123456789" if len(criteria) <= 9 else ascii_uppercase
        alternatives = list(map(Alternative, labels, map(text, criteria)))
    levels = tuple(criteria) if kind == "score" else ()
    return Question(key, kind, text(question.get("instructions")), tuple(alternatives), levels)


def _fault_of(key: Any, question: Any) -> str | None:
    """What is wrong with a question, if anything."""
    is_one_line = isinstance(key, str) and key.strip() and key.splitlines() == [key]
    if not is_one_line or len(key) > MAX_ID_LENGTH or ":" in key:
        return f"an id is text of 1 to {MAX_ID_LENGTH} characters, with no colon or newline"
    try:  # The reply repeats parts of the question, so all of it must be JSON.
        json.dumps([key, question], ensure_ascii=False, allow_nan=False, default=_mapping).encode()
    except (TypeError, ValueError, RecursionError) as error:
        return "it is not valid Unicode" if isinstance(error, UnicodeError) else f"it must be text or JSON: {error}"
    if not isinstance(question, Mapping):
        return "it must be an object with a type"
    kind = question.get("type")
    for name in [*question, kind]:
        if name in NOT_OFFERED:
            return f"{name} is not offered"
    if kind not in ("noul", "choice", "score"):
        return f"type must be 'noul', 'choice' or 'score'; got {reprlib.repr(kind)}"
    for name in question.keys() - {"type", "instructions", "criteria"}:
        return f"there is no field {reprlib.repr(name)}"
    return _fault_of_criteria(kind, question.get("criteria"))


def _fault_of_criteria(kind: str, criteria: Any) -> str | None:
    if kind == "noul":
        is_right = criteria is None or (isinstance(criteria, Mapping) and criteria.keys() <= {"true", "false"})
        return None if is_right else "criteria may only describe 'true' and 'false'"
    if kind == "choice" and not (isinstance(criteria, Mapping) and all(isinstance(n, str) and n for n in criteria)):
        return "criteria must map names to descriptions, and each name must be text that is not empty"
    if kind == "score" and not isinstance(criteria, list | tuple):
        return "criteria must list the levels"
    if not 2 <= len(criteria) <= MAX_ALTERNATIVES:
        return f"it needs from 2 to {MAX_ALTERNATIVES} alternatives, and has {len(criteria)}"
    return None


def _mapping(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"got {reprlib.repr(value)}")
    return dict(value)


def _text(value: Any, param: str) -> str:
    """Text as it is, and anything else as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ParameterError(param, f"{param} must be text or JSON: {error}") from None
