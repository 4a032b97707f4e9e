"""The arguments of a call in Qwen3-Coder's and Nemotron's form: their grammar, and how they become JSON.

    <function=sky>
    <parameter=city>
    Oslo
    </parameter>
    </function>

A string is written bare, so only the function's schema tells 2 from "2".
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from unmask.engine.output.stops import overlap
from unmask.protocol.errors import Json
from unmask.sampler.grammar.subschemas import as_list, target

VALUE_END = "\n</parameter>\n"
FUNCTION_END = "</function>"
# A parameter, or the start of one that runs to the text's end. Models do not always keep to the line breaks.
PARAMETER = (
    r"<parameter=([^<>\n]*)>\n?((?:(?!\n<parameter=).)*?)(?:\n?</parameter>(?=\s*(?:<parameter=|</function>))|\Z)"
)
MAX_ALTERNATIVES = 256  # subschemas looked at for one parameter, since references can go round in a circle

_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as the templates print them in earlier calls
_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
_STRING_LIMITS = {"pattern", "format", "minLength", "maxLength", "allOf", "oneOf", "anyOf", "$ref", "not", "if"}
_NARROWING = (_STRING_LIMITS - {"anyOf"}) | {"type", "enum", "const"}  # beside anyOf, these limit every branch
# Keywords that tie a function's parameters together, which a grammar of one parameter after another cannot do.
_JOINT = {"allOf", "anyOf", "oneOf", "not", "if", "$ref", "const", "enum", "patternProperties", "propertyNames"}
_JOINT |= {"minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"}
_JOINT |= {"unevaluatedProperties"}


class Parameter:
    """How one parameter's value is written: bare if it can only be a string or null, and otherwise as JSON."""

    def __init__(self, function: Json, name: str | None) -> None:
        """With no `name`, it stands for any parameter that the function's schema does not list."""
        self._root = function
        own = _object_of(function)
        self._schema = _listed(own).get(name, own.get("additionalProperties", True))
        self._alternatives = _alternatives(self._schema, function)
        self._types = {kind for each in self._alternatives for kind in _types_of(each)}
        self.is_bare = self._types <= {"string", "null"} and all(map(_is_unlimited, self._alternatives))
        self.is_text = self.is_bare and "null" not in self._types  # so what is written is the value
        self.is_allowed = self._schema is not False

    def read(self, text: str) -> Any:
        """The value that the text spells. If that is not JSON of an allowed type, it is the text itself."""
        if self.is_text or text in (value for each in self._alternatives for value in _choices(each) or ()):
            return text
        try:
            value = json.loads(_PYTHON.get(text.strip(), text), strict=False)
            json.dumps(value, allow_nan=False)
        except (ValueError, RecursionError):
            return text
        if self.is_bare:
            return None if value is None else text
        return value if "string" not in self._types or _type_of(value) in self._types else text

    def grammar(self) -> str:
        """Lark for the value and its closing tag."""
        end = json.dumps(VALUE_END)
        if self._schema is True or self._schema == {}:
            return "any_value"
        if not self.is_bare:
            return f"%json {json.dumps(_standalone(self._schema, self._root), ensure_ascii=False)} {end}"
        values: list[str | None] = []
        for each in self._alternatives:
            if (choices := _choices(each)) is None and "string" in _types_of(each):
                return "any_value"
            values += [None] if choices is None else choices
        texts = (("null" if value is None else value) + VALUE_END for value in values)
        return f"({' | '.join(map(_literal, texts))})"


def arguments_rules(rule: str, function: Json) -> dict[str, str]:
    """Lark rules for a function's parameters, in its schema's order. Raises a `ValueError` if none can enforce it."""
    own = _object_of(function)
    if joint := sorted(own.keys() & _JOINT):
        raise ValueError(f"{joint[0]} cannot be enforced at the top, since this model writes parameters one by one")
    required = own.get("required", [])
    if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
        raise ValueError("required must be a list of names")
    if not isinstance(own.get("properties", {}), dict):
        raise ValueError("properties must be an object")
    rules = {"any_value[lazy]": f"/(?s:.*)/ {json.dumps(VALUE_END)}"}
    parts, tags = [], []
    for number, name in enumerate(dict.fromkeys([*_listed(own), *required])):
        if re.search("[<>\n]", name):
            raise ValueError(f"this model cannot write a parameter whose name has <, > or a line break: {name[:100]!r}")
        tags.append(_literal(f"<parameter={name}>\n"))
        if (parameter := Parameter(function, name)).is_allowed:
            rules[f"{rule}_{number}"] = f"{tags[-1]} {parameter.grammar()}"
            parts.append(f"{rule}_{number}{'' if name in required else '?'}")
        elif name in required:
            raise ValueError(f"it is unsatisfiable: {name[:100]!r} is required, and not allowed")
    if (other := Parameter(function, None)).is_allowed:
        unlisted = f" & ~({' | '.join(tags)})" if tags else ""
        rules[f"{rule.upper()}_OTHER"] = r"/<parameter=[A-Za-z0-9_.-]{1,64}>\n/" + unlisted
        rules[f"{rule}_other"] = f"{rule.upper()}_OTHER {other.grammar()}"
        parts.append(f"{rule}_other*")
    return rules | {rule: " ".join(parts) or '""'}


def parse_call(functions: Mapping[str, Json], text: str) -> tuple[str, Json]:
    """The name and arguments of a whole call, or a `ValueError`."""
    if not (call := re.fullmatch(rf"<function=([^<>\s]+)>(.*{FUNCTION_END})", text, re.DOTALL)):
        raise ValueError("a call is one function")
    pieces = re.split(PARAMETER, call[2], flags=re.DOTALL)
    if "".join(pieces[::3]).strip() != FUNCTION_END:
        raise ValueError("a function holds only parameters")
    function, written = functions.get(call[1], {}), zip(pieces[1::3], pieces[2::3], strict=True)
    return call[1], {name: Parameter(function, name).read(value) for name, value in written}


class XmlArguments:
    """Turns parameters that a grammar has checked into JSON as they come. A string streams, and other values wait."""

    def __init__(self, function: Json) -> None:
        self.is_open = True
        self._function = function
        self._parameter: Parameter | None = None  # the one whose value is being written
        self._opening, self._separator = "{", ""

    def read(self, text: str) -> tuple[str, str]:
        """What the text adds to the JSON, and the part of it that is left unread."""
        written, self._opening = self._opening, ""
        while True:
            if self._parameter is None:
                if text.startswith(FUNCTION_END):
                    self.is_open = False
                    return written + "}", text
                if not (tag := re.match(r"<parameter=([^>]*)>\n", text)):
                    return written, text
                self._parameter, text = Parameter(self._function, tag[1]), text[tag.end() :]
                written += f"{self._separator}{_json(tag[1])}: " + '"' * self._parameter.is_text
                self._separator = ", "
            value, end, rest = text.partition(VALUE_END)
            if not end:
                certain = len(text) - overlap(text, [VALUE_END]) if self._parameter.is_text else 0
                return written + _json(text[:certain])[1:-1], text[certain:]
            written += _json(value)[1:] if self._parameter.is_text else _json(self._parameter.read(value))
            self._parameter, text = None, rest


def _literal(text: str) -> str:
    """A string in Lark, which is one of JSON with U+007F escaped."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _json(value: Any) -> str:
    """A lone surrogate, which no reply can hold, is written as its escape."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _listed(schema: Json) -> dict[Any, Any]:
    return schema["properties"] if isinstance(schema.get("properties"), dict) else {}


def _object_of(function: Json) -> Json:
    """The function's schema, or the one that it only refers to."""
    return function if "properties" in function else _resolved(function, function)


def _resolved(schema: Json, root: Json) -> Json:
    """Replaces the schema's `$ref` with what that points to, unless their keywords would clash."""
    if not isinstance(found := target(schema.get("$ref"), root), dict):
        return schema
    rest = {key: value for key, value in schema.items() if key != "$ref"}
    clashes = {key for key in rest.keys() & found.keys() if rest[key] != found[key]}
    return schema if clashes - {"title", "description", "default"} else found | rest


def _alternatives(schema: Any, root: Json) -> list[Json]:
    """The schemas of which a value must fit one."""
    pending, found = [schema], []
    for count, each in enumerate(pending):
        if count > MAX_ALTERNATIVES:
            return [{}]
        each = _resolved(each, root) if isinstance(each, dict) else {}
        if isinstance(each.get("anyOf"), list) and each["anyOf"] and each.keys().isdisjoint(_NARROWING):
            pending += each["anyOf"]
        else:
            found.append(each)
    return found


def _types_of(schema: Json) -> list[str]:
    """The types that a value may have. An integer counts as a number."""
    choices = _choices(schema)
    return _declared_types(schema) if choices is None else list(map(_type_of, choices))


def _declared_types(schema: Json) -> list[str]:
    declared = schema.get("type") or [*_TYPES.values(), "object"]
    return [str(kind).replace("integer", "number") for kind in as_list(declared)]


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "object")


def _choices(schema: Json) -> list[Any] | None:
    """The only values that the schema allows, if it lists them."""
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(choices, list):
        return None
    types = _declared_types(schema)
    return [each for each in choices if _type_of(each) in types]


def _is_unlimited(schema: Json) -> bool:
    """Whether the schema allows any string, or a list of them, so that the value can be written without quotes."""
    choices = _choices(schema)
    writable = choices != [] and not any(VALUE_END.rstrip() in str(choice) for choice in choices or ())
    return writable and schema.keys().isdisjoint(_STRING_LIMITS)


def _standalone(schema: Any, root: Json) -> Any:
    """A parameter's schema, with the function's beside it if it refers to that."""

    def moved(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(moved, node))
        if not isinstance(node, dict):
            return node
        copy = {key: moved(value) for key, value in node.items()}
        refers = isinstance(node.get("$ref"), str) and node["$ref"].startswith("#")
        return copy | {"$ref": "#/$defs/function" + node["$ref"][1:]} if refers else copy

    if (own := moved(schema)) == schema:
        return schema
    function = {key: value for key, value in moved(root).items() if key not in ("$id", "$schema")}
    return own | {"$defs": {"function": function}}
