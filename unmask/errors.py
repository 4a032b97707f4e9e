"""The errors that callers handle. Those that input causes are `ValueError`s, and none leaves the engine unusable."""

from importlib.util import find_spec


class ParameterError(ValueError):
    """An argument is out of range, or the model cannot honour it. `param` is its name."""

    def __init__(self, param: str, message: str) -> None:
        super().__init__(param, message)
        self.param = param

    def __str__(self) -> str:
        return str(self.args[1])


class ContextLengthError(ParameterError):
    """A request does not fit the context or the KV pool."""


class ModelError(ValueError):
    """A model cannot be found, is not supported, is damaged, or does not fit in memory."""


class MissingExtraError(ValueError):
    """A feature needs packages that are not installed."""


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MissingExtraError(
            f"this needs {' and '.join(missing)}, from the {extra!r} extra: in the checkout, pip install '.[{extra}]'"
        )


class GenerationError(RuntimeError):
    """A request failed while it ran, in a call that has no partial result to return."""
