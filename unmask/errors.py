"""The errors that callers handle. Those that input causes are `ValueError`s, and none leaves the engine unusable."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


class ParameterError(ValueError):
    """An argument is out of range, or the model cannot honour it. `param` is its name."""

    def __init__(self, param: str, message: str, because: Sequence[str] = ()) -> None:
        super().__init__(param, message)
        self.param = param
        self.because = because  # the other settings without which the argument might be accepted

    def __str__(self) -> str:
        return str(self.args[1])


class ContextLengthError(ParameterError):
    """A request does not fit the context or the KV pool."""


def for_each_prompt(prepare: Callable[[T], R], prompts: Sequence[T]) -> list[R]:
    """Prepares each prompt. If there are several, an error says which one it is about."""
    prepared = []
    for number, prompt in enumerate(prompts, 1):
        try:
            prepared.append(prepare(prompt))
        except ParameterError as error:
            if len(prompts) == 1:
                raise
            raise type(error)(error.param, f"prompt {number} of {len(prompts)}: {error}") from None
    return prepared


class ModelError(ValueError):
    """A model cannot be found, is not supported, is damaged, or does not fit in memory."""


class MissingExtraError(ValueError):
    """A feature needs packages that are not installed."""


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MissingExtraError(
            f"this needs {' and '.join(missing)}, from the {extra!r} extra: in the checkout, pip install '.[{extra}]'"
        )


class EngineDeadError(RuntimeError):
    """The engine has failed or has been closed, and takes no more requests."""


class EngineSleepingError(RuntimeError):
    """The engine takes no requests until it has been woken, and has values for all its weights."""


class GenerationError(RuntimeError):
    """A request failed while it ran, in a call that has no partial result to return."""
