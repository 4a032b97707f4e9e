"""How a scheme says which of a request's settings it cannot honour."""

from collections.abc import Collection
from typing import NamedTuple

from unmask.config.sampling import settings_in

DECODING = settings_in("decoder", "commit")  # a scheme has only those of these that it names


class Lack(NamedTuple):
    """Settings that would have no effect."""

    names: Collection[str]
    reason: str
    because: tuple[str, ...] = ()  # the other settings whose values make it so

    def without(self, name: str) -> "Lack":
        """The same for the other names, for a scheme that has a setting which its base class lacks."""
        return self._replace(names=[each for each in self.names if each != name])
