"""Model folders as they are published, and as they get damaged."""

import json

import pytest
import torch
from huggingface_hub import constants

from tests.support import SDAR, assert_conforms, edited_copy, load_cases, run_cases, tiny_llm, token_ids
from unmask import LLM, ModelError, SamplingParams

CASES = load_cases("sdar")[:3]
QWEN3 = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
NORM = "model.norm.weight"


@pytest.fixture
def folder(tmp_path):
    return edited_copy(SDAR, tmp_path / "model")


@pytest.mark.parametrize("name", ["no-such-owner/no-such-model", "/no/such/folder", "dem o", ""])
def test_an_unknown_model(monkeypatch, name):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=f"model '{name}' is not built in, is not a folder"):
        LLM(name)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2', which is not supported; these are: .*sdar"),
        ({"model_type": None}, "has no 'model_type'"),
        ({"architectures": ["SDARForSequenceClassification"]}, "SDARForSequenceClassification, which is not supported"),
        ({"hidden_size": "64"}, "'hidden_size' in .* must be a positive integer"),
        ({"intermediate_size": 96}, r"gate_proj.weight has shape \[128, 64\], but its config implies \[96, 64\]"),
        ({"num_hidden_layers": 2}, "does not account for: model.layers.2.* and 8 more"),
        ({"num_hidden_layers": 4}, "model.layers.3.* is missing"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type 'dynamic' is not supported"),
        ({"rope_scaling": {"type": "linear"}}, "linear rope scaling in config.json is not valid: .*factor"),
        ({"rope_scaling": "none"}, "'rope_scaling' in .* must be an object"),
        ({"rope_parameters": {"rope_theta": "1e6"}}, "'rope_theta' in .* must be a finite number"),
        ({"rms_norm_eps": float("inf")}, "'rms_norm_eps' in .* must be a finite number"),
        ({"tie_word_embeddings": "false"}, "'tie_word_embeddings' in .* must be true or false; got 'false'"),
        ({"use_sliding_window": "false"}, "'use_sliding_window' in .* must be true or false"),
        (QWEN3 | {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["full_attention"]}, "each of 3"),
        ({"eos_token_id": ["7"]}, "'eos_token_id' in .* must be a token id"),
        ({"architectures": "SDARForCausalLM"}, "'architectures' in .* must be a list"),
        ({"hidden_act": "relu"}, "activation 'relu' is not supported"),
        ({"decoding_defaults": {"block_size": 0}}, "decoding_defaults .* block_size must be"),
    ],
)
def test_a_config_that_is_unsupported_or_does_not_fit_its_weights(tmp_path, config, cause):
    with pytest.raises(ModelError, match=cause):
        tiny_llm(edited_copy(SDAR, tmp_path / "model", config))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda t: t.pop(NORM), f"tensor {NORM} is missing"),
        (lambda t: t.pop("lm_head.weight"), "tensor lm_head.weight is missing"),
        (lambda t: t.update({"model.extra.bias": torch.ones(3)}), "does not account for: model.extra.bias"),
        (lambda t: t.update({NORM: t[NORM].to(torch.int8)}), f"{NORM} is stored as I8"),
    ],
)
def test_a_missing_unused_or_mistyped_tensor(tmp_path, damage, cause):
    with pytest.raises(ModelError, match=cause):
        tiny_llm(edited_copy(SDAR, tmp_path / "model", tensors=damage))


@pytest.mark.parametrize(
    ("file", "keep", "cause"),
    [
        *[("model.safetensors", keep, "model.safetensors is truncated or damaged") for keep in (0, 100, -1)],
        ("config.json", 50, "config.json is not valid JSON"),
        ("tokenizer.json", 50, r"tokenizer\.json is not valid JSON"),
    ],
)
def test_a_truncated_file(folder, file, keep, cause):
    (folder / file).write_bytes((folder / file).read_bytes()[:keep])
    with pytest.raises(ModelError, match=cause):
        tiny_llm(folder)


def test_pickled_weights_and_a_missing_shard_are_named(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    (folder / "first_step.safetensors").unlink()  # the reference's logits, which would pass for a shard
    with pytest.raises(ModelError, match="nothing is unpickled"):
        tiny_llm(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: "model-2-of-2.safetensors"}}))
    with pytest.raises(ModelError, match=r"has no model-2-of-2\.safetensors"):
        tiny_llm(folder)


def test_a_model_too_large_for_memory_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr("unmask.engine.worker.memory_check.free_memory", lambda *_: 500_000)
    with pytest.raises(ModelError, match="for its weights"):
        tiny_llm()
    assert run_cases(tiny_llm(quantization="nvfp4"), CASES[:1])[0].finished


def test_json_as_windows_editors_save_it(folder):
    for name, encoding in (("config.json", "utf-8-sig"), ("generation_config.json", "utf-16")):
        (folder / name).write_text((folder / name).read_text(), encoding=encoding, newline="\r\n")
    assert_conforms(CASES, run_cases(tiny_llm(folder), CASES))


def test_a_chat_template_as_windows_editors_save_it(folder):
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8-sig", newline="\r\n")
    (case,) = (case for case in load_cases("sdar") if "messages" in case)
    assert tiny_llm(folder).prompts.chat(case["messages"]).token_ids == case["prompt_token_ids"]


def test_code_that_a_folder_names_is_never_run(folder):
    """As SDAR is published: vocab.json and merges.txt, a tokenizer class in Python, and a template file."""
    bpe = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(bpe["vocab"]))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in bpe["merges"]))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "chat_template.jinja").write_text(settings.pop("chat_template"))
    settings |= {
        "tokenizer_class": "Qwen2Tokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_qwen2.Qwen2Tokenizer", None]},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    for module in ("tokenization_qwen2", "configuration_sdar", "modeling_sdar"):
        (folder / f"{module}.py").write_text("raise SystemExit('the folder ran code')")
    (case,) = (case for case in load_cases("sdar") if "messages" in case)
    assert (
        tiny_llm(folder).chat(case["messages"], SamplingParams(**case["params"]))[0].outputs[0].text
        == case["output_text"]
    )


def test_a_stored_head_wins_over_a_config_that_ties_it_unless_they_are_equal(tmp_path):
    tied = {"tie_word_embeddings": True}
    assert_conforms(CASES, run_cases(tiny_llm(edited_copy(SDAR, tmp_path / "differs", tied)), CASES))
    copied = edited_copy(
        SDAR, tmp_path / "equal", tied, lambda t: t["lm_head.weight"].copy_(t["model.embed_tokens.weight"])
    )
    model = tiny_llm(copied).engine.model
    assert model.head is model.embedding


@pytest.mark.parametrize("quantization", [None, "nvfp4"])
def test_dummy_weights_need_only_the_config_and_are_the_same_each_time(tmp_path, quantization):
    (tmp_path / "config.json").write_bytes((SDAR / "config.json").read_bytes())
    params = SamplingParams(max_tokens=8, seed=0, ignore_eos=True)
    first, second = (
        tiny_llm(tmp_path, load_format="dummy", quantization=quantization).generate([1, 2], params) for _ in range(2)
    )
    assert token_ids(first) == token_ids(second) and len(set(first[0].outputs[0].token_ids)) > 4
