"""Options declared once, as dataclass fields; validation, command-line flags and docs tables derive from them."""

import dataclasses
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, wraps
from numbers import Integral, Real
from types import UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

# Pydantic's validators without its model layer, whose import would add half to the time of `unmask --help`.
from pydantic_core import CoreSchema, SchemaValidator, ValidationError, core_schema

from unmask.config.foreign import Foreign, meant_by, without_foreign
from unmask.errors import ParameterError

T = TypeVar("T")
_WORDS: dict[Any, str] = {int: "an integer", float: "a finite number", bool: "true or false", str: "a string"}
_WORDS |= {type: "a class", Callable: "a function", Mapping: "a mapping"}
_WORDS |= {Mapping[int, float]: "a mapping from whole numbers to finite numbers"}
_MAX_FLOAT = 1e38  # so that it fits float32

# Where a request's setting acts. That decides which models have it.
Stage = Literal[
    "request",  # around the decoding, as a stop string does. Every model has it
    "ban",  # bans or favours given tokens
    "penalty",  # changes a position's logits according to the tokens around it
    "draw",  # shapes the distribution that a token is drawn from
    "commit",  # applies only under the commit rules that read it
    "decoder",  # applies only to the schemes that name it
]


@dataclasses.dataclass(frozen=True, eq=False)
class Option:
    name: str
    kind: Any  # the annotation, without `| None`
    nullable: bool
    default: Any
    objects: tuple[type, ...]  # the dataclasses that the annotation also allows. They check themselves
    help: str
    low: float | None = None
    above: float | None = None
    high: float | None = None
    choices: Callable[[], Iterable[str]] | None = None  # gives the values of an option that users can add values to
    # The rest is for the settings of a request.
    neutral: Any = None  # the value that asks for nothing. It is the last default, and every model accepts it
    stage: Stage = "request"
    in_seed: bool = True  # it goes into the seed that an engine with a seed gives to a request without one
    not_with: Literal["gaps", "grammar"] | None = None  # infilling, or structured_outputs, refuses it
    per_request: bool = False  # `override_generation_config` may not set it
    in_score: bool = False  # a likelihood depends on it. `LLM.score` refuses the others
    sizes: bool = False  # it can make a request too large for the KV pool or for one forward

    @property
    def values(self) -> tuple[str, ...]:
        """The names that it takes, if it takes one of a few."""
        if self.choices:
            return tuple(self.choices())
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    def describe(self) -> str:
        """The values that it takes, in words."""
        if self.values:
            return "one of " + ", ".join(map(repr, self.values))
        bounds = (("at least", self.low), ("above", self.above), ("at most", self.high))
        limits = " and ".join(f"{words} {bound}" for words, bound in bounds if bound is not None)
        return _describe(self.kind) + (f", {limits}" if limits else "")

    def check(self, value: Any) -> Any:
        """Returns the value as a plain Python value, with a tuple for a list, or raises `ParameterError`."""
        with suppress(ValidationError):
            value = self._validator.validate_python(value)
            if self.choices is None or value in self.choices():
                return value
        raise ParameterError(self.name, f"{self.name} must be {self.describe()}; got {reprlib.repr(value)}")

    @cached_property
    def _validator(self) -> SchemaValidator:
        schema = _schema(self.kind, self.low, self.above, self.high)
        return SchemaValidator(core_schema.nullable_schema(schema) if self.nullable else schema)


_FOREIGN: dict[type, Mapping[str, Foreign]] = {}


def used_as_in_vllm(foreign: Mapping[str, Foreign]) -> Callable[[type[T]], type[T]]:
    """Lets users' scripts pass these other arguments to a frozen dataclass of options, and assign to its fields.

    The type checker still forbids both in our own code.
    """

    def decorate(cls: Any) -> Any:
        own_init = cls.__init__

        @wraps(own_init)
        def init(self: Any, **values: Any) -> None:
            own_init(self, **(values if foreign.keys().isdisjoint(values) else without_foreign(values, foreign)))

        def assign(self: Any, name: str, value: Any) -> None:
            checked = vars(construct(type(self), vars(self) | {name: value}))
            if name in checked:  # the other fields keep their own lists, which the script may be holding
                vars(self)[name] = checked[name]

        cls.__init__, cls.__setattr__, _FOREIGN[cls] = init, assign, foreign
        return cls

    return decorate


def option(default: Any, help: str, **traits: Any) -> Any:
    """Declares a dataclass field as an option. `traits` are the fields of `Option` from `low` on."""
    return dataclasses.field(default=default, metadata={"help": help, **traits})


@cache
def options_of(cls: type) -> tuple[Option, ...]:
    hints = get_type_hints(cls)
    options = []
    for field in dataclasses.fields(cls):
        hint = hints[field.name]
        kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        objects = tuple(cast(type, kind) for kind in kinds[1:] if dataclasses.is_dataclass(kind))
        options.append(Option(field.name, kinds[0], type(None) in kinds, field.default, objects, **field.metadata))
    return tuple(options)


def validate(options: Any) -> None:
    """Checks and normalizes every field of a frozen dataclass of options."""
    values = vars(options)
    for spec in options_of(options.__class__):
        if (value := values[spec.name]) is not spec.default and not isinstance(value, spec.objects):
            values[spec.name] = spec.check(value)


def construct(cls: type[T], values: Mapping[str, Any]) -> T:
    """Like `cls(**values)`, but an unknown name raises a `ParameterError` that suggests the nearest one."""
    names = cast(Any, cls).__dataclass_fields__.keys()
    values = without_foreign(values, _FOREIGN.get(cls, {}))
    for name in values.keys() - names:
        hint = f"; did you mean {meant!r}?" if (meant := meant_by(str(name), frozenset(names))) else ""
        raise ParameterError(name, f"there is no option {reprlib.repr(name)}{hint}")
    return cls(**values)


def given_options(options: Any) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    values = vars(options)
    return {o.name: values[o.name] for o in options_of(options.__class__) if values[o.name] != o.default}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _describe(kind: Any) -> str:
    if get_origin(kind) is Sequence:
        return f"a list in which each item is {_describe(get_args(kind)[0])}"
    return _WORDS.get(kind) or _WORDS[get_origin(kind)]


def _schema(kind: Any, low: Any = None, above: Any = None, high: Any = None) -> CoreSchema:
    origin, converted = get_origin(kind), core_schema.no_info_before_validator_function
    if origin is Literal:
        return core_schema.literal_schema(list(get_args(kind)))
    if origin is Sequence:
        return converted(_as_list, core_schema.tuple_variable_schema(_schema(get_args(kind)[0])))
    if kind == Mapping[int, float]:
        return converted(_as_numbered, core_schema.dict_schema(_schema(int, 0), _schema(float, low, above, high)))
    if kind is str:  # NumPy's strings and enums become plain ones, since equal settings must give equal seeds.
        return core_schema.no_info_after_validator_function(str.__str__, core_schema.is_instance_schema(str))
    if kind is int:
        return converted(_as_number, core_schema.int_schema(strict=True, ge=low, gt=above, le=high))
    if kind is float:
        above = -_MAX_FLOAT if above is None else above
        return converted(_as_number, core_schema.float_schema(strict=True, ge=low, gt=above, le=high, lt=_MAX_FLOAT))
    return core_schema.dict_schema() if origin is Mapping else core_schema.is_instance_schema(origin or kind)


def _as_list(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)  # its own order differs between runs, and would change the derived seeds
    return value if isinstance(value, list | tuple | range) else [value]


def _as_numbered(value: Any) -> Any:
    """JSON gives a mapping's keys as text, and Arrow adds the keys of other rows, with no value."""
    if not isinstance(value, Mapping):
        raise ValueError
    return {int(key) if str(key).isdecimal() else key: item for key, item in value.items() if item is not None}


def _as_number(value: Any) -> Any:
    """Accepts NumPy's numbers and refuses tensors. Strict pydantic alone would do the opposite."""
    if type(value) in (int, float):  # The checks below are slow, and a list may hold a whole vocabulary.
        return value + 0
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError
    return int(value) if isinstance(value, Integral) else value + 0  # -0.0 becomes 0.0, which it equals
