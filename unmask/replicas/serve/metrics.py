"""Joins the replicas' metrics into those of one server."""

from collections.abc import Callable, Iterable, Iterator
from statistics import fmean

from prometheus_client.core import Metric

# A gateway reads one series of each of these, and takes it for the whole server.
LOAD: dict[str, Callable[[list[float]], float]] = {
    "vllm:num_requests_running": sum,
    "vllm:num_requests_waiting": sum,
    "vllm:kv_cache_usage_perc": fmean,
}
POOL = "vllm:cache_config_info"


def joined(families: Iterable[Metric]) -> Iterator[Metric]:
    """Counters stay one series a replica, since their sum would fall when one is replaced."""
    merged: dict[str, Metric] = {}
    for family in families:
        merged.setdefault(family.name, Metric(family.name, family.documentation, family.type)).samples += family.samples
    for name, family in merged.items():
        samples = family.samples
        if name in LOAD:
            each = Metric(name.replace("vllm:", "unmask:replica_"), family.documentation, family.type)
            each.samples = [sample._replace(name=each.name) for sample in samples]
            yield each
            labels = {"model_name": samples[0].labels["model_name"]}
            family.samples = [samples[0]._replace(labels=labels, value=LOAD[name]([s.value for s in samples]))]
        elif name == POOL:
            pages = sum(int(sample.labels["num_gpu_blocks"]) for sample in samples)
            labels = {"block_size": samples[0].labels["block_size"], "num_gpu_blocks": str(pages)}
            family.samples = [samples[0]._replace(labels=labels)]
        yield family
