"""Scores an answer against its row, and says how sure an accuracy is."""

import math
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from numbers import Real
from typing import Any
from unicodedata import normalize

import numpy as np

from unmask.batch.input.columns import is_set
from unmask.cli.flags import load_named
from unmask.errors import ParameterError
from unmask.reasoning import boxed_answer

Check = Callable[[str], float]  # an answer's score, from 0 to 1
ANSWER = "answer"
Z = 1.959964  # for 95%
# A minus sign that follows a word or a bracket is a hyphen or a subtraction.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


class Scorer:
    def __init__(self, score: str | None = None, extract: str | None = None, column: str | None = None) -> None:
        self._numeric, self._column = score == "number", (column or ANSWER).casefold()
        self._function = None if score in (None, "exact", "number") else _load_function(score or "")
        try:
            self._pattern = None if extract is None else re.compile(extract)
        except re.error as error:
            raise ParameterError("extract", f"--extract is not a regular expression: {error}") from None

    def expected(self, fields: Mapping[str, Any]) -> Any:
        return next((v for name, v in fields.items() if name.casefold() == self._column and is_set(v)), None)

    def check_for(self, fields: Mapping[str, Any]) -> Check | None:
        """The function that scores an answer to this row. None if the row has no expected answer."""
        if self._function:
            return partial(self._score, partial(_call, self._function, fields))
        if (answer := self.expected(fields)) is None:
            return None
        if isinstance(answer, bool) or not isinstance(answer, str | int | float | Decimal):
            raise ParameterError("input", "an answer must be text or a number; see --score for others")
        if not (expected := str(answer).strip()):
            return None
        expected = self._extracted(expected) or expected  # a worked solution is cut as the model's is
        if not self._numeric:
            return partial(self._score, partial(_matches, expected))
        if (number := _last_number(expected) if isinstance(answer, str) else Decimal(str(answer))) is None:
            raise ParameterError("input", f"the answer {reprlib.repr(expected)} has no number for --score number")
        return partial(self._score, lambda text: _last_number(text) == number)

    def _score(self, compare: Check, text: str) -> float:
        return 0.0 if (part := self._extracted(text)) is None else float(compare(part))

    def _extracted(self, text: str) -> str | None:
        """The last match, or its first group that took part."""
        if self._pattern is None:
            return text
        if not (matches := list(self._pattern.finditer(text))):
            return None
        return next((group for group in matches[-1].groups() if group is not None), matches[-1][0]).strip()


def interval(scores: Sequence[float]) -> tuple[float, float]:
    """Wilson's 95% interval. It is too wide, if anything, for scores between 0 and 1."""
    count, mean = len(scores), sum(scores) / len(scores)
    middle = (count * mean + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(count * mean * (1 - mean) + Z**2 / 4) / (count + Z**2)
    return max(min(middle - half, mean), 0.0), min(max(middle + half, mean), 1.0)


def _matches(expected: str, answer: str) -> bool:
    """Whether the answer, or its box, is the expected text.

    "6" matches an expected "6.0", which is how tables write integers in a column with gaps. Accents match however they
    are composed.
    """
    expected, answer = normalize("NFC", expected), normalize("NFC", answer)
    spellings = {expected, re.sub(r"^(-?[0-9]+)\.0$", r"\1", expected)}
    return not spellings.isdisjoint((answer.strip(), boxed_answer(answer)))


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return Decimal(re.sub("[,$]", "", numbers[-1])) if numbers else None


def _call(function: Callable[..., Any], fields: Mapping[str, Any], text: str) -> float:
    try:
        score = function(text, dict(fields))
    except Exception as error:  # noqa: BLE001 - it is the user's code
        raise ParameterError("score", f"--score raised {error!r} on the answer {reprlib.repr(text)}") from None
    if not (isinstance(score, Real | np.bool_) and 0 <= float(score) <= 1):
        raise ParameterError("score", f"--score must return a number from 0 to 1; got {reprlib.repr(score)}")
    return float(score)


def _load_function(name: str) -> Callable[..., Any]:
    try:
        if ":" not in name and not name.endswith(".py"):
            raise ValueError(f"got {name!r}")
        if not callable(function := load_named(name)):
            raise ValueError(f"{name} is not a function")
    except (ValueError, ImportError, AttributeError, SyntaxError, OSError) as error:
        raise ParameterError("score", f"--score is exact, number or FILE.py:FUNCTION; {error}") from None
    return function
