"""A config's rotary settings are read as transformers reads them, and their table counts as memory."""

import copy
import json

import pytest
import torch
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from tests.families.support import model_of, random_prompt, raw_logits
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


@pytest.mark.parametrize(("family", "default"), [("sdar", 1e4), ("llada", 1e4), ("nemotron", 1e6)])
def test_a_missing_theta_takes_its_authors_default_and_says_so(tmp_path, caplog, family, default):
    def logits(theta):
        config = {"rope_theta": theta, "rope_parameters": None, "rope_scaling": None}
        return raw_logits(model_of(edited_copy(DATA / family, tmp_path / str(theta), config)), random_prompt(12))

    stated = logits(default)
    assert "rope_theta" not in caplog.text
    assert logits(None).equal(stated)
    assert f"config.json has no rope_theta, so the default of {default:g} is used" in caplog.text
    with pytest.raises(ModelError, match="must be above 0"):
        logits(0)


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
