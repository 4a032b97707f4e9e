"""Offline jobs: a file of prompts in, a file of answers out."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    """Imports `Generate` when it is first used, since `unmask --help` imports this package and does without Arrow."""
    if name != "Generate":
        raise AttributeError(name)
    return import_module("unmask.batch.ray_data").Generate
