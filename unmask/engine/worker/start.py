"""Starts a model's runner, and a scheduler for the pages that it holds."""

from dataclasses import replace

import torch

from unmask.config.engine import EngineConfig
from unmask.engine.worker.kernel_check import require_sound_kernels
from unmask.engine.worker.memory_check import require_room
from unmask.engine.worker.parallel import ParallelRunner
from unmask.engine.worker.runner import Runner
from unmask.engine.worker.warm_up import make_ready
from unmask.errors import ParameterError
from unmask.kernels.interface import Kernels
from unmask.models.loading.build import LoadOptions, find_adapters, load_model
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Shard
from unmask.scheduler.page_manager import PageManager
from unmask.scheduler.scheduler import Scheduler


def start_runner(config: EngineConfig, folder: ModelFolder, kernels: Kernels, banned: int) -> Runner:
    """`banned` is the token that the head never proposes."""
    size, device = config.tensor_parallel_size, kernels.device
    if device.type == "cuda" and device.index + size > torch.cuda.device_count():
        message = f"tensor_parallel_size={size} needs that many GPUs, from {device} on"
        raise ParameterError("tensor_parallel_size", message)
    options = load_options(config, folder)
    first_shard = replace(options, shard=Shard(0, size))
    require_room(folder, kernels, first_shard, config)
    require_sound_kernels(folder, kernels, first_shard, config)
    if size > 1:
        return ParallelRunner(folder, kernels, options, config, banned)
    runner = Runner(load_model(folder, kernels, options), config, banned)
    make_ready(runner, config)
    return runner


def load_options(config: EngineConfig, folder: ModelFolder) -> LoadOptions:
    adapter, draft_adapter = find_adapters(folder, config.adapter, config.draft_adapter)
    dummy = config.load_format == "dummy"
    return LoadOptions(
        dummy,
        config.quantization,
        config.max_model_len,
        adapter=adapter,
        draft_adapter=draft_adapter,
        variant=config.variant,
    )


def new_scheduler(config: EngineConfig, runner: Runner) -> Scheduler:
    sliding = runner.model.sliding_window, runner.num_sliding_pages
    pool = PageManager(runner.num_pages, config.page_size, config.enable_prefix_caching, *sliding)
    return Scheduler(pool, runner.max_requests, runner.max_rows)
