"""Where replicas of an engine run, and what each asks of Ray."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from unmask import cluster
from unmask.engine.config import EngineConfig
from unmask.errors import ParameterError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Placement:
    replicas: int = 1
    ray_address: str | None = None
    cpus: int | None = None  # for each replica; by default an equal share

    @classmethod
    def of_flags(cls, replicas: int | None, ray_address: str | None, cpus: int | None) -> "Placement | None":
        """None if they do not ask for Ray."""
        if replicas or ray_address is not None:
            return cls(replicas or 1, ray_address, cpus)
        if cpus:
            raise ParameterError("cpus_per_replica", "--cpus-per-replica needs --replicas")
        return None


@contextmanager
def place(config: EngineConfig, placement: Placement) -> Iterator[tuple[int, int]]:
    """Ray is usable inside the block, which gets the CPUs and GPUs of one replica."""
    if config.device.startswith("cuda:"):
        raise ParameterError("device", "Ray gives each replica its GPU; choose among them with CUDA_VISIBLE_DEVICES")
    with cluster.connect(placement.ray_address, placement.replicas * (placement.cpus or 1)):
        yield _share(config, placement)


def _share(config: EngineConfig, placement: Placement) -> tuple[int, int]:
    """The CPUs and GPUs of one replica."""
    import ray

    total, count = ray.cluster_resources(), placement.replicas
    gpus = config.tensor_parallel_size * (config.device == "cuda" or (config.device == "auto" and "GPU" in total))
    nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    # The most for which all replicas fit: one cannot span machines.
    fitting = (each for each in range(max(nodes), 0, -1) if sum(node // each for node in nodes) >= count)
    cpus = placement.cpus or gpus or next(fitting, 1)
    for kind, each in (("GPU", gpus), ("CPU", cpus)):
        if (needed := each * count) > (there := total.get(kind, 0)):
            shortage = f"--replicas {count} needs {needed} {kind}s, and Ray has {there:g}"
            if placement.ray_address is None:
                raise ParameterError("replicas", shortage)
            logger.warning("%s; waiting for the cluster to grow", shortage)
    return cpus, gpus
