"""Refuses a model that cannot fit before any weight is read, and says what would."""

import gc
from contextlib import suppress
from dataclasses import replace
from math import ceil
from typing import NamedTuple

import torch

from unmask.config.engine import EngineConfig
from unmask.engine.worker.head import chunk_rows
from unmask.engine.worker.kv_pools import KVBudget
from unmask.errors import ModelError, ParameterError
from unmask.kernels.interface import Kernels
from unmask.kernels.memory import free_memory
from unmask.models.loading.build import outline
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.layouts import declared_layout

# These two estimates are low, so that nothing that fits is refused. A GPU later measures the true peak.
HIDDEN_STATES_A_ROW = 8
LOGITS_CHUNKS = 3  # the logits, their copy from before the processors, and what sampling makes of them
# What is offered as a cure has to work, so it must leave room for a high estimate of a step, and for a real request.
STEP_MARGIN, REQUEST_TOKENS = 2.5, 4096


class Needs(NamedTuple):
    """The bytes that an engine takes on one device."""

    weights: int
    step: int
    kv: int  # the least with which it can run
    request_kv: int  # with room for a real request


def weigh(folder: ModelFolder, kernels: Kernels, config: EngineConfig) -> Needs:
    """Works out the memory from an outline of the model, which also checks the name and shape of every tensor."""
    model, load = outline(folder, config, kernels)
    budget = KVBudget(model, config, kernels.device.type)
    activations = budget.max_rows * HIDDEN_STATES_A_ROW * model.hidden_size * kernels.dtype.itemsize
    logits = LOGITS_CHUNKS * chunk_rows(model.vocab_size, kernels.device) * model.vocab_size * 4
    step = activations + logits if kernels.device.type == "cuda" else 0  # a CPU takes it only when a step needs it
    pages = 1, ceil(min(model.context, REQUEST_TOKENS) / config.page_size)
    return Needs(load.nbytes, step, *(budget.nbytes(budget.fixed(config.num_pages or count)) for count in pages))


def require_room(folder: ModelFolder, kernels: Kernels, config: EngineConfig) -> None:
    if kernels.device.type == "cuda":  # a dropped engine's memory counts as free only after both
        gc.collect()
        torch.cuda.empty_cache()
    needs, free = weigh(folder, kernels, config), _free(kernels, config)
    if needs.weights + needs.step + needs.kv <= free:
        return
    cures = ", or with ".join(_cures(folder, kernels, config, needs))
    advice = f"{kernels.device} has {free / 1e9:.1f} GB free. " + (
        f"It would fit with {cures}" if cures else "No one option is sure to make it fit"
    )
    if config.num_pages and needs.weights + needs.step < free:
        message = f"num_pages={config.num_pages} needs {needs.kv / 1e9:.1f} GB beside the model, and {advice}"
        raise ParameterError("num_pages", message)
    step = f" and {needs.step / 1e9:.1f} GB for a step" if needs.step else ""
    raise ModelError(f"{folder.name} needs {needs.weights / 1e9:.1f} GB for its weights{step}, and {advice}")


def _free(kernels: Kernels, config: EngineConfig) -> int:
    return free_memory(kernels.device, 1.0 if config.num_pages else config.gpu_memory_utilization)


def _cures(folder: ModelFolder, kernels: Kernels, config: EngineConfig, needs: Needs) -> list[str]:
    """For each option, the mildest value with which the model fits, if there is one."""
    on_gpu, free = kernels.device.type == "cuda", _free(kernels, config)
    candidates: dict[str, list[object]] = {
        "max_model_len": [2**20, 2**17, 2**15, 2**13],
        "max_num_batched_tokens": [8192, 4096, 2048] * on_gpu,
        "gpu_memory_utilization": [0.95, 0.98] * on_gpu,
        "quantization": [] if declared_layout(folder) else ["fp8" if on_gpu else "int8", "nvfp4"],
        "tensor_parallel_size": [size for size in (2, 4, 8) if on_gpu and size > config.tensor_parallel_size],
    }
    if config.num_pages and (spare := free - needs.weights - STEP_MARGIN * needs.step) > 0:
        # Sliding pages stop growing with the pool, so a smaller pool's pages may cost more each.
        fitting = config.num_pages * spare / needs.kv
        candidates = {"num_pages": [ceil(fitting * 0.9 / 2**n) for n in range(8)]} | candidates
    cures = []
    for name, values in candidates.items():
        for value in values:
            other = replace(config, **{name: value})  # type: ignore[arg-type]
            with suppress(ModelError, ParameterError):  # The model cannot be split or quantized so, or is shorter.
                then = weigh(folder, kernels, other)
                if then.weights + STEP_MARGIN * then.step + then.request_kv <= _free(kernels, other):
                    cures.append(f"{name}={value!r}")
                    break
    return cures
