"""Checks a decision request, and gives each answer its label."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from string import ascii_uppercase
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, InstanceOf, StrictStr, TypeAdapter, ValidationError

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
        _check(_IMAGES, images, "images", f"be a list of at most {MAX_IMAGES}")
        text = _text(state, "state")
        if not text.strip() and not images:
            raise ParameterError("state", "there is no state to decide about")
        _check(_QUESTIONS, questions, "questions", f"map from 1 to {MAX_QUESTIONS} ids to their questions")
        parts = (
            {"type": "image", "image": image} if open_files else {"type": "image_url", "image_url": {"url": image}}
            for image in images
        )
        parsed = tuple(_question(key, question) for key, question in questions.items())
        return cls(text, parsed, _text(instructions, "instructions"), tuple(parts), construct(DecisionSettings, fields))


class _Question(BaseModel, extra="forbid"):
    instructions: Any = None


class _Noul(_Question):
    type: Literal["noul"]
    criteria: dict[Literal["true", "false"], Any] | None = None


class _Choice(_Question):
    type: Literal["choice"]
    criteria: dict[Annotated[StrictStr, Field(min_length=1)], Any] = Field(min_length=2, max_length=MAX_ALTERNATIVES)


class _Score(_Question):
    type: Literal["score"]
    criteria: list[Any] = Field(min_length=2, max_length=MAX_ALTERNATIVES)


_QUESTION: TypeAdapter[Any] = TypeAdapter(Annotated[_Noul | _Choice | _Score, Field(discriminator="type")])
_QUESTIONS: TypeAdapter[Any] = TypeAdapter(Annotated[dict, Field(min_length=1, max_length=MAX_QUESTIONS)])
_IMAGES: TypeAdapter[Any] = TypeAdapter(Annotated[InstanceOf[list] | InstanceOf[tuple], Field(max_length=MAX_IMAGES)])
_CRITERIA = {
    "noul": "criteria may only describe 'true' and 'false'",
    "choice": "criteria must map names to descriptions, and each name must be text that is not empty",
    "score": "criteria must list the levels",
}


def question_error(key: Any, problem: str) -> ParameterError:
    name = str(key)[:MAX_ID_LENGTH]
    return ParameterError(f"questions.{name}", f"question {name!r}: {problem}")


def _check(adapter: TypeAdapter[Any], value: Any, name: str, rule: str) -> None:
    try:
        adapter.validate_python(value)
    except ValidationError:
        raise ParameterError(name, f"{name} must {rule}") from None


def _question(key: Any, question: Any) -> Question:
    is_one_line = isinstance(key, str) and key.strip() and key.splitlines() == [key]
    if not is_one_line or len(key) > MAX_ID_LENGTH or ":" in key:
        raise question_error(key, f"an id is text of 1 to {MAX_ID_LENGTH} characters, with no colon or newline")
    try:
        # The reply repeats parts of the question, so all of it must be JSON.
        json.dumps([key, question], ensure_ascii=False, allow_nan=False, default=_mapping).encode()
        given = _QUESTION.validate_python(question)
    except ValidationError as error:
        raise question_error(key, _explain(error.errors()[0], question)) from None
    except (TypeError, ValueError, RecursionError) as error:
        cause = "it is not valid Unicode" if isinstance(error, UnicodeError) else f"it must be text or JSON: {error}"
        raise question_error(key, cause) from None
    text, criteria = partial(_text, param=f"questions.{key}"), given.criteria or {}
    if given.type == "noul":
        yes, no = text(criteria.get("true")), text(criteria.get("false"))
        alternatives = [Alternative("yes", "", yes), Alternative("no", "", no)]
    elif given.type == "choice":
        alternatives = list(map(Alternative, ascii_uppercase, criteria, map(text, criteria.values())))
    else:
        labels = "123456789" if len(criteria) <= 9 else ascii_uppercase
        alternatives = list(map(Alternative, labels, map(text, criteria)))
    levels = tuple(criteria) if given.type == "score" else ()
    return Question(key, given.type, text(given.instructions), tuple(alternatives), levels)


def _explain(error: Mapping[str, Any], question: Any) -> str:
    """What pydantic found wrong with a question, in the words of the docs."""
    if not isinstance(question, Mapping):
        return "it must be an object with a type"
    kind = question.get("type")
    for name in [*question, kind]:
        if name in NOT_OFFERED:
            return f"{name} is not offered"
    if not error["loc"]:
        return f"type must be 'noul', 'choice' or 'score'; got {reprlib.repr(kind)}"
    if error["loc"][1] != "criteria":
        return f"there is no field {reprlib.repr(error['loc'][1])}"
    if error["type"] in ("too_short", "too_long"):
        return f"it needs from 2 to {MAX_ALTERNATIVES} alternatives, and has {len(error['input'])}"
    return _CRITERIA[error["loc"][0]]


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
