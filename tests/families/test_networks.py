"""LLaDA2.2's block routing and Nemotron's position scaling give their authors' logits."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.families.support import model_of, random_prompt, raw_logits
from tests.support import DATA, edited_copy
from unmask import ModelError
from unmask.kernels.interface import AttentionBatch


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("family", ["llada2_2", "nemotron"])
def test_the_first_forward_has_the_reference_logits(family, backend):
    step, model = load_file(DATA / family / "first_step.safetensors"), model_of(DATA / family, ("cpu", "auto", backend))
    logits = raw_logits(model, step["input_ids"][0], step["attention_mask"])
    torch.testing.assert_close(logits, step["logits"][0], atol=1e-3, rtol=0)


@torch.inference_mode()
def hidden_states(model, prompts, padding=0):
    """Each prompt sees itself whole, and has a page of its own. The padding rows are as a padded step has them."""
    places = [(number, position) for number, prompt in enumerate(prompts) for position in range(len(prompt))]
    rows = [(prompts[n][p], p, 32 * n + p, len(prompts[n])) for n, p in places] + [(0, 0, -1, 0)] * padding
    ids, positions, slots, hi = torch.tensor(rows, dtype=torch.int32).T.contiguous()
    starts = torch.tensor([0, *map(len, prompts), padding]).cumsum(0).int()
    pages = torch.tensor([*range(len(prompts)), 0], dtype=torch.int32)
    batch = AttentionBatch(positions, slots, hi, positions, starts, pages, pages)
    caches = [model.kernels.new_kv_cache(len(prompts), 32, *shape) for shape in model.kv_shapes]
    return model.forward(ids, batch, caches)[: len(places)]


def test_a_routing_block_holds_no_row_of_another_request_nor_of_padding():
    model, prompts = model_of(DATA / "llada2_2"), [random_prompt(length) for length in (11, 16, 5)]
    alone = torch.cat([hidden_states(model, [prompt]) for prompt in prompts])
    assert hidden_states(model, prompts, padding=7).equal(alone)


@pytest.mark.parametrize("capacity", [3, 17])
def test_a_capacity_that_cannot_give_each_row_its_experts_is_refused(tmp_path, capacity):
    with pytest.raises(ModelError, match=r"expert_capacity .* from 4 to 16"):
        model_of(edited_copy(DATA / "llada2_2", tmp_path / "model", {"expert_capacity": capacity}))


def test_nemotrons_base_models_load_with_their_yarn_factor_below_1(tmp_path):
    rope = json.loads((DATA / "nemotron" / "config.json").read_text())["rope_parameters"]
    rope |= {"factor": 0.25, "original_max_position_embeddings": 16384, "type": "yarn"}
    model = model_of(edited_copy(DATA / "nemotron", tmp_path / "model", {"rope_parameters": rope}))
    assert raw_logits(model, [1, 2, 3]).isfinite().all()
