"""A config's rotary settings are read as transformers reads them, and their table counts as memory."""

import copy
import json

import pytest
import torch
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from tests.support import DATA, SDAR, edited_copy, tiny_llm
from unmask import ModelError, ParameterError

PLAIN = {"rope_type": "default", "rope_theta": 1e6}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
OLD_YARN = PLAIN | {"rope_type": "yarn", "factor": 2.0, "attention_factor": 3.0}


def table_of(folder, length):
    return tiny_llm(folder, max_model_len=length).engine.model.layers[0].attention.transform.rotary


def transformers_table(config, length):
    sizes = {key: json.loads((SDAR / "config.json").read_text())[key] for key in ("head_dim", "hidden_size")}
    rotary = Qwen3RotaryEmbedding(Qwen3Config(**sizes, **copy.deepcopy(config)))
    return torch.cat([half[0].chunk(2, 1)[0] for half in rotary(torch.ones(1), torch.arange(length)[None])], dim=1)


@pytest.mark.parametrize("parameters", [PLAIN, OLD_YARN])
@pytest.mark.parametrize("kind", ["rope_type", "type"])
@pytest.mark.parametrize("theta", [1e6, None])
def test_rope_scaling_outranks_rope_parameters_and_keeps_their_theta(tmp_path, parameters, kind, theta):
    config = {"rope_parameters": parameters, "rope_scaling": YARN | {kind: "yarn"}, "max_position_embeddings": 256}
    ours = table_of(edited_copy(SDAR, tmp_path / "model", config | {"rope_theta": theta}), 256)
    torch.testing.assert_close(ours, transformers_table(config | {"rope_theta": 1e6}, 256))


def test_a_long_table(tmp_path):
    config = {"rope_theta": 1e6, "max_position_embeddings": 70_000}
    ours = table_of(edited_copy(SDAR, tmp_path / "model", config), 70_000)
    torch.testing.assert_close(ours, transformers_table(config, 70_000))


@pytest.mark.parametrize("family", ["sdar", "sdar_moe", "llada", "llada2", "dream", "fast_dllm_v2", "nemotron"])
@pytest.mark.parametrize(("theta", "cause"), [(None, r"config\.json has no 'rope_theta'; add"), (0, "must be above 0")])
def test_a_diffusion_family_needs_its_theta(tmp_path, family, theta, cause):
    with pytest.raises(ModelError, match=cause):
        tiny_llm(edited_copy(DATA / family, tmp_path / "model", {"rope_theta": theta, "rope_parameters": None}))


def test_a_model_of_transformers_takes_its_default_theta(tmp_path):
    config = {"model_type": "qwen3", "architectures": None, "rope_theta": None}
    torch.testing.assert_close(table_of(edited_copy(SDAR, tmp_path / "model", config), 64), transformers_table({}, 64))


@pytest.mark.parametrize("family", ["sdar", "nemotron"])
@pytest.mark.parametrize(
    ("positions", "cure"),
    [(10**9, "would fit with max_model_len=1048576"), (10**10, "--max-model-len"), (10**30, "--max-model-len")],
)
def test_a_context_too_long_for_memory_points_to_max_model_len(tmp_path, monkeypatch, family, positions, cure):
    monkeypatch.setattr("unmask.engine.worker.memory_check.free_memory", lambda *_: 10**9)
    folder = edited_copy(DATA / family, tmp_path / "model", {"max_position_embeddings": positions})
    with pytest.raises((ModelError, ParameterError), match=cure):
        tiny_llm(folder, max_model_len=None)
    assert tiny_llm(folder).engine.model.context == 256
