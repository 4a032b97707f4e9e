"""The model families and commit rules that this process knows. An engine's config carries them to other processes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unmask.models.base import Family


@dataclass(frozen=True)
class CommitRule:
    accept: Callable[[Any, Any], Any] | None  # None if a sampler mixin decides in its place
    reads: frozenset[str]  # the settings of the "commit" stage that have an effect under it

    @property
    def counts_own_steps(self) -> bool:
        """Whether `steps` means something other than a quota under this rule."""
        return "steps" in self.reads and "min_tokens_per_step" not in self.reads


REGISTERED: dict[tuple[str, tuple[str, ...]], "Family"] = {}  # by model type and architectures
USER_RULES: dict[str, CommitRule] = {}


def commit_rules() -> dict[str, CommitRule]:
    """Every commit rule by name, the built-in ones first."""
    from unmask.sampler.rules import BUILT_IN  # it imports NumPy, which `--help` does without

    return BUILT_IN | USER_RULES
