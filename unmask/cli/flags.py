"""Derives command-line flags from the dataclasses that declare options, and declares those that commands share."""

import functools
import json
import pkgutil
import re
import runpy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from decimal import Decimal
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from unmask.config.engine import EngineConfig
from unmask.config.options import Option, flag_of, given_options, option, options_of
from unmask.config.sampling import SamplingParams
from unmask.config.strict_json import unique_keys
from unmask.errors import ParameterError

LENGTHS = ("max_model_len", "max_num_batched_tokens")
TEXTS = ("template", "system")  # these may be given as @FILE, as JSON may
CODE: dict[Any, str] = {Sequence[type]: "FILE.py:CLASS", Sequence[Callable[..., Any]]: "FILE.py:FUNCTION"}
UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}

Command = Callable[..., Any]


def with_flags(command: Command) -> Command:
    """Replaces each parameter that is a dataclass of options, such as `config: EngineConfig`, by a flag per option."""
    parameters = signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in parameters.items() if is_dataclass(p.annotation)}
    own = {name: parameter for name, parameter in parameters.items() if name not in groups}
    # If several have an option of one name, the command's own wins, and then the last group's.
    flags = {
        spec.name: (name, spec) for name, cls in groups.items() for spec in options_of(cls) if spec.name not in own
    }

    @functools.wraps(command)
    def run(**values: Any) -> Any:
        # The engine's options go first, since they register the commit rules that the others may name.
        for name, cls in sorted(groups.items(), key=lambda group: group[1] is not EngineConfig):
            given = {spec: values.pop(spec.name) for group, spec in flags.values() if group == name}
            values[name] = cls(**{spec.name: _parse(spec, v) for spec, v in given.items() if v is not None})
        return command(**values)

    shown = [*own.values(), *(_flag(spec) for _, spec in flags.values())]
    run.__signature__ = Signature(shown)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
    return run


def _flag(spec: Option) -> Parameter:
    """The option's flag. It defaults to None, so that the dataclass alone has the defaults and the checks."""
    kind: Any = spec.kind
    text, metavar = spec.help, None
    if spec.name in LENGTHS:
        kind, metavar = str, "N|8k|8K"
    elif get_origin(kind) is Literal:
        kind, metavar = str, "|".join(get_args(kind))
    elif spec.choices:
        metavar = "NAME"
        text += " An unknown name lists the known ones."
    elif get_origin(kind) is Mapping or kind is Any:
        kind, metavar = str, "JSON|@FILE"
    elif get_origin(kind) is Sequence:
        (item,) = get_args(kind)
        kind, metavar = list[int] if item is int else list[str], CODE.get(kind)
        text += " Repeat the flag for several."
    default = False if spec.default in (None, ()) else str(spec.default)
    flag = typer.Option(help=text, metavar=metavar, show_default=default)
    return Parameter(spec.name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, flag])


def _length(name: str, value: str) -> int:
    if value == "auto":
        return -1  # the model's own, for max_model_len
    if found := re.fullmatch(r"([+-]?\d[\d_]{0,20}(?:\.\d{1,9}(?=[km]))?)([kKmM]?)", value.strip()):
        return int(Decimal(found[1]) * UNITS[found[2]])
    raise ParameterError(name, f"{flag_of(name)} must be like 8192, 8K (the same) or 8k (8,000); got {value!r}")


def _parse(spec: Option, value: Any) -> Any:
    if spec.name in LENGTHS:
        return _length(spec.name, value)
    try:
        if get_origin(spec.kind) is Mapping or spec.kind is Any:
            given = Path(value[1:]).expanduser().read_bytes() if value.startswith("@") else value
            return json.loads(given, object_pairs_hook=unique_keys)
        if spec.name in TEXTS and value.startswith("@"):
            return Path(value[1:]).expanduser().read_text("utf-8-sig").removesuffix("\n")
        return [load_named(name) for name in value] if spec.kind in CODE else value
    except (ValueError, OSError, RecursionError, ImportError, AttributeError, SyntaxError) as error:
        raise ParameterError(spec.name, f"{flag_of(spec.name)} cannot be read: {error}") from None


def load_named(name: str) -> Any:
    """Loads the class or function that `file.py:name` or `module:name` stands for."""
    source, _, attribute = name.rpartition(":")
    if name.endswith(".py"):
        raise ValueError(f"name the class or function too, as in {name}:NAME")
    if not source.endswith(".py"):
        return pkgutil.resolve_name(name)
    if attribute not in (defined := runpy.run_path(source, run_name=source)):
        raise ValueError(f"{source} does not define {attribute!r}")
    return defined[attribute]


@dataclass(frozen=True, kw_only=True)
class AnswerForm:
    response_format: Mapping[str, Any] | None = option(None, "OpenAI's way to give --structured-outputs.")

    def onto(self, params: SamplingParams) -> SamplingParams:
        if self.response_format is None:
            return params
        from unmask.protocol.call import merge_response_format
        from unmask.protocol.errors import known_as
        from unmask.protocol.fields import Fields  # imports torch

        fields = Fields({"response_format": self.response_format, "structured_outputs": params.structured_outputs})
        with known_as(merge_response_format(fields)):
            return replace(params, **fields.rest)


@dataclass(frozen=True, kw_only=True)
class ToolFlags:
    tools: Any = option(None, "A list of tools in OpenAI's shape.")
    tool_choice: str | None = option(None, "auto, none, required, or the name of the function to call.")
    parallel_tool_calls: bool | None = option(None, "Whether an answer may have several calls; by default it may.")

    def fields(self) -> dict[str, Any]:
        """The flags as fields of a chat request."""
        fields = given_options(self)
        if self.tool_choice not in (None, "auto", "none", "required"):
            fields["tool_choice"] = {"type": "function", "function": {"name": self.tool_choice}}
        return fields
