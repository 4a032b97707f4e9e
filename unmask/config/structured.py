"""What a request asks of its answers' form."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from unmask.config.options import construct, option, options_of
from unmask.errors import ParameterError

KINDS = ("json", "regex", "choice", "grammar", "json_object")
MAX_CHARACTERS = 2**18


def refusal(kind: str, problem: str) -> ParameterError:
    return ParameterError("structured_outputs", f"structured_outputs.{kind} {problem}")


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Set exactly one of `json`, `regex`, `choice`, `grammar` and `json_object`."""

    json: Any = option(None, "A JSON schema, its text, or a pydantic model. It is kept as text.")
    regex: str | None = option(None, "A regular expression that the whole answer matches.")
    choice: list[str] | tuple[str, ...] | None = option(None, "The answer is one of these.")
    grammar: str | None = option(None, "A grammar in Lark or GBNF.")
    json_object: bool | None = option(None, "The answer is any JSON object.")
    disable_any_whitespace: bool = option(False, "JSON has no white space outside its strings.")

    def __post_init__(self) -> None:
        for spec in options_of(StructuredOutputsParams):
            value = getattr(self, spec.name)
            if spec.kind in (str, bool) and value is not None and type(value) is not spec.kind:
                raise refusal(spec.name, f"must be {spec.describe()}; got {type(value).__name__}")
        if len(kinds := self._kinds()) != 1:
            message = f"structured_outputs needs exactly one of {', '.join(KINDS)}; got {', '.join(kinds) or 'none'}"
            raise ParameterError("structured_outputs", message)
        if self.disable_any_whitespace and self.kind in ("regex", "choice"):
            raise refusal("disable_any_whitespace", f"is for JSON, not for {self.kind}")
        if self.kind == "json":
            object.__setattr__(self, "json", _schema_text(self.json))
        if self.kind == "choice":
            object.__setattr__(self, "choice", _choices(self.choice))
        _check_text(self.kind, self.json or self.regex or self.grammar or "|".join(self.choice or ()))

    @classmethod
    def of(cls, given: "StructuredOutputsParams | Mapping[str, Any]") -> "StructuredOutputsParams | None":
        """Converts a mapping, whose unused fields may be null. Returns None if all of them are."""
        if isinstance(given, StructuredOutputsParams):
            return given
        known = {field.name for field in fields(cls)}
        values = {name: v for name, v in given.items() if v is not None and (name in known or v is not False)}
        try:
            return construct(cls, values) if values else None
        except ParameterError as error:
            if error.param == "structured_outputs":
                raise
            raise ParameterError("structured_outputs", f"in structured_outputs, {error}") from None

    @property
    def grammar_text(self) -> str:
        """`grammar` without the byte order mark that an editor may have saved. Empty for the other kinds."""
        return (self.grammar or "").removeprefix("\ufeff")

    @property
    def kind(self) -> str:
        return self._kinds()[0]

    def given(self) -> dict[str, Any]:
        """The fields that are set."""
        return {name: value for name, value in vars(self).items() if value is not None and value is not False}

    def _kinds(self) -> list[str]:
        return [name for name in KINDS if name in self.given()]


def _schema_text(schema: Any) -> str:
    if isinstance(schema, str):
        return schema
    try:
        if hasattr(schema, "model_json_schema"):  # to import pydantic's models would slow every command's start
            schema = schema.model_json_schema()
        return json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise refusal("json", f"must be a JSON schema, its text or a pydantic model: {error}") from None


def _choices(given: Any) -> tuple[str, ...]:
    if not isinstance(given, list | tuple) or not given or not all(isinstance(item, str) for item in given):
        raise refusal("choice", "must be a list of at least one string")
    return tuple(given)


def _check_text(kind: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise refusal(kind, f"is too large: it has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise refusal(kind, "is not valid Unicode: it holds a lone surrogate") from None
