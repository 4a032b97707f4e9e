"""OpenAI's `response_format`, as the engine's `structured_outputs`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from unmask.errors import ParameterError
from unmask.protocol.errors import Json
from unmask.protocol.fields import Fields

KINDS = ("text", "json_object", "json_schema")


def merge_response_format(fields: Fields) -> str:
    """Leaves the answer's form under `structured_outputs`, and returns the name that the request gave it."""
    if "response_format" not in fields.rest:
        return "structured_outputs"
    form = _form(fields.inner("response_format"))
    if not fields.rest.get("structured_outputs"):
        fields.rest["structured_outputs"] = form  # even an empty one overrides a job's
    elif form:
        raise fields.error("response_format", "and structured_outputs both give the answer's form; send one of them")
    return "response_format" if form else "structured_outputs"


@contextmanager
def known_as(name: str) -> Iterator[None]:
    """The engine's refusals speak of `structured_outputs`. Inside, they name the field that the user sent."""
    try:
        yield
    except ParameterError as error:
        if name == "structured_outputs" or "structured_outputs" not in str(error):
            raise
        message = re.sub(r"structured_outputs(\.\w+)?", lambda _: name, str(error), count=1)
        raise type(error)(name if error.param == "structured_outputs" else error.param, message) from None


def _form(given: Fields) -> Json:
    kind = given.one_of("type", KINDS)
    form: Json = {"json_object": True} if kind == "json_object" else {}
    if kind == "json_schema":
        described = given.inner("json_schema")
        form = {"json": described.require("schema", dict)}
        for label, label_kind in (("name", str), ("description", str), ("strict", bool)):  # it is always strict
            described.take(label, label_kind)
        described.close()
    given.close()
    return form
