"""The flags that say how many replicas run, and where. `--help` imports this, so it does not import Ray."""

from dataclasses import dataclass

from unmask.config.options import option, validate
from unmask.errors import ParameterError


@dataclass(frozen=True, kw_only=True)
class Placement:
    replicas: int | None = option(None, "Run this many engines on Ray.", low=1, high=4096)
    ray_address: str | None = option(None, "Join this cluster; by default Ray starts here.")
    cpus_per_replica: int | None = option(None, "By default an equal share, or one for each GPU.", low=1)

    def __post_init__(self) -> None:
        validate(self)
        if self.cpus_per_replica and not self.count:
            raise ParameterError("cpus_per_replica", "--cpus-per-replica needs --replicas")

    @property
    def count(self) -> int:
        """The number of replicas. With 0, the engine runs in the command's own process, without Ray."""
        return self.replicas or int(self.ray_address is not None)
