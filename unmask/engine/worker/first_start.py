"""A model's first start on a GPU: compiles the kernels, checks them, and remembers on disk that they passed.

To see what a model will launch, its warm-up is rehearsed on the meta device, where tensors have shapes and no values.
"""

import gc
import json
import logging
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
import triton
import xxhash
from rich.console import Console

from unmask.config.engine import EngineConfig
from unmask.engine.worker.kernel_check import check_at_real_shapes
from unmask.engine.worker.kv_pools import KVBudget, PoolSizes
from unmask.engine.worker.runner import Runner
from unmask.engine.worker.warm_up import profile_run, warm_up
from unmask.kernels.check import launch_at_vocabulary
from unmask.kernels.triton import TritonKernels
from unmask.kernels.triton.tables import cache_folder, source_digest
from unmask.models.loading.build import build_unread, outline
from unmask.models.loading.folder import ModelFolder

logger = logging.getLogger(__name__)

VERSION = 1  # of the records' format
MAPPED_FILES = Path("/proc/self/maps")
COMPILER_VARIABLES = "TRITON_", "LLVM_", "DISABLE_", "PTXAS_", "CUBLAS", "NVIDIA_TF32"  # prefixes of their names


def compile_and_check_once(folder: ModelFolder, kernels: TritonKernels, config: EngineConfig) -> None:
    """Does nothing if an earlier start passed the same check, which also left the binaries in Triton's cache.

    A check that passes leaves a file with all the facts that its verdict rests on. Other content counts as no file.
    """
    facts = {"version": VERSION} | _machine(kernels) | _workload(folder, kernels, config)
    content = json.dumps(facts, indent=1, default=str).encode()
    path = cache_folder() / "checks" / f"{xxhash.xxh3_128_hexdigest(content)}.json"
    with suppress(OSError):
        if path.read_bytes() == content:
            return
    compile_ahead(folder, kernels, config)
    check_at_real_shapes(folder, kernels, config)
    with suppress(OSError):  # Where the cache cannot be written, every start repeats the check.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    gc.collect()
    torch.cuda.empty_cache()


def compile_ahead(folder: ModelFolder, kernels: TritonKernels, config: EngineConfig) -> None:
    """Compiles every kernel variant that the engine will launch, on several threads."""
    Console(stderr=True).print("Compiling and checking the GPU kernels. Later starts skip this.")
    twin = kernels.on_meta()
    with kernels.launch.ahead() as twin.launch:
        try:
            rehearse(folder, twin, config)
        except Exception:  # a model may need values. Any real fault comes again in the real warm-up
            logger.info("The model does not run without values, so some kernels compile one by one", exc_info=True)


def rehearse(folder: ModelFolder, kernels: TritonKernels, config: EngineConfig) -> None:
    """Builds one rank's runner with `kernels`, which are on the meta device, and launches all that it can."""
    model, _ = build_unread(folder, kernels, config)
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


def _machine(kernels: TritonKernels) -> dict[str, object]:
    variables = sorted(item for item in os.environ.items() if item[0].startswith(COMPILER_VARIABLES))
    return {
        "chip and tuned tiles": repr(kernels.launch.target),
        # The name of the driver's library holds its version, which PyTorch does not tell.
        "driver": sorted(set(re.findall(r"/\S*/libcuda\.so\S*", MAPPED_FILES.read_text(errors="replace")))),
        "torch": [torch.__version__, torch.version.cuda, torch.backends.cuda.matmul.fp32_precision],
        "triton": triton.__version__,
        "variables": xxhash.xxh3_64_hexdigest(ascii(variables).encode()),  # hashed, since one might hold a secret
        "source": source_digest(Path(__file__).parents[2]),  # the models and the check itself bear on the verdict too
    }


def _workload(folder: ModelFolder, kernels: TritonKernels, config: EngineConfig) -> dict[str, object]:
    """The shapes, types and limits at which the kernels will run. Only building the model tells its weights'."""
    model, load = outline(folder, config, kernels)
    budget = KVBudget(model, config, kernels.device.type)
    return {
        "backend": {name: value for name, value in vars(kernels).items() if name not in ("device", "launch")},
        "config": xxhash.xxh3_64_hexdigest(json.dumps(folder.config, sort_keys=True).encode()),
        "weights": sorted({f"{each.shape} {each.storage}" for each in load.weights}),
        "kv": sorted(set(zip(model.kv_shapes, model.kv_windows, strict=True))),
        "limits": [budget.max_rows, budget.max_requests, model.context, config.page_size],
    }
