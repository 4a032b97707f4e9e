"""Checks a decision request, and gives each answer its label."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, Literal

from unmask.engine.inputs.images import MAX_IMAGES
from unmask.errors import ParameterError
from unmask.options import construct, option, validate

MAX_QUESTIONS = 64
MAX_ID_LENGTH = 256
TYPES = ("noul", "choice", "score")
NOT_OFFERED = ("span", "spans", "depends_on", "ask_if")


@dataclass(frozen=True, slots=True)
class Alternative:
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
        """From the fields of a request. Unless `open_files` is set, an image is only ever a data URL."""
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


def fault(key: Any, problem: str) -> ParameterError:
    """An error that names its question."""
    name = str(key)[:MAX_ID_LENGTH]
    return ParameterError(f"questions.{name}", f"question {name!r}: {problem}")


def _question(key: Any, question: Any) -> Question:
    if (
        not isinstance(key, str)
        or not key.strip()
        or len(key) > MAX_ID_LENGTH
        or ":" in key
        or key.splitlines() != [key]
    ):
        raise fault(key, f"an id is text of 1 to {MAX_ID_LENGTH} characters, with no colon or newline")
    if not isinstance(question, Mapping):
        raise fault(key, "it must be an object with a type")
    kind, criteria = question.get("type"), question.get("criteria")
    for name in [*question, kind]:
        if name in NOT_OFFERED:
            raise fault(key, f"{name} is not offered")
    if kind not in TYPES:
        raise fault(key, f"type must be 'noul', 'choice' or 'score'; got {reprlib.repr(kind)}")
    for name in question.keys() - {"type", "instructions", "criteria"}:
        raise fault(key, f"there is no field {reprlib.repr(name)}")
    try:  # the reply repeats parts of it
        json.dumps([key, question], ensure_ascii=False, allow_nan=False, default=_mapping).encode()
    except (TypeError, ValueError, RecursionError) as error:
        cause = "it is not valid Unicode" if isinstance(error, UnicodeError) else f"it must be text or JSON: {error}"
        raise fault(key, cause) from None
    where = f"questions.{key}"
    instructions = _text(question.get("instructions"), where)
    if kind == "noul":
        outcomes = {} if criteria is None else criteria
        if not isinstance(outcomes, Mapping) or outcomes.keys() - {"true", "false"}:
            raise fault(key, "criteria may only describe 'true' and 'false'")
        pairs = (("yes", outcomes.get("true")), ("no", outcomes.get("false")))
        return Question(key, kind, instructions, tuple(Alternative(label, "", _text(v, where)) for label, v in pairs))
    if not isinstance(criteria, Mapping if kind == "choice" else list | tuple):
        raise fault(key, "criteria must " + ("map names to descriptions" if kind == "choice" else "list the levels"))
    if not 2 <= len(criteria) <= len(ascii_uppercase):
        raise fault(key, f"it needs from 2 to {len(ascii_uppercase)} alternatives, and has {len(criteria)}")
    if isinstance(criteria, Mapping):
        if not all(isinstance(name, str) and name for name in criteria):
            raise fault(key, "each alternative's name must be text, and not empty")
        named = zip(ascii_uppercase, criteria.items(), strict=False)
        return Question(key, kind, instructions, tuple(Alternative(a, name, _text(v, where)) for a, (name, v) in named))
    labelled = zip("123456789" if len(criteria) <= 9 else ascii_uppercase, criteria, strict=False)
    alternatives = tuple(Alternative(label, _text(level, where)) for label, level in labelled)
    return Question(key, kind, instructions, alternatives, tuple(criteria))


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
