"""The built-in logits processors, which change logits before a token is picked.

A new sampling option is a field of `SamplingParams`, and a `LogitsProcessor` in any file of this folder.
"""

import pkgutil
from collections.abc import Sequence
from importlib import import_module
from inspect import getmembers, isclass

from unmask.sampler.processors.base import USERS_ORDER, LogitsProcessor


def all_processors(users: Sequence[type]) -> list[type]:
    """The public processors of this folder by their `order`, with the users' own among them."""
    modules = [
        import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__) if file.name != "base"
    ]
    found = [
        kind
        for module in modules
        for name, kind in getmembers(module, isclass)
        if issubclass(kind, LogitsProcessor) and kind.__module__ == module.__name__ and not name.startswith("_")
    ]
    found.sort(key=lambda kind: kind.order)
    first = sum(kind.order <= USERS_ORDER for kind in found)
    return [*found[:first], *users, *found[first:]]
