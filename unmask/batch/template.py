"""Makes a prompt of a row's columns. The template is compiled once, and a cell only ever fills a variable."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2
from jinja2.meta import find_undeclared_variables
from jinja2.sandbox import ImmutableSandboxedEnvironment

from unmask.errors import ParameterError

ROW = "row"  # the variable that holds every column, for names such as "first name"


class _Missing(jinja2.StrictUndefined):
    """`{% if hint %}` may ask about an empty cell, and `{{ hint }}` may not print it."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """`choices.values` is the cell's own field, if it has one, and not the method of a dict."""
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)


class Template:
    def __init__(self, text: str) -> None:
        sandbox = _Sandbox(undefined=_Missing, finalize=_not_null, keep_trailing_newline=True)
        sandbox.policies["json.dumps_kwargs"] = {"ensure_ascii": False}
        try:
            self._compiled = sandbox.from_string(text)
        except jinja2.TemplateSyntaxError as error:
            raise ParameterError("template", f"--template has a mistake on line {error.lineno}: {error}") from None
        if not (variables := find_undeclared_variables(sandbox.parse(text))):
            raise ParameterError("template", "--template uses no column. Write one as {{ name }}, or a file as @FILE")
        self.columns = frozenset(variables - {ROW})

    def render(self, cells: Mapping[str, Any]) -> str:
        try:
            return self._compiled.render({ROW: cells, **cells})
        except jinja2.UndefinedError as error:
            raise ParameterError("template", f"the template needs a value that the row lacks: {error}") from None
        except Exception as error:  # noqa: BLE001 - the user's expressions may raise anything
            raise ParameterError("template", f"the template fails on this row: {error}") from None


def _not_null(value: Any) -> Any:
    if value is None:
        raise jinja2.UndefinedError("it would print a null")
    if callable(value) and not isinstance(value, jinja2.Undefined):  # an empty cell named like a method or a built-in
        raise jinja2.UndefinedError("it would print a function")
    return value


compiled = cache(Template)
