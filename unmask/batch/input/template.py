"""Makes a prompt of a row's columns. The template is compiled once, and a cell only ever fills a variable."""

import json
import re
import reprlib
import secrets
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.filters import make_attrgetter
from jinja2.meta import find_undeclared_variables
from jinja2.sandbox import ImmutableSandboxedEnvironment

from unmask.config.strict_json import read_json
from unmask.errors import ParameterError
from unmask.models.markers import Markers

ROW = "row"  # the variable that holds every column, for names such as "first name"
# The filters and methods whose first argument is text to look for.
_SEARCHES = re.compile("replace|trim|count|[lr]?strip|r?(split|partition|find|index)|(starts|ends)with|remove.+fix")
_BRACKETED = re.compile(r"\s*(\[.*\]|\{.*\})\s*", re.DOTALL)


class _Missing(jinja2.StrictUndefined):
    """An empty cell. `{% if hint %}` may ask about it, but `{{ hint }}` may not print it."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """`choices.values` is the cell's own field, if it has one, and not the method of a dict."""
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """Refuses to multiply text such as "1,5" or "n/a", which Python would repeat. `"-" * 20` is allowed."""
        for operand in (left, right):
            if isinstance(operand, str) and re.search(r"\d|\w.", operand):
                raise TypeError(f"it multiplies {reprlib.repr(operand)}, which is text")
        return super().call_binop(context, operator, left, right)


class Template:
    """A job's `--template`, compiled.

    With `markers`, the special tokens that the template itself spells stay tokens, and those from cells are escaped.
    With `legacy`, values are printed as in a job of version 1 or 2.
    """

    def __init__(self, text: str, markers: Markers | None = None, legacy: bool = False) -> None:
        self._markers, self._legacy = markers, legacy
        # Put on both sides of the template's own special tokens, to tell them from a cell's. It is random, so that no
        # cell can spell it, and all digits, so that a filter such as `upper` leaves it alone.
        self._fence = str(secrets.randbits(128))
        sandbox = _Sandbox(undefined=_Missing, finalize=_not_null if legacy else _text, keep_trailing_newline=True)
        if legacy:
            sandbox.policies["json.dumps_kwargs"] = {"ensure_ascii": False}
        else:
            sandbox.filters |= _FILTERS | {"string": _text, "join": _join}
            sandbox.intercepted_binops = frozenset("*")
        try:
            tree = sandbox.parse(text)
            variables = find_undeclared_variables(sandbox.parse(text))
            self.titles = frozenset(_titles(tree))
            for joined in list(tree.find_all(nodes.Concat)):  # `a ~ b`
                joined.nodes = [nodes.Filter(part, "string", [], [], None, None) for part in joined.nodes]
            tree.set_environment(sandbox)
            if markers:
                for node, field in _printed_literals(tree):
                    fenced = markers.pattern.sub(rf"{self._fence}\g<0>{self._fence}", getattr(node, field))
                    setattr(node, field, fenced)
            self._compiled = sandbox.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise ParameterError("template", f"--template has a mistake on line {error.lineno}: {error}") from None
        except (SyntaxError, RecursionError, MemoryError):  # Jinja compiles to Python, which has these limits
            raise ParameterError("template", "--template nests its loops, tests or brackets too deeply") from None
        if not variables:
            raise ParameterError("template", "--template uses no column. Write one as {{ name }}, or a file as @FILE")
        self.columns = frozenset(variables - {ROW})

    def render(self, cells: Mapping[str, Any]) -> str:
        try:
            cells = cells if self._legacy else _Object({name: _wrapped(value, name) for name, value in cells.items()})
            text = self._compiled.render({ROW: cells, **cells})
        except jinja2.UndefinedError as error:
            cause = re.sub(r"'unmask\.[\w.]+ object'", "it", str(error))
            raise ParameterError("template", f"the template needs a value that the row lacks: {cause}") from None
        except TypeError as error:
            texts = sorted(name for name in self.columns | self.titles if isinstance(cells.get(name), str))
            hint = f". These columns hold text: {', '.join(map(repr, texts))}" if texts else ""
            raise ParameterError("template", f"the template fails on this row: {error}{hint}") from None
        except Exception as error:  # noqa: BLE001 - the user's expressions may raise anything
            raise ParameterError("template", f"the template fails on this row: {error}") from None
        if not self._markers:
            return text
        pieces = text.split(self._fence)
        pieces[::2] = map(self._markers.escape, pieces[::2])
        return "".join(pieces)


def _titles(tree: nodes.Template) -> Iterator[str]:
    """The columns that are named as in `row["first name"]`."""
    for node in tree.find_all(nodes.Getitem):
        of_row = isinstance(node.node, nodes.Name) and node.node.name == ROW
        if of_row and isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str):
            yield node.arg.value


def _printed_literals(node: nodes.Node) -> Iterator[tuple[nodes.Node, str]]:
    """The nodes and fields that hold the template's own text, but not what it looks for, as in `replace("x", "")`."""
    if isinstance(node, nodes.TemplateData):
        yield node, "data"
    elif isinstance(node, nodes.Const) and isinstance(node.value, str):
        yield node, "value"
    elif not isinstance(node, nodes.Compare):
        name = node.name if isinstance(node, nodes.Filter) else ""
        if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
            name = node.node.attr
        sought = node.args[:1] if isinstance(node, nodes.Filter | nodes.Call) and _SEARCHES.fullmatch(name) else []
        for child in node.iter_child_nodes():
            if not any(child is argument for argument in sought):
                yield from _printed_literals(child)


def _not_null(value: Any) -> Any:
    """Checks each value that the template prints."""
    if value is None:
        raise jinja2.UndefinedError("it would print a null")
    if callable(value) and not isinstance(value, jinja2.Undefined):  # an empty cell named like a method or a built-in
        raise jinja2.UndefinedError("it would print a function")
    return value


@jinja2.pass_eval_context
def _join(context: nodes.EvalContext, items: Iterable[Any], d: str = "", attribute: str | int | None = None) -> str:
    """Jinja's `join`, with each item as it would be printed."""
    if attribute is not None:
        items = map(make_attrgetter(context.environment, attribute), items)
    return str(d).join(map(_text, items))


class _List(list[Any]):
    def __str__(self) -> str:  # filters such as `upper` and `format` call this
        return to_json(self)


class _Object(dict[Any, Any]):
    def __str__(self) -> str:
        return to_json(self)


class _Bracketed(str):
    """Text that looks like a list or an object. A template that takes it for one would get its letters."""

    column: str

    def __iter__(self) -> NoReturn:
        raise ValueError(
            f"the column {self.column!r} holds text, {reprlib.repr(str(self))}, and not a list or an object. If it is "
            "JSON, read it with the filter `fromjson`. From pandas, write the column with json.dumps"
        )

    def __getitem__(self, key: Any) -> str:
        return super().__getitem__(key) if isinstance(key, slice) else self.__iter__()


def _wrapped(value: Any, column: str) -> Any:
    """A cell as the template sees it: its lists and objects print as JSON, and its text cannot pass for one."""
    if isinstance(value, str) and _BRACKETED.fullmatch(value):
        value = _Bracketed(value)
        value.column = column
    elif isinstance(value, list):
        value = _List(_wrapped(item, column) for item in value)
    elif isinstance(value, dict):
        value = _Object({key: _wrapped(item, column) for key, item in value.items()})
    return value


def _text(value: Any) -> str:
    """What the template prints for a value: text as it is, and a list or an object as JSON."""
    if isinstance(_not_null(value), bytes):
        return value.decode()
    return to_json(value) if isinstance(value, Iterable) and not isinstance(value, str) else str(value)


def to_json(value: Any, indent: int | None = None) -> str:
    """As in chat templates. Jinja's own filter escapes the text for HTML."""
    return json.dumps(value, ensure_ascii=False, indent=indent, default=_for_json)


def _for_json(value: Any) -> Any:
    if isinstance(value, Decimal):
        return float(value)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, bytes) else _text(value)


def from_json(value: Any) -> Any:
    """Parses JSON text. Any other value is returned as it is, so that one template serves every format."""
    if not isinstance(value, str):
        return value
    column = value.column if isinstance(value, _Bracketed) else reprlib.repr(value)
    return _wrapped(read_json(column, value), column)


def _length(value: Any) -> int:
    """Refuses to count the letters of text that looks like a list."""
    return len(list(value) if isinstance(value, _Bracketed) and value.lstrip().startswith("[") else value)


_FILTERS = {"tojson": to_json, "fromjson": from_json, "length": _length, "count": _length}
compiled = lru_cache(16)(Template)
