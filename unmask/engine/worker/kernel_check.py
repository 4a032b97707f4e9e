"""Compiles a backend's kernels and checks them against the reference, before any of the model's weights is read.

To see what a model will launch, its warm-up is rehearsed on the meta device, where tensors have shapes and no values.
"""

import gc
import logging
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from rich.console import Console
from torch import Tensor

from unmask.config.engine import EngineConfig
from unmask.engine.worker.graphs import forward_buckets
from unmask.engine.worker.head import chunk_rows
from unmask.engine.worker.kv_pools import KVBudget, PoolSizes
from unmask.engine.worker.packing import unpack
from unmask.engine.worker.runner import Runner
from unmask.engine.worker.warm_up import profile_run, warm_up
from unmask.kernels.check import launch_at_vocabulary, require_sound, require_sound_at_vocabulary
from unmask.kernels.interface import AttentionBatch, Kernels, SamplingMetadata
from unmask.kernels.lockstep import Lockstep
from unmask.kernels.reference import PlainWeight
from unmask.models.base import SideInputs
from unmask.models.loading.build import LoadOptions, build_unread
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Shard

if TYPE_CHECKING:
    from unmask.kernels.triton import TritonKernels

CONTEXT = 2048  # past a sliding window, and long enough for attention to split its keys
FEW_ROWS = 32  # whose logits cost nothing beside reading the head, so that no table samples without them
logger = logging.getLogger(__name__)


def require_sound_kernels(folder: ModelFolder, kernels: Kernels, options: LoadOptions, config: EngineConfig) -> None:
    """Triton compiles other code for other shapes. The CPU kernels do not, so small cases serve for them."""
    if kernels.name == "triton" and kernels.device.type == "cuda":
        compile_and_check_once(folder, cast("TritonKernels", kernels), options, config)
    elif kernels.name == "triton" and kernels.device.type == "cpu":  # the interpreter takes seconds for a few rows
        check_at_real_shapes(folder, kernels, options, replace(config, max_num_batched_tokens=3, max_num_seqs=1), 3)
    elif kernels.name == "cpu":
        require_sound(kernels)


def compile_and_check_once(
    folder: ModelFolder, kernels: "TritonKernels", options: LoadOptions, config: EngineConfig
) -> None:
    """Does nothing if an earlier start passed the same check, which also left the binaries in Triton's cache."""
    from unmask.engine.worker.passed_checks import CheckRecord  # it imports triton, which is for Linux only

    record = CheckRecord(folder, kernels, options, config)
    if not record.passed:
        compile_ahead(folder, kernels, options, config)
        check_at_real_shapes(folder, kernels, options, config)
        record.write()
        gc.collect()
        torch.cuda.empty_cache()


@torch.inference_mode()
def check_at_real_shapes(
    folder: ModelFolder,
    kernels: Kernels,
    options: LoadOptions,
    config: EngineConfig,
    min_rows: int = 1,
    lockstep: Lockstep | None = None,
) -> None:
    """Runs the model on random weights, at each power of two of rows. Raises at the first kernel that disagrees."""
    lockstep, device = lockstep or Lockstep(kernels), kernels.device
    alone = Shard(options.shard.rank, options.shard.size)  # a shard's shapes, with no sum over the ranks
    model, _ = build_unread(folder, lockstep.kernels, replace(options, shard=alone))
    budget, page_size = KVBudget(model, config, device.type), config.page_size
    max_rows, pages = budget.max_rows, -(-budget.max_rows // page_size)
    kinds = zip(model.kv_windows, model.kv_shapes, strict=True)
    caches = [lockstep.new_kv_cache(window, pages, page_size, *shape) for window, shape in kinds]
    generator, previous = torch.Generator(device).manual_seed(0), 0
    for rows, requests in forward_buckets(max_rows, budget.max_requests):  # the first writes every slot
        if rows != max_rows and (rows.bit_count() > 1 or rows < min_rows):
            continue
        if rows != previous:
            lockstep.forget_results()
        seen, previous = min(CONTEXT, model.context, max_rows), rows
        ids, modes, batch = _inputs(rows, requests, seen, pages, page_size, model.vocab_size, device)
        vectors = torch.randn(rows, model.hidden_size, generator=generator, device=device).to(kernels.dtype)
        hidden = model.run(ids, batch, caches, SideInputs(modes, vectors) if model.takes_side_inputs else None)
        logits = hidden.new_zeros(min(rows, chunk_rows(model.vocab_size, device)), model.vocab_size).float()
        model.logits(hidden[: len(logits)], logits)
        if model.conditions_itself:
            model.expected_embedding(logits.softmax(-1))
        if kernels.name == "triton" and isinstance(model.head, PlainWeight) and len(logits) > FEW_ROWS:
            ones = logits.new_ones(len(logits))
            sampling = SamplingMetadata(ones, -ones, None, 0, model.soft_cap)
            lockstep.kernels.sample_hidden(hidden[: len(logits)], model.head, logits, sampling, model.conditions_itself)
    require_sound_at_vocabulary(kernels, model.vocab_size, model.soft_cap)


def _inputs(
    rows: int, requests: int, seen: int, pages: int, page_size: int, vocab_size: int, device: torch.device
) -> tuple[Tensor, Tensor, AttentionBatch]:
    """Laid out as a padded step is. All requests have one page table, and each row sees some of its first slots."""
    random, table, row = np.random.default_rng(0), np.arange(pages)[::-1], np.arange(rows)
    ids, positions = random.integers(vocab_size, size=rows), random.integers(seen // 2, seen, size=rows)
    slots = table[row // page_size] * page_size + row % page_size
    row_starts = [*(np.arange(requests + 1) * rows // requests), rows]
    fields = ids, row % 3, positions, positions + 1, positions, slots, slots, row_starts, [0] * (requests + 1)
    buffer, tables = (torch.tensor(np.concatenate(part), device=device).int() for part in (fields, [table]))
    return unpack(buffer, rows, requests + 1, tables[None])


def compile_ahead(folder: ModelFolder, kernels: "TritonKernels", options: LoadOptions, config: EngineConfig) -> None:
    """Compiles every kernel variant that the engine will launch, on several threads."""
    Console(stderr=True).print("Compiling and checking the GPU kernels. Later starts skip this.")
    twin = kernels.on_meta()
    with kernels.launch.ahead() as twin.launch:
        try:
            rehearse(folder, twin, options, config)
        except Exception:  # a model may need values. Any real fault comes again in the real warm-up
            logger.info("The model does not run without values, so some kernels compile one by one", exc_info=True)


def rehearse(folder: ModelFolder, kernels: "TritonKernels", options: LoadOptions, config: EngineConfig) -> None:
    """Builds one rank's runner with `kernels`, which are on the meta device, and launches all that it can."""
    model, _ = build_unread(folder, kernels, replace(options, shard=Shard(options.shard.rank, options.shard.size)))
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
