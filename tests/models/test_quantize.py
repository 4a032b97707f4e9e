"""What quantizing covers, what `unmask quantize` writes for other engines, and what an earlier release wrote."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.diffusion_gemma import tiny
from tests.models.test_fp8_checkpoints import logits
from tests.support import DATA, SDAR, edited_copy, load_cases, run_cases, tiny_llm, token_ids
from unmask import ModelError, ParameterError
from unmask.kernels.reference import plain
from unmask.models.loading.quantize import quantize_checkpoint

TIED, MOE = DATA / "a2d_bd3lm", DATA / "sdar_moe"


def written(source, folder, quantization, layout=None):
    quantize_checkpoint(str(source), folder, layout, quantization=quantization)
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("quantization", "top", "dtype"), [("int8", 127, torch.int8), ("fp8", 448, torch.float8_e4m3fn)]
)
def test_dense_layers_experts_and_the_head_are_rounded_by_row(tmp_path, quantization, top, dtype):
    def rounded(weights):
        for name in (name for name in weights if name.endswith(("_proj.weight", "lm_head.weight"))):
            scales = weights[name].float().abs().amax(1, keepdim=True) / top
            codes = weights[name] / scales
            weights[name] = (codes.round() if quantization == "int8" else codes).to(dtype).float() * scales

    expected = logits(edited_copy(MOE, tmp_path / "dense", tensors=rounded))
    config, tensors = written(MOE, tmp_path / "out", quantization)
    assert logits(MOE, quantization=quantization).equal(expected) and logits(tmp_path / "out").equal(expected)
    assert "lm_head.weight_scale" in tensors and "lm_head" not in config["quantization_config"]["ignore"]


@pytest.mark.parametrize(
    ("source", "quantization", "head"),
    [
        (TIED, "int8", "Int8Tensor"),
        (TIED, "fp8", "FP8Tensor"),
        (TIED, "nvfp4", "Int8Tensor"),
        (SDAR, "nvfp4", "Int8Tensor"),
    ],
)
def test_a_head_that_other_engines_need_unquantized_is_rounded_at_load(tmp_path, source, quantization, head):
    config, tensors = written(source, tmp_path, quantization)
    assert "lm_head.weight_scale" not in tensors and "lm_head" in config["quantization_config"]["ignore"]
    model = tiny_llm(tmp_path, backend="reference").engine.model
    assert type(plain(model.head)).__name__ == head and plain(model.embedding).dtype == torch.float32
    assert logits(tmp_path).equal(logits(source, quantization=quantization))


@pytest.mark.parametrize(
    ("layout", "suffix"), [("modelopt", "weight_scale_2"), ("compressed-tensors", "weight_global_scale")]
)
def test_matrices_that_run_fused_share_their_nvfp4_scale(tmp_path, layout, suffix):
    _, tensors = written(MOE, tmp_path, "nvfp4", layout)
    for module, names in (("self_attn", "q k v o"), ("mlp.experts.3", "gate up down")):
        *fused, other = (tensors[f"model.layers.1.{module}.{name}_proj.{suffix}"].item() for name in names.split())
        assert len(set(fused)) == 1 and other not in fused


def test_gemma_keeps_its_dense_layers_only_at_four_bits_and_ignores_whole_fused_layers(tmp_path):
    gemma = tiny.build(tmp_path / "gemma")
    _, tensors = written(gemma, tmp_path / "fp8", "fp8")
    assert {tensors[f"model.decoder.layers.0.{m}_proj.weight"].dtype for m in ("mlp.up", "self_attn.q")} == {
        torch.float8_e4m3fn
    }
    config, tensors = written(gemma, tmp_path / "nvfp4", "nvfp4")
    values = [f"model.decoder.layers.{layer}.self_attn.v_proj" for layer in range(3)]
    twins = [name.replace("model.decoder", "model.encoder.language_model") for name in values]
    assert twins != values and {*values, *twins} <= set(config["quantization_config"]["ignore"])
    assert not all(f"{module}.weight" in tensors for module in values)


def test_auto_map_names_only_code_that_is_there(tmp_path):
    source = edited_copy(SDAR, tmp_path / "source")
    (source / "configuration_sdar.py").write_text("raise SystemExit('this is never run')")
    config, _ = written(source, tmp_path / "out", "int8")
    assert config["auto_map"] == {"AutoConfig": "configuration_sdar.SDARConfig"}
    assert (tmp_path / "out" / "configuration_sdar.py").read_text() == (source / "configuration_sdar.py").read_text()


@pytest.mark.parametrize(
    ("quantization", "layout", "cause"),
    [("fp8_block", None, "fp8_block cannot be written"), ("fp8", "modelopt", "must be 'compressed-tensors'")],
)
def test_what_cannot_be_written_is_refused(tmp_path, quantization, layout, cause):
    with pytest.raises(ParameterError, match=cause):
        written(SDAR, tmp_path, quantization, layout)


@pytest.mark.parametrize("family", ["sdar", "a2d_bd3lm"])
def test_a_checkpoint_in_format_1_answers_as_it_did(tmp_path, family):
    for folder in (DATA / family, DATA / "format_1" / family):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    then = json.loads((tmp_path / "answers.json").read_text())
    outputs = run_cases(tiny_llm(tmp_path), load_cases(family)[:3], logprobs=0)
    for output, (ids,), logprob in zip(outputs, then["token_ids"], then["logprobs"], strict=True):
        answer = output.outputs[0]  # That release left the stop token out.
        assert answer.token_ids == ids + [answer.stop_reason] * (answer.finish_reason == "stop")
        scored = zip(ids, answer.logprobs, strict=False)
        assert sum(entry[token].logprob for token, entry in scored) == pytest.approx(logprob, abs=1e-3)


def test_a_released_copy_loads_with_a_trainers_switch_but_not_with_one_for_other_arithmetic(tmp_path):
    released = DATA / "format_1" / "sdar"
    harmless = edited_copy(released, tmp_path / "harmless", {"use_custom_collator": True})
    outputs = run_cases(tiny_llm(harmless, tokenizer=str(SDAR)), load_cases("sdar")[:1])
    assert token_ids(outputs) == json.loads((released / "answers.json").read_text())["token_ids"][:1]
    with pytest.raises(ModelError, match="mup_enabled=True"):
        tiny_llm(edited_copy(released, tmp_path / "scaled", {"mup_enabled": True}), tokenizer=str(SDAR))
