"""Reads a request's fields so that each one is honoured, refused by name, or logged as ignored."""

import logging
import re
import reprlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

from unmask.config.foreign import BODY, SAMPLING, meant_by, without_foreign
from unmask.config.sampling import SETTINGS, SamplingParams
from unmask.errors import ParameterError
from unmask.protocol import limits
from unmask.protocol.errors import Json, UnknownModelError

logger = logging.getLogger("unmask.server.fields")  # `unmask serve` shows INFO only under unmask.server

MAX_LOGGED = 256  # names; a client that invents them must not fill the log or the memory
_logged: set[str] = set()
# The fields of all endpoints, beside the decoding settings. An endpoint refuses those that it does not take.
ENDPOINT_FIELDS = frozenset(
    {"prompt", "suffix", "echo", "messages", "input", "instructions", "stream", "stream_options", "top_logprobs"}
    | {"max_completion_tokens", "max_output_tokens", "response_format", "reasoning_effort", "add_special_tokens"}
    | {"tools", "tool_choice", "parallel_tool_calls", "chat_template", "chat_template_kwargs"}
    | {"add_generation_prompt", "continue_final_message", "return_token_ids"}
)
_KNOWN = ENDPOINT_FIELDS.union(SETTINGS)
_WORDS = {bool: "true or false", int: "an integer", str: "a string", list: "a list", dict: "an object"}


class Fields:
    """A JSON object whose fields are checked and removed one by one.

    `rest` holds those not yet taken. A null is the same as leaving a field out. Errors name a field by its whole path,
    such as `messages[2].role`.
    """

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise ParameterError(path or "body", f"{path or 'the body'} must be an object; got {reprlib.repr(value)}")
        self.rest = {name: item for name, item in value.items() if item is not None}
        self._prefix = f"{path}." if path else ""

    @classmethod
    def of_request(cls, body: object, model_name: str, trust_chat_template: bool = False) -> "Fields":
        fields = cls(body)
        for name, value in fields.rest.items():
            limits.check_json(name, value)
        if (model := fields.take("model", str, model_name)) != model_name:
            raise UnknownModelError("model", f"the model {reprlib.repr(model)} is not served here; {model_name!r} is")
        if "chat_template" in fields.rest and not trust_chat_template:
            raise fields.error(
                "chat_template", "in a request needs a server started with --trust-request-chat-template"
            )
        return fields

    def take(self, name: str, kind: type, default: Any = None) -> Any:
        if name not in self.rest:
            return default
        value = self.rest.pop(name)
        if kind is not object and type(value) is not kind:
            raise self.error(name, f"must be {_WORDS[kind]}; got {reprlib.repr(value)}")
        return value

    def require(self, name: str, kind: type) -> Any:
        if name not in self.rest:
            raise self.error(name, "is required")
        return self.take(name, kind)

    def one_of(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        """Takes a string that must be one of `choices`. Without a default, the field is required."""
        if (value := self.require(name, str) if default is None else self.take(name, str, default)) not in choices:
            raise self.error(name, f"must be one of {', '.join(choices)}; got {reprlib.repr(value)}")
        return value

    def number(self, name: str, low: int, high: int, default: int) -> int:
        if not low <= (value := self.take(name, int, default)) <= high:
            raise self.error(name, f"must be from {low} to {high}; got {value}")
        return value

    def text_or_parts(self, name: str, read_part: Callable[["Fields"], Json]) -> str | list[Json]:
        """Takes a message's content, which is a string or a list of objects."""
        content = self.require(name, object)
        if not isinstance(content, str | list):
            raise self.error(name, f"must be a string or a list of parts; got {reprlib.repr(content)}")
        return content if isinstance(content, str) else list(map(read_part, self.each(name, content)))

    def texts_or_ids(self, name: str) -> list[Any]:
        """Takes a text, a list of token ids, or a list of either, and returns a list of either."""
        given = self.require(name, object)
        return given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]

    def inner(self, name: str) -> "Fields":
        return Fields(self.require(name, dict), self._prefix + name)

    def optional(self, name: str) -> "Fields":
        """Like `inner`, but a missing object counts as an empty one."""
        return Fields(self.take(name, dict, {}), self._prefix + name)

    def each(self, name: str, items: list[Any]) -> list["Fields"]:
        limits.at_most(self._prefix + name, len(items), limits.MAX_ITEMS, "items in a list")
        return [Fields(item, f"{self._prefix}{name}[{i}]") for i, item in enumerate(items)]

    def refuse_unless(self, name: str, *neutral: Any, instead: str = "") -> None:
        if (value := self.take(name, object)) is not None and value not in neutral:
            cure = "".join(f", or send {other!r}" for other in neutral[:1])
            raise self.error(name, f"= {reprlib.repr(value)} is not offered; {instead or f'leave it out{cure}'}")

    def close(self) -> None:
        for name in self.rest:
            raise self.error(name[:100], "is not a field that this server knows")

    def ignore_rest(self, known: Collection[str]) -> None:
        """Drops the remaining fields, since gateways add their own.

        One that is in `known`, or looks like a misspelling of such a name, is refused: it was meant to change the
        answer.
        """
        limits.at_most(self._prefix[:-1] or "body", len(self.rest), limits.MAX_IGNORED_FIELDS, "unknown fields")
        for name, value in self.rest.items():
            if name in known:
                if value:
                    raise self.error(name, "is not a field of this endpoint")
            elif meant := meant_by(name, frozenset(known)):
                raise self.error(name, f"is not a field that this server knows; did you mean {meant!r}?")
        log_ignored(self._prefix + name for name in self.rest)
        self.rest.clear()

    def finish(self) -> None:
        """Refuses or ignores what is left of a request, once its endpoint has taken the fields that it honours."""
        for name in [name for name in self.rest if name in BODY]:
            self.refuse_unless(name, *BODY[name].harmless, instead=BODY[name].note)
        without_foreign(self.rest, SAMPLING)  # for its refusals; what it would drop is logged below
        self.ignore_rest(_KNOWN)

    def error(self, name: str, problem: str) -> ParameterError:
        return ParameterError(self._prefix + name, f"{self._prefix}{name} {problem}")

    def sampling_params(self, defaults: Json) -> SamplingParams:
        """Reads the remaining fields as decoding settings."""
        settings = {name: self.rest.pop(name) for name in SETTINGS.keys() & self.rest.keys()}
        self.finish()
        params = SamplingParams(**defaults | settings)
        limits.check_settings(params)
        return params


def log_ignored(names: Iterable[str]) -> None:
    """Logs each name once, without its value. Anything that does not look like a name may be a user's text."""
    for name in names:
        shown = name if re.fullmatch(r"[\w.\[\]-]{1,80}", name, re.ASCII) else "(not a plain name)"
        if shown not in _logged and len(_logged) < MAX_LOGGED:
            _logged.add(shown)
            logger.info("ignoring the request field %s, here and in later requests", shown)
