"""Makes a runner ready: measures what a step needs, gives the other memory to the KV pool, and records the graphs."""

from collections.abc import Callable
from functools import partial

import torch
from rich.console import Console
from rich.progress import track

from unmask.config.engine import EngineConfig
from unmask.engine.worker.graphs import GRAPH_ROWS, forward_buckets
from unmask.engine.worker.kv_pools import PoolSizes
from unmask.engine.worker.runner import Runner
from unmask.errors import ModelError
from unmask.kernels.memory import free_memory

CPU_POOL_SHARE = 0.25  # of free memory, which a CPU shares with everything else
# The forwards' graphs hold the pool's addresses, so they are recorded after it is sized. This is an allowance for what
# the driver then takes for one layer of one graph.
GRAPH_BYTES_A_LAYER = 2**17


def make_ready(runner: Runner, config: EngineConfig, min_across_ranks: Callable[[int], int] = int) -> None:
    """Gives the runner its KV pool, and warms it up on a GPU. All ranks hold the pool that the smallest can."""
    if runner.device.type == "cuda":
        if runner.kernels.name == "triton":  # the reference reads its metadata on the host
            runner.use_static_buffers(capture=not config.enforce_eager)
        runner.use_pages(PoolSizes(1, 1))
        profile_run(runner)
    runner.use_pages(_pool_sizes(runner, config, min_across_ranks))
    if runner.graphs:
        warm_up(runner)


@torch.inference_mode()
def profile_run(runner: Runner) -> None:
    """Runs the costliest work on padding. PyTorch keeps the memory that it took, so what is then free is the pool's."""
    try:
        if runner.graphs:
            # All graphs share their memory. This one is never replayed: it holds what the largest forward's will need.
            runner.graphs.record("reserve", _all_parts(runner, GRAPH_ROWS))
        _run_padding(runner, runner.max_rows)
        if runner.has_head:
            runner.head.profile_run(runner.hidden)
            if runner.model.vision:
                runner.model.vision.embed(runner.model.vision.largest())
    except torch.OutOfMemoryError as error:
        message = f"a step of {runner.max_rows} rows does not fit beside the weights; lower max_num_batched_tokens"
        raise ModelError(message) from error


@torch.inference_mode()
def warm_up(runner: Runner, show_progress: bool = True) -> None:
    """Records every graph that a step can need, and runs every kernel variant once."""
    graphs = runner.graphs
    assert graphs

    def record_forward(rows: int, requests: int) -> None:
        for key, part in runner.padding_work(rows, requests).items():
            graphs.record(key, part)

    buckets = forward_buckets(runner.max_rows, runner.max_requests)
    work: list[Callable[[], object]] = [
        partial(record_forward, *bucket) for bucket in buckets if bucket[0] <= GRAPH_ROWS
    ]
    # These come last, since a capture gives back the memory that PyTorch keeps for them.
    work += [partial(_run_padding, runner, rows) for rows in dict(buckets) if rows > GRAPH_ROWS]
    if runner.has_head:
        work += runner.head.warm_up_work(runner.hidden, runner.max_rows)
    quiet = not (show_progress and runner.has_head)
    for each in track(work, "Warming up", console=Console(stderr=True), disable=quiet):
        each()


def _all_parts(runner: Runner, rows: int) -> Callable[[], None]:
    """A function that runs a whole forward of padding, on this rank alone and not from a graph."""
    parts = runner.padding_work(*runner.bucket(rows, 1)).values()

    def run() -> None:
        for part in parts:
            part()

    return run


def _run_padding(runner: Runner, rows: int) -> None:
    _all_parts(runner, rows)()


def _pool_sizes(runner: Runner, config: EngineConfig, min_across_ranks: Callable[[int], int]) -> PoolSizes:
    budget, device = runner.budget, runner.device
    if config.num_pages:
        return budget.require(config.num_pages, min_across_ranks(free_memory(device)))
    free = min_across_ranks(free_memory(device, config.gpu_memory_utilization))
    if device.type == "cpu":
        free = int(free * CPU_POOL_SHARE)
    elif runner.graphs and not config.enforce_eager:
        graphs = forward_buckets(min(budget.max_rows, GRAPH_ROWS), budget.max_requests)
        layers = len(runner.model.kv_shapes) + 1  # A second part is a graph of its own.
        free -= len(graphs) * layers * GRAPH_BYTES_A_LAYER
    sizes = budget.filling(max(0, free))
    if sizes.full < 1:
        raise ModelError("no memory is left for KV; raise gpu_memory_utilization or lower max_num_batched_tokens")
    return sizes
