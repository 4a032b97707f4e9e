"""Checkpoints: the published names and shapes, quantizing, sharding, and what is refused."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from math import prod

import pytest
import torch
from safetensors.torch import load_file

from tests.diffusion_gemma import tiny
from tests.support import edited_copy, thread_shards, tiny_llm, token_ids
from unmask import EngineConfig, SamplingParams
from unmask.engine.worker.warm_up import make_ready
from unmask.errors import ModelError
from unmask.models.loading.build import load_model, outline
from unmask.models.loading.checkpoint import Checkpoint
from unmask.models.loading.files import Entry
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.layouts import declared_layout
from unmask.models.loading.quantize import quantize_checkpoint
from unmask.models.registry import scheme_of

PARAMS = SamplingParams(seed=0, ignore_eos=True, logprobs=0)
PROMPT = list(range(30, 41))
EXPERT = "model.decoder.layers.1.experts.2"


def published_entries(layout):
    """The published tensors, with those that the layout quantizes under their NVFP4 names."""
    entries = {}

    def add_packed(module, rows, columns):
        codes, scale, unused, shape = {
            "modelopt": ("weight", "weight_scale_2", "input_scale", ()),
            "compressed-tensors": ("weight_packed", "weight_global_scale", "input_global_scale", (1,)),
        }[layout]
        entries[f"{module}.{codes}"] = Entry((rows, columns // 2), "U8", None)
        entries[f"{module}.weight_scale"] = Entry((rows, columns // 16), "F8_E4M3", None)
        entries[f"{module}.{scale}"] = entries[f"{module}.{unused}"] = Entry(shape, "F32", None)

    for name, shape in tiny.published("tensor_shapes").items():
        module, _, last = name.rpartition(".")
        if layout and module.endswith(".experts"):
            projections = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
            for expert in range(shape[0]):
                for projection in projections:
                    add_packed(f"{module}.{expert}.{projection}", shape[1] // len(projections), shape[2])
        elif layout == "compressed-tensors" and name.startswith("model.decoder") and ".mlp." in name:
            add_packed(module, *shape)
        else:
            entries[name] = Entry(tuple(shape), "BF16", None)
    return entries


def published_folder(path, layout):
    config = tiny.published("config")
    if layout == "compressed-tensors":
        config["quantization_config"] = tiny.published("compressed_tensors_quantization_config")
    elif layout:
        shutil.copy(tiny.PUBLISHED / "hf_quant_config.json", path)
    (path / "config.json").write_text(json.dumps(config))
    return ModelFolder.find(str(path))


@pytest.mark.parametrize(("layout", "gigabytes"), [(None, 51.6), ("modelopt", 18.8), ("compressed-tensors", 18.1)])
def test_the_26b_model_uses_every_published_tensor(tmp_path, monkeypatch, layout, gigabytes):
    folder, entries = published_folder(tmp_path, layout), published_entries(layout)
    stored = sum(prod(e.shape) * {"BF16": 2, "F32": 4}.get(e.dtype, 1) for e in entries.values())
    assert stored / 1e9 == pytest.approx(gigabytes, abs=0.06)
    source = Checkpoint("26B", entries, declared_layout(folder), torch.device("cpu"))
    monkeypatch.setattr("unmask.models.loading.build.open_source", lambda *_: source)
    held = outline(folder, EngineConfig(max_model_len=1024))[1].nbytes  # it refuses a missing or unused tensor
    assert all("input_" in name for name in source.unused)
    assert stored < held < stored + 1.3e9  # the CPU holds the vision tower in float32


def test_the_published_settings_are_the_defaults():
    scheme = scheme_of(ModelFolder.find(str(tiny.PUBLISHED)))
    params = scheme.resolve(SamplingParams())
    assert (params.block_size, params.steps, params.entropy_bound, params.confidence_threshold) == (256, 48, 0.1, 0.005)
    assert (scheme.stop_ids, scheme.temperatures) == ({1, 106, 50}, (0.4, 0.8))


def test_a_model_too_large_for_memory_is_refused_before_it_is_read(gemma, monkeypatch):
    monkeypatch.setattr("unmask.engine.worker.memory_check.free_memory", lambda *_: 10**5)
    with pytest.raises(ModelError, match=r"GB for its weights.*No one option"):
        tiny_llm(gemma)


@pytest.fixture(scope="module")
def quantized(gemma, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    quantize_checkpoint(str(gemma), folder)
    return folder


def test_quantizing_ahead_or_while_loading_packs_the_experts_alone(gemma, quantized, llm, tmp_path):
    packed = [name for name, t in load_file(quantized / "model.safetensors").items() if t.dtype == torch.uint8]
    assert len(packed) == 3 * 4 * 3 and all(".experts." in name for name in packed)
    quantize_checkpoint(str(gemma), tmp_path, "compressed-tensors")
    models = [tiny_llm(gemma, quantization="nvfp4"), tiny_llm(quantized), tiny_llm(tmp_path), llm]
    *scores, dense = (model.generate([PROMPT], PARAMS)[0].outputs[0].cumulative_logprob for model in models)
    assert scores == pytest.approx([scores[0]] * 3, abs=1e-3) and abs(scores[0] - dense) > 1e-3
    sizes = [model.engine.model.layers[0].experts.gate_up.nbytes for model in models]
    assert max(sizes[:3]) < sizes[3] / 5


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, None, "quantized as awq"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "MXFP8"}}, None, "modelopt MXFP8"),
        (None, lambda w: [w.pop(name) for name in list(w) if name.startswith(EXPERT)], f"{EXPERT}.* is missing"),
        (None, lambda w: w.update({f"{EXPERT}.up_proj.weight_scale_2": torch.ones(2)}), "weight_scale_2 has shape"),
        (None, lambda w: w.update({(n := f"{EXPERT}.up_proj.weight_scale"): w[n][:, :1]}), "weight_scale has shape"),
        (None, lambda w: w.pop("model.encoder.vision_tower.std_bias"), "std_bias is missing"),
        (None, lambda w: w.update({"model.decoder.more": torch.ones(1)}), "does not account for"),
        ({"vision_config": {"patch_size": "2"}}, None, "vision_config in config.json is not valid: .*patch_size"),
        ({"text_config": tiny.tiny_config(use_bidirectional_attention="all")["text_config"]}, None, "'all'"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(quantized, tmp_path, config, tensors, cause):
    with pytest.raises(ModelError, match=cause):
        tiny_llm(edited_copy(quantized, tmp_path / "bad", config, tensors))


@pytest.mark.parametrize("quantization", [None, "nvfp4"])
def test_dummy_weights_need_only_the_config(gemma, tmp_path, quantization):
    shutil.copy(gemma / "config.json", tmp_path)
    llm = tiny_llm(tmp_path, load_format="dummy", quantization=quantization)
    answer = llm.generate([PROMPT], SamplingParams(max_tokens=12, steps=2, ignore_eos=True))[0].outputs[0]
    assert (len(answer.token_ids), answer.finish_reason) == (12, "length")


def test_two_shards_equal_the_whole_over_several_steps(gemma):
    def llm_of(shard):
        llm = tiny_llm(gemma)
        engine = llm.engine
        model = load_model(engine.folder, engine.kernels, engine.config, shard)
        engine.runner = type(engine.runner)(model, engine.config, -1)
        make_ready(engine.runner, engine.config)
        return llm

    whole = tiny_llm(gemma).generate([PROMPT], PARAMS)
    with ThreadPoolExecutor(2) as pool:
        for outputs in pool.map(lambda llm: llm.generate([PROMPT], PARAMS), list(map(llm_of, thread_shards()))):
            assert token_ids(outputs) == token_ids(whole)
            assert outputs[0].outputs[0].cumulative_logprob == pytest.approx(
                whole[0].outputs[0].cumulative_logprob, abs=1e-3
            )
