"""The tiny checkpoints of the masked families, and a raw forward through a model."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from tests.support import DATA, edited_copy, tiny_llm
from unmask import EngineConfig
from unmask.kernels.interface import AttentionBatch
from unmask.kernels.select import select_kernels
from unmask.models.base import SideInputs
from unmask.models.loading.build import load_model
from unmask.models.loading.folder import ModelFolder

OWN_DECODERS = {"llada2_2", "nemotron"}  # tests/decoders/test_methods.py checks these
# Every checkpoint in tests/data that comes with its authors' outputs.
FOLDERS = sorted({file.parent.name for file in DATA.glob("*/first_step.safetensors")} - OWN_DECODERS)
MASKED = [*FOLDERS, "a2d_mdlm"]


def drop_biases(weights):
    for name in [name for name in weights if name.endswith(".bias")]:
        del weights[name]


# The families that borrow another's weights: its folder, the changes to its config, and those to its tensors.
BORROWED = {
    "dmax": ("llada2", {"unmask_variant": "dmax"}, None),
    "dream_reasoner": ("sdar", {"model_type": "Dream", "architectures": ["DreamForCausalLM"]}, None),
    "idlm": ("sdar", {"use_regular_causal": True, "block_size": 3}, None),
    "stable_diffcoder": (
        "fast_dllm_v2",
        {"model_type": "llama", "architectures": ["StableDiffcoderForCausalLM"], "mask_token_id": 311},
        drop_biases,
    ),
}
COPIES = TemporaryDirectory()


@cache
def folder_of(family):
    if family not in BORROWED:
        return DATA / family
    source, config, tensors = BORROWED[family]
    return edited_copy(DATA / source, Path(COPIES.name) / family, config, tensors)


@cache
def llm_of(family):
    """One engine per family, for the tests that leave it as they found it."""
    if family == "a2d_mdlm":
        return tiny_llm(DATA / "a2d_bd3lm", variant="mdlm", num_pages=512)
    return tiny_llm(folder_of(family), num_pages=512)


def model_of(path, kernels=("cpu", "float32", "cpu"), shard=None, adapter=None, draft_adapter=None, **options):
    """The network alone, with no engine around it."""
    folder = replace(ModelFolder.find(str(path)), adapter=adapter, draft_adapter=draft_adapter)
    return load_model(folder, select_kernels(*kernels), EngineConfig(max_model_len=128, **options), shard)


@torch.inference_mode()
def raw_logits(model, ids, visible=None, modes=None):
    """One uncached forward. `visible` is [row, column], and each row sees a prefix; by default the whole."""
    length, device = len(ids), model.kernels.device

    def ints(values):
        return torch.as_tensor(values).to(device, torch.int32)

    rows, pages = ints(range(length)), -(-length // 16)
    hi = ints([length] * length if visible is None else visible.sum(1))
    batch = AttentionBatch(rows, rows, hi, rows, ints([0, length]), ints([0]), ints(range(pages)))
    side = None if modes is None else SideInputs(ints(modes), torch.zeros(length, model.hidden_size, device=device))
    hidden = model.run(ints(ids), batch, [model.kernels.new_kv_cache(pages, 16, *s) for s in model.kv_shapes], side)
    logits = torch.empty(length, model.vocab_size, device=device)
    model.logits(hidden, logits)
    return logits


def random_prompt(length, seed=0):
    return torch.randint(0, 300, (length,), generator=torch.Generator().manual_seed(1000 * seed + length)).tolist()
