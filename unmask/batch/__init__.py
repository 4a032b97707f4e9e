"""Offline jobs: a file of prompts in, a file of answers out."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unmask.replicas.dataset import Generate

__all__ = ["Generate"]


def __getattr__(name: str) -> type:
    """`Generate` is built on this package, so it is imported only when it is asked for."""
    if name != "Generate":
        raise AttributeError(f"module 'unmask.batch' has no attribute {name!r}")
    from unmask.replicas.dataset import Generate

    return Generate
