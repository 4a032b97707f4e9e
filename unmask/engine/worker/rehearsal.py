"""Runs a model's warm-up on the meta device, where tensors have shapes and no values, to see what it will launch."""

import logging
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from rich.console import Console

from unmask.config.engine import EngineConfig
from unmask.engine.worker.kv_pools import PoolSizes
from unmask.engine.worker.runner import Runner
from unmask.engine.worker.warm_up import profile_run, warm_up
from unmask.kernels.check import launch_at_vocabulary
from unmask.models.loading.build import LoadOptions, build_unread
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Shard

if TYPE_CHECKING:
    from unmask.kernels.triton import TritonKernels

logger = logging.getLogger(__name__)


def compile_ahead(folder: ModelFolder, kernels: "TritonKernels", options: LoadOptions, config: EngineConfig) -> None:
    """Compiles every kernel variant that the engine will launch, on several threads."""
    Console(stderr=True).print("Compiling and checking the GPU kernels. Later starts skip this.")
    twin = on_meta(kernels)
    with kernels.launch.ahead() as twin.launch:
        try:
            rehearse(folder, twin, options, config)
        except Exception:  # a model may need values. Any real fault comes again in the real warm-up
            logger.info("The model does not run without values, so some kernels compile one by one", exc_info=True)


def rehearse(folder: ModelFolder, kernels: "TritonKernels", options: LoadOptions, config: EngineConfig) -> None:
    """Builds one rank's runner with `kernels`, which are on the meta device, and launches all that it can."""
    model = build_unread(folder, kernels, replace(options, shard=Shard(options.shard.rank, options.shard.size)))
    model.vision = None  # it is transformers' own, which reads values and launches none of our kernels
    runner = Runner(model, replace(config, logits_processors=()), banned=0)  # users' classes are built only once
    runner.use_pages(PoolSizes(1, 1))
    launch_everything(runner)


def launch_everything(runner: Runner) -> None:
    """Makes the launches of a GPU's start: those of the warm-up, the profile run and the sampling kernels' check."""
    runner.use_static_buffers()
    warm_up(runner, show_progress=False)
    profile_run(runner)
    launch_at_vocabulary(runner.kernels, runner.model.vocab_size, runner.model.soft_cap)


def on_meta(kernels: "TritonKernels") -> "TritonKernels":
    """A backend with the same options and tiles, which holds no memory and launches nothing."""
    twin = copy(kernels)
    twin.device = torch.device("meta")
    twin.launch = replace(kernels.launch, device=twin.device)
    return twin
