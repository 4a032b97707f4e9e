"""Where replicas of an engine run, and what each asks of Ray."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from unmask.config.engine import EngineConfig
from unmask.config.options import option, validate
from unmask.errors import MissingExtraError, ModelError, ParameterError
from unmask.replicas import cluster

logger = logging.getLogger(__name__)

REFUSALS = (ParameterError, ModelError, MissingExtraError, OSError)  # a replica's errors that need no traceback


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


@contextmanager
def place(config: EngineConfig, placement: Placement) -> Iterator[tuple[int, int]]:
    """Connects to Ray for the block, and yields how many CPUs and GPUs each replica gets."""
    if config.device.startswith("cuda:"):
        raise ParameterError("device", "Ray gives each replica its GPU; choose among them with CUDA_VISIBLE_DEVICES")
    with cluster.connect(placement.ray_address, placement.count * (placement.cpus_per_replica or 1)):
        import ray

        total, count = ray.cluster_resources(), placement.count
        gpus = config.tensor_parallel_size * (config.device == "cuda" or (config.device == "auto" and "GPU" in total))
        nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        # The most CPUs that each replica can have if all are to fit. A replica cannot span machines.
        fitting = (each for each in range(max(nodes), 0, -1) if sum(node // each for node in nodes) >= count)
        cpus = placement.cpus_per_replica or gpus or next(fitting, 1)
        for kind, each in (("GPU", gpus), ("CPU", cpus)):
            if (needed := each * count) > (there := total.get(kind, 0)):
                shortage = f"--replicas {count} needs {needed} {kind}s, and Ray has {there:g}"
                if placement.ray_address is None:
                    raise ParameterError("replicas", shortage)
                logger.warning("%s; waiting for the cluster to grow", shortage)
        yield cpus, gpus
