"""Reads a request's fields so that each one is honoured or refused by name."""

import reprlib
from typing import Any

from unmask.errors import ParameterError
from unmask.options import construct
from unmask.protocol import limits
from unmask.protocol.errors import Json, UnknownModelError
from unmask.sampler.params import SamplingParams

# Features of other servers, with the values that ask for nothing. Clients send those without being told to.
NOT_OFFERED: dict[str, tuple[Any, ...]] = {
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "best_of": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "truncate_prompt_tokens": (),
    "chat_template": (),
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "audio": (),
    "prediction": (),
    "web_search_options": (),
    "store": (False,),
    "service_tier": ("auto", "default"),
    "priority": (0,),
}
# These only label a request for its sender, so they are accepted and ignored.
LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")

_WORDS = {bool: "true or false", int: "an integer", str: "a string", list: "a list", dict: "an object"}


class Fields:
    """A JSON object whose fields are taken one by one. A null is the same as leaving a field out."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise ParameterError(path or "body", f"{path or 'the body'} must be an object; got {reprlib.repr(value)}")
        self.rest = {name: item for name, item in value.items() if item is not None}
        self._prefix = f"{path}." if path else ""

    @classmethod
    def of_request(cls, body: object, model_name: str) -> "Fields":
        fields = cls(body)
        for name, value in fields.rest.items():
            limits.check_json(name, value)
        if (model := fields.take("model", str, model_name)) != model_name:
            raise UnknownModelError("model", f"the model {reprlib.repr(model)} is not served here; {model_name!r} is")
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

    def inner(self, name: str) -> "Fields":
        return Fields(self.require(name, dict), self._prefix + name)

    def each(self, name: str, items: list[Any]) -> list["Fields"]:
        return [Fields(item, f"{self._prefix}{name}[{i}]") for i, item in enumerate(items)]

    def refuse_unless(self, name: str, *neutral: Any) -> None:
        if (value := self.take(name, object)) is not None and value not in neutral:
            cure = "".join(f", or send {other!r}" for other in neutral[:1])
            raise self.error(name, f"= {reprlib.repr(value)} is not offered; leave it out{cure}")

    def close(self) -> None:
        for name in self.rest:
            raise self.error(name[:100], "is not a field that this server knows")

    def error(self, name: str, problem: str) -> ParameterError:
        return ParameterError(self._prefix + name, f"{self._prefix}{name} {problem}")

    def sampling_params(self, defaults: Json) -> SamplingParams:
        """Reads all the remaining fields as decoding settings."""
        for name in LABELS:
            self.take(name, object)
        for name, neutral in NOT_OFFERED.items():
            self.refuse_unless(name, *neutral)
        params = construct(SamplingParams, defaults | self.rest)
        limits.check_settings(params)
        return params
