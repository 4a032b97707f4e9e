"""The families that this process was given by a call. It imports no torch, since an engine's config carries them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unmask.models.base import Family

REGISTERED: dict[tuple[str, tuple[str, ...]], "Family"] = {}  # by model type and architectures
