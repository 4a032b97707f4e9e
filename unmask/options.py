"""Options declared once, as dataclass fields; validation, command-line flags and docs tables derive from them."""

import dataclasses
import difflib
import reprlib
from collections.abc import Mapping, Sequence
from functools import cache
from numbers import Integral, Real
from types import UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from unmask.errors import ParameterError

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, slots=True)
class Option:
    name: str
    kind: Any  # the annotation, without `| None`
    nullable: bool
    default: Any
    help: str
    low: float | None = None
    above: float | None = None
    high: float | None = None

    def describe(self) -> str:
        """The values that it takes, in words."""
        bounds = (("at least", self.low), ("above", self.above), ("at most", self.high))
        limits = " and ".join(f"{words} {bound}" for words, bound in bounds if bound is not None)
        return _describe(self.kind) + (f", {limits}" if limits else "")

    def check(self, value: Any) -> Any:
        """The value in its plain, immutable form."""
        if value is None and self.nullable:
            return None
        plain = _convert(value, self.kind)
        if (
            plain is _WRONG
            or (self.low is not None and plain < self.low)
            or (self.above is not None and plain <= self.above)
            or (self.high is not None and plain > self.high)
        ):
            raise ParameterError(self.name, f"{self.name} must be {self.describe()}; got {reprlib.repr(value)}")
        return plain


def option(default: Any, help: str, **bounds: float) -> Any:
    """A dataclass field with its help text, and any of the bounds `low`, `above` and `high`."""
    return dataclasses.field(default=default, metadata={"help": help, **bounds})


@cache
def options_of(cls: type) -> tuple[Option, ...]:
    hints = get_type_hints(cls)
    options = []
    for field in dataclasses.fields(cls):
        hint = hints[field.name]
        kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        options.append(Option(field.name, kinds[0], type(None) in kinds, field.default, **field.metadata))
    return tuple(options)


def validate(options: Any) -> None:
    """Checks and normalizes every field of a frozen dataclass of options."""
    for spec in options_of(options.__class__):
        if (value := getattr(options, spec.name)) is not spec.default:
            object.__setattr__(options, spec.name, spec.check(value))


def construct(cls: type[T], values: Mapping[str, Any]) -> T:
    """Like `cls(**values)`, but an unknown name is the user's mistake."""
    names = [spec.name for spec in options_of(cast(Any, cls))]
    for name in values.keys() - names:
        hint = "".join(f"; did you mean {other!r}?" for other in difflib.get_close_matches(str(name)[:100], names, 1))
        raise ParameterError(name, f"there is no option {reprlib.repr(name)}{hint}")
    return cls(**values)


_WRONG = object()
_WORDS = {int: "an integer", float: "a finite number", bool: "true or false", str: "a string", type: "a class"}


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "one of " + ", ".join(map(repr, get_args(kind)))
    if get_origin(kind) is Sequence:
        return f"a list in which each item is {_describe(get_args(kind)[0])}"
    return "a mapping" if get_origin(kind) is Mapping else _WORDS[kind]


def _convert(value: Any, kind: Any) -> Any:
    origin = get_origin(kind)
    if origin is Literal:
        return value if isinstance(value, str) and value in get_args(kind) else _WRONG
    if origin is Sequence:
        listed = value if isinstance(value, list | tuple | set | frozenset | range) else [value]
        items = tuple(_convert(item, get_args(kind)[0]) for item in listed)
        return _WRONG if any(item is _WRONG for item in items) else items
    if origin is Mapping:
        return dict(value) if isinstance(value, Mapping) else _WRONG
    if kind is int:
        return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else _WRONG
    if kind is float:
        number = isinstance(value, Real) and not isinstance(value, bool)
        return float(value) if number and abs(value) < 1e38 else _WRONG  # it fits float32, and is not NaN
    return value if isinstance(value, kind) else _WRONG
