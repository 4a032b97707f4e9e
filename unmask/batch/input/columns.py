"""What the columns of a row mean, and how a table's cells get back the types of the settings that they hold."""

import ast
import json
import math
import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args, get_origin

from unmask.batch.input.cells import value_of
from unmask.config.options import option, options_of, validate
from unmask.config.sampling import SamplingParams
from unmask.errors import ParameterError

if TYPE_CHECKING:
    from unmask.batch.input.template import Template
    from unmask.models.markers import Markers

SETTINGS = {option.name: option.kind for option in options_of(SamplingParams)}
# Data sets often have a column named `mode`. So it is always copied, and is a parameter only where it names a mode.
MODES = get_args(get_args(SamplingParams.__annotations__["mode"])[0])
TEMPLATE = ("tools", "chat_template_kwargs")  # these go to the model's chat template
FORM = {"response_format": Mapping[str, Any], "tool_choice": object, "parallel_tool_calls": bool}  # as in a chat's body
_KINDS = SETTINGS | FORM
SCHEMAS = frozenset({"response_format", "structured_outputs", "tools"})  # the columns that may hold a JSON schema
PARAMS = frozenset({*_KINDS, *TEMPLATE})  # the columns that can set a row's parameters
DECISION = ("state", "questions", "instructions", "images", "preset")
DECISION_URL = "/v1/systemone"
DECISION_SETTINGS = ("seed", "thinking", "cache_salt")  # those of SETTINGS that a decision has too

Fields = Mapping[str, Any]
_GROUPED = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")  # 1.000 is one in some countries, and a thousand in others
_LIST = re.compile(r"""\s*\[\s*(["'].*["']\s*)?\]\s*""", re.DOTALL)  # a stop string such as [END] is no list
_CONVERSATION = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]\s*""", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The flags that say which columns make a row's prompt and which set its parameters."""

    prompt_column: str | None = option(None, "By default `prompt` or `messages`.")
    template: str | None = option(None, "Jinja that makes the prompt of a row's columns, or @FILE.")
    system: str | None = option(None, "A system message for rows that have none, or @FILE. It implies --chat.")
    chat: bool = option(False, "Send each text prompt as a user's turn.")
    row_params: bool | None = option(
        None,
        "Let columns such as `temperature` and `tools` set their row's parameters; by default not with --template.",
    )
    param_columns: Sequence[str] = option((), "A column that sets its row's parameter. All others are then data.")

    legacy: ClassVar[bool] = False  # whether rows are read as by a job of version 1 or 2

    def __post_init__(self) -> None:
        validate(self)
        if self.template is not None and self.prompt_column:
            raise ParameterError("template", "give only one of --template and --prompt-column")
        if self.param_columns and self.row_params is not None:
            raise ParameterError("param_columns", "give only one of --param-columns and --row-params or its opposite")
        if unknown := [name for name in self.param_columns if name not in PARAMS]:
            message = f"--param-columns takes a setting's name, such as max_tokens; got {reprlib.repr(unknown[0])}"
            raise ParameterError("param_columns", message)
        if self.row_params and self.knows_names:  # so that a job's record is the same with and without the flag
            object.__setattr__(self, "row_params", None)

    @property
    def knows_names(self) -> bool:
        """Whether columns such as `messages` and `temperature` mean something by their names. With a template, not."""
        return self.template is None or self.legacy

    def jinja(self, markers: "Markers | None" = None) -> "Template":
        from unmask.batch.input.template import compiled  # `--help` does without Jinja

        return compiled(self.template or "", markers, self.legacy)

    @cached_property
    def prompts(self) -> tuple[str, ...]:
        """The columns that may hold the prompt."""
        if self.template is not None:
            return ()
        return (self.prompt_column,) if self.prompt_column else ("prompt", "messages")

    @property
    def needed(self) -> Sequence[str]:
        """The columns that a header must have one of: the prompt's, or those that the template uses."""
        return self.prompts or sorted(self.jinja().columns)

    @cached_property
    def params(self) -> frozenset[str]:
        """The columns that set their row's parameters."""
        every = self.knows_names if self.row_params is None else self.row_params
        return frozenset(self.param_columns or (PARAMS if every else ())) - set(self.prompts)

    def is_carried(self, name: str) -> bool:
        """Whether a column is copied to the output."""
        return name != "id" and (name not in self.params or name == "mode") and name not in self.prompts

    def is_decision(self, fields: Fields) -> bool:
        """Whether a row is a typed decision. One that has a prompt is not, and its `questions` are only copied."""
        if self.template is not None or not has_decision_columns(fields):
            return False
        return not any(is_set(fields.get(name)) for name in self.prompts)

    def may_have_form(self, fields: Fields) -> bool:
        """Whether a row may bring a grammar of its own."""
        if is_openai(fields):  # `text` holds the format of a line for /v1/responses
            return isinstance(body := fields.get("body"), dict) and any(map(body.get, (*SCHEMAS, "text")))
        return any(name in self.params and is_set(fields[name]) for name in SCHEMAS if name in fields)

    def rendered(self, fields: Fields, markers: "Markers | None" = None) -> str:
        """The template's text for a row. With `markers`, special tokens that a cell spells are escaped to stay text."""
        cells = {name: value_of(value) for name, value in fields.items() if is_set(value_of(value))}
        return self.jinja(markers).render(cells)

    @property
    def sends_chats(self) -> bool:
        """Whether a text prompt is sent as a user's turn."""
        return self.chat or self.system is not None

    def source_of(self, fields: Fields) -> Any:
        """A row's text, token ids or messages, as the row gives them."""
        if self.template is not None:
            return self.rendered(fields)
        given = [name for name in self.prompts if name in fields and is_set(fields[name])]
        if len(given) != 1:
            problem = "both a prompt and messages; keep one" if given else f"no {' or '.join(map(repr, self.prompts))}"
            raise ParameterError("prompt", f"the row has {problem}")
        value = fields[given[0]]
        return conversation("messages", value) if given == ["messages"] and isinstance(value, str) else value

    def prompt_of(self, fields: Fields) -> tuple[Any, bool]:
        """A row's prompt, and whether it is a conversation."""
        value = self.source_of(fields)
        in_messages = "messages" in self.prompts and is_set(fields.get("messages"))
        if in_messages or (isinstance(value, list) and value and isinstance(value[0], dict)):
            return self._with_system(list(map(without_nulls, value))) if isinstance(value, list) else value, True
        if not (self.sends_chats and value):
            return value, False
        if not isinstance(value, str):
            raise ParameterError("prompt", f"with --chat, a prompt must be text; got {reprlib.repr(value)}")
        return self._with_system([{"role": "user", "content": value}]), True

    def _with_system(self, messages: list[Any]) -> list[Any]:
        if self.system is None or not messages or not isinstance(messages[0], dict):
            return messages
        has_one = messages[0].get("role") in ("system", "developer")
        return messages if has_one else [{"role": "system", "content": self.system}, *messages]

    def settings_of(self, fields: Fields, names: Collection[str] = SETTINGS) -> dict[str, Any]:
        """The values that a row gives for the parameters in `names`, by default its decoding settings."""
        own = {name: typed(fields[name], _KINDS.get(name)) for name in fields if name in self.params and name in names}
        return {name: value for name, value in own.items() if is_set(value) and (name != "mode" or value in MODES)}

    def read_cell(self, name: str, text: str) -> Any:
        """A CSV cell's value. A prompt is text, unless the whole cell is a list of messages."""
        if name in self.prompts and name != "messages":
            return conversation(name, text) if _CONVERSATION.fullmatch(text) else text or None
        if (name in self.params and name != "mode") or name == "id" or (name == "messages" and self.knows_names):
            return from_cell(text, str if name == "id" else _KINDS.get(name))
        return text or None


class LegacyColumns(Columns):
    """The same flags, with the meaning that they had when a job of version 1 or 2 began.

    Columns set parameters even with a template, a CSV's cells are all text, a template prints values as Python and
    HTML spell them, and a `tools` column alone leaves its calls in the text.
    """

    legacy = True


def has_decision_columns(names: Collection[str]) -> bool:
    """Whether the columns are a decision's. Without `state` or `images`, `questions` more likely holds prompts."""
    return "questions" in names and ("state" in names or "images" in names)


def is_openai(fields: Fields) -> bool:
    """Whether a row is an OpenAI Batch line. A table of web pages also has `url` and `body`."""
    return "custom_id" in fields and ("body" in fields or "url" in fields)


def is_set(value: Any) -> bool:
    """Whether a cell has a value. Tables fill the cells that a row does not use with null or NaN."""
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def without_nulls(value: Any) -> Any:
    """Drops the nulls at an object's top level, which stand for missing keys. Deeper ones may be meant."""
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def from_cell(text: str, kind: Any) -> Any:
    """Parses a cell's text as a value of type `kind`. Text that does not parse is kept, for its row to refuse."""
    if kind is str or get_origin(kind) is Literal:
        return text.strip() or None
    if kind == Sequence[str]:
        return _strings(text.strip()) if _LIST.fullmatch(text) else text or None
    if not text.strip():
        return None
    if kind is int and _GROUPED.fullmatch(text.strip()):
        return text
    if kind is float and not _GROUPED.fullmatch(text.strip()) and re.fullmatch(r"\s*[0-9]+,[0-9]+\s*", text):
        text = text.replace(",", ".")
    parsers: list[Any] = [int, float] if kind is int else [float] if kind is float else [json.loads]
    for parse in parsers:
        with suppress(ValueError, RecursionError):
            return parse(text.lower() if kind is bool else text)
    return text


def typed(value: Any, kind: Any) -> Any:
    """Converts a value to `kind` where a table stored it otherwise: as text, or as a float in place of an int."""
    if isinstance(value, Decimal):
        return int(value) if kind is int and value == int(value) else float(value)
    if isinstance(value, str) and (kind in (int, float, bool, object) or get_origin(kind) is Mapping):
        value = from_cell(value, kind)
    whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if whole and kind is int else value


def conversation(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ParameterError(
            name,
            f"a conversation is a list of messages, and {name} is not JSON: {reprlib.repr(text)}. "
            "From pandas, write the column with json.dumps",
        ) from None


def _strings(text: str) -> Any:
    """Parses a list of strings that is written in JSON, or as pandas writes one."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        # NumPy writes ['a' 'b'], which Python would read as one string.
        if repr(value := ast.literal_eval(text)).replace(" ", "") == text.replace(" ", ""):
            return value
    raise ParameterError("input", f'the list {reprlib.repr(text)} is not JSON; write it as ["a", "b"]')
