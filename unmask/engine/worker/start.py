"""Starts a model: chooses its kernels, checks that it can run, and makes its runner and scheduler."""

from dataclasses import replace

import torch

from unmask.config.engine import EngineConfig
from unmask.engine.worker.kernel_check import check_at_real_shapes
from unmask.engine.worker.memory_check import require_room
from unmask.engine.worker.parallel import ParallelRunner
from unmask.engine.worker.runner import Runner
from unmask.engine.worker.warm_up import make_ready
from unmask.errors import ParameterError
from unmask.kernels.check import require_sound
from unmask.kernels.interface import Kernels
from unmask.kernels.select import select_kernels
from unmask.models.loading.build import load_model
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.layouts import declared_layout
from unmask.scheduler.page_manager import PageManager
from unmask.scheduler.scheduler import Scheduler


def kernels_for(config: EngineConfig, folder: ModelFolder) -> Kernels:
    """Chooses the backend. By default, FP8 weights get FP8 activations if the hardware can multiply those."""
    kernels, quantize = select_kernels(config.device, config.dtype, config.backend), config.quantize_activations
    if quantize is None and kernels.multiplies_fp8:
        layout = declared_layout(folder)  # A quantized checkpoint says so itself, whatever `quantization` is.
        quantize = layout.fp8_activations if layout else config.quantization in ("fp8", "fp8_block")
    return kernels.configure(bool(quantize), config.kv_cache_dtype)


def start_runner(config: EngineConfig, folder: ModelFolder, kernels: Kernels, banned: int) -> Runner:
    """Checks, loads and warms up the model. `banned` is the token that the head never proposes."""
    size, device = config.tensor_parallel_size, kernels.device
    if device.type == "cuda" and device.index + size > torch.cuda.device_count():
        message = f"tensor_parallel_size={size} needs that many GPUs, from {device} on"
        raise ParameterError("tensor_parallel_size", message)
    require_room(folder, kernels, config)
    _require_sound_kernels(folder, kernels, config)
    if size > 1:
        return ParallelRunner(folder, kernels, config, banned)
    runner = Runner(load_model(folder, kernels, config), config, banned)
    make_ready(runner, config)
    return runner


def _require_sound_kernels(folder: ModelFolder, kernels: Kernels, config: EngineConfig) -> None:
    """Refuses faulty kernels. Triton's code depends on the shapes, so it is checked at the model's own."""
    if kernels.name == "triton" and kernels.device.type == "cuda":
        from unmask.engine.worker.first_start import compile_and_check_once  # triton is for Linux only

        compile_and_check_once(folder, kernels, config)  # type: ignore[arg-type]
    elif kernels.name == "triton" and kernels.device.type == "cpu":  # the interpreter takes seconds for a few rows
        check_at_real_shapes(folder, kernels, replace(config, max_num_batched_tokens=3, max_num_seqs=1), 3)
    elif kernels.name == "cpu":
        require_sound(kernels)


def new_scheduler(config: EngineConfig, runner: Runner) -> Scheduler:
    sliding = runner.model.sliding_window, runner.num_sliding_pages
    pool = PageManager(runner.num_pages, config.page_size, config.enable_prefix_caching, *sliding)
    return Scheduler(pool, runner.max_requests, runner.max_rows)
