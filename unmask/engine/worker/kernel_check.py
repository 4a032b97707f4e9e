"""Checks a backend's kernels against the reference at a model's own shapes, before any of its weights is read."""

import numpy as np
import torch
from torch import Tensor

from unmask.config.engine import EngineConfig
from unmask.engine.worker.graphs import forward_buckets
from unmask.engine.worker.head import chunk_rows
from unmask.engine.worker.kv_pools import KVBudget
from unmask.engine.worker.packing import unpack
from unmask.kernels.check import require_sound_at_vocabulary
from unmask.kernels.interface import AttentionBatch, Kernels, SamplingMetadata
from unmask.kernels.lockstep import Lockstep
from unmask.kernels.reference import PlainWeight
from unmask.models.base import SideInputs
from unmask.models.loading.build import build_unread
from unmask.models.loading.folder import ModelFolder

CONTEXT = 2048  # past a sliding window, and long enough for attention to split its keys
FEW_ROWS = 32  # Up to so many rows, every table of tiles writes the logits, which cost little beside reading the head.


@torch.inference_mode()
def check_at_real_shapes(
    folder: ModelFolder, kernels: Kernels, config: EngineConfig, min_rows: int = 1, lockstep: Lockstep | None = None
) -> None:
    """Runs the model on random weights, at each power of two of rows. Raises at the first kernel that disagrees."""
    lockstep, device = lockstep or Lockstep(kernels), kernels.device
    model, _ = build_unread(folder, lockstep.kernels, config)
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
    """Random inputs for a padded step. All requests share one page table, and each row sees some of its first slots."""
    random, table, row = np.random.default_rng(0), np.arange(pages)[::-1], np.arange(rows)
    ids, positions = random.integers(vocab_size, size=rows), random.integers(seen // 2, seen, size=rows)
    slots = table[row // page_size] * page_size + row % page_size
    row_starts = [*(np.arange(requests + 1) * rows // requests), rows]
    fields = ids, row % 3, positions, positions + 1, positions, slots, slots, row_starts, [0] * (requests + 1)
    buffer, tables = (torch.tensor(np.concatenate(part), device=device).int() for part in (fields, [table]))
    return unpack(buffer, rows, requests + 1, tables[None])
