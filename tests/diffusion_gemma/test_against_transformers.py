"""Every step's logits, and the tokens of several canvases, are those of transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.diffusion_gemma.generation_diffusion_gemma import EntropyBoundSamplerConfig
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

from tests.diffusion_gemma import oracle, tiny
from tests.diffusion_gemma.tiny import CANVAS, ID, WINDOW
from tests.support import edited_copy, tiny_llm
from unmask import SamplingParams

LENGTH = 3 * CANVAS
VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def prompt_of(length):
    return [20 + 37 * i % 250 for i in range(length)]


def params(seed, **settings):
    return SamplingParams(**{"seed": seed, "max_tokens": LENGTH, "ignore_eos": True} | settings)


def compare(llm, model, prompt, seed=0, ours=None, **theirs):
    result = oracle.run(llm, prompt, params(seed, **ours or {}))
    oracle.assert_same(
        result, oracle.generate(model, result[0].prompt_token_ids, seed, max_new_tokens=LENGTH, **theirs)
    )
    return result[0]


@pytest.fixture(scope="module")
def model(gemma):
    return oracle.load(gemma)


def nvfp4_pair(source, target, layout):
    """A checkpoint of random NVFP4 bytes in a published layout, and a dense one with the values that they stand for."""
    dense = load_file(source / "model.safetensors")
    packed, generator = dict(dense), torch.Generator().manual_seed(1)

    def replace(module, matrix):
        codes = torch.randint(0, 256, (len(matrix), matrix.shape[1] // 2), dtype=torch.uint8, generator=generator)
        groups = (0.5 + torch.rand(len(matrix), matrix.shape[1] // 16, generator=generator)).to(torch.float8_e4m3fn)
        scale = (0.2 if "gate" in module else 0.02) * (1 + torch.rand((), generator=generator))
        values = VALUES[torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1).long()]
        matrix.copy_(values * groups.float().repeat_interleave(16, dim=1) * scale)
        if layout == "modelopt":
            parts = {"weight": codes, "weight_scale_2": scale, "input_scale": torch.ones(())}
        else:
            parts = {
                "weight_packed": codes,
                "weight_global_scale": 1 / scale[None],
                "input_global_scale": torch.ones(1),
            }
        packed.update({f"{module}.{name}": tensor for name, tensor in (parts | {"weight_scale": groups}).items()})

    for name, tensor in dense.items():
        module, _, last = name.rpartition(".")
        if module.endswith(".experts"):
            del packed[name]
            names = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
            for expert, stacked in enumerate(tensor):
                for projection, matrix in zip(names, stacked.chunk(len(names)), strict=True):
                    replace(f"{module}.{expert}.{projection}", matrix)
        elif layout != "modelopt" and name.startswith("model.decoder") and ".mlp." in name:
            del packed[name]
            replace(module, tensor)
    declared = {"quantization_config": tiny.published("compressed_tensors_quantization_config")}
    quantized = edited_copy(source, target / "packed", None if layout == "modelopt" else declared)
    if layout == "modelopt":
        (quantized / "hf_quant_config.json").write_text(json.dumps(tiny.published("hf_quant_config")))
    save_file(packed, quantized / "model.safetensors")
    return quantized, edited_copy(source, target / "dense", tensors=lambda weights: weights.update(dense))


def compare_with_images(llm, model, folder, pictures):
    parts = [part for p in pictures for part in ({"type": "image", "image": p}, {"type": "text", "text": "and?"})]
    prompt = llm.prompts.chat([{"role": "user", "content": parts}])
    made = Gemma4ImageProcessorPil.from_pretrained(folder)(images=pictures, return_tensors="pt")
    text = prompt.text.split("<|image|>")
    runs = ["<|image>" + "<|image|>" * int(count) + "<image|>" for count in made["num_soft_tokens_per_image"]]
    expanded = "".join(before + run for before, run in zip(text, [*runs, ""], strict=True))
    assert prompt.token_ids == llm.prompts.encode(expanded, add_special_tokens=False)
    kinds = (torch.tensor([prompt.token_ids]) == ID["<|image|>"]).long()
    inputs = {name: made[name] for name in ("pixel_values", "image_position_ids")}
    compare(llm, model, prompt, mm_token_type_ids=kinds, **inputs)


@pytest.mark.parametrize("layout", ["bfloat16", "modelopt", "compressed-tensors"])
def test_each_layout_matches_around_the_window_and_with_an_image(gemma, tmp_path, layout):
    if layout == "bfloat16":
        ours = theirs = tiny.build(tmp_path, dtype=torch.bfloat16)
    else:
        ours, theirs = nvfp4_pair(gemma, tmp_path, layout)
    llm, model = tiny_llm(ours), oracle.load(theirs)
    for length in (1, WINDOW - 1, WINDOW, WINDOW + 1, 20):
        output = compare(llm, model, prompt_of(length), seed=length)
        assert len(set(output.outputs[0].token_ids)) > 3
    compare_with_images(llm, model, theirs, [tiny.picture()])


def test_several_images_of_different_shapes_match(llm, model, gemma):
    compare_with_images(llm, model, gemma, [tiny.picture(1, (30, 90)), tiny.picture(2, (200, 7))])


def test_causal_images_and_normalized_pixels_match_when_prefill_cuts_the_image(tmp_path):
    folder = tiny.build(tmp_path, use_bidirectional_attention=None)
    settings = json.loads((folder / "processor_config.json").read_text())
    settings["image_processor"] |= {"do_normalize": True, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.9, 0.8, 0.7]}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    compare_with_images(tiny_llm(folder, max_num_batched_tokens=24), oracle.load(folder), folder, [tiny.picture()])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"steps": 1}, {"max_denoising_steps": 1}),
        (
            {"steps": 7, "entropy_bound": 3.0},
            {"max_denoising_steps": 7, "sampler_config": EntropyBoundSamplerConfig(3.0)},
        ),
        ({"temperature": 0}, {"greedy": True}),
        ({"temperature": 1.5}, {"t_min": 1.5, "t_max": 1.5 + 1e-9}),
        ({"canvas_token_ids": prompt_of(CANVAS)}, {"decoder_input_ids": torch.tensor([prompt_of(CANVAS)])}),
    ],
    ids=["one step", "steps and bound", "greedy", "temperature", "starting canvas"],
)
def test_a_requests_own_settings_match(llm, model, ours, theirs):
    compare(llm, model, prompt_of(11), 3, ours, **theirs)


@pytest.mark.parametrize(("stability", "confidence"), [(0, 0.5), (1, 5.0), (2, 5.0)])
def test_a_canvas_stops_early_at_the_same_step(llm, model, stability, confidence):
    stops = {"stability_threshold": stability, "confidence_threshold": confidence}
    ours = stops | {"steps": 16, "entropy_bound": 50.0, "temperature": 0}
    theirs = stops | {"max_denoising_steps": 16, "sampler_config": EntropyBoundSamplerConfig(50.0), "greedy": True}
    output = compare(llm, model, prompt_of(11), 5, ours, **theirs)
    assert 3 < output.metrics.denoising_steps < 3 * 16


def test_log_probabilities_are_those_of_the_last_steps_best_tokens(llm, model):
    answer = llm.generate([prompt_of(5)], params(2, max_tokens=CANVAS, logprobs=2, temperature=3.0))[0].outputs[0]
    tokens, logits = oracle.generate(model, prompt_of(5), 2, max_new_tokens=CANVAS, t_min=3.0, t_max=3.0 + 1e-9)
    expected = (30 * torch.tanh(logits[-1] / 30)).log_softmax(dim=-1).amax(dim=-1)
    own = [entry[token] for token, entry in zip(tokens, answer.logprobs, strict=True)]
    assert [entry.logprob for entry in own] == pytest.approx(expected.tolist(), abs=1e-3)
    assert {entry.rank for entry in own} == {1}


def test_a_config_as_transformers_saves_it_loads_too(gemma, model, tmp_path):
    folder = edited_copy(gemma, tmp_path / "saved")
    model.config.save_pretrained(folder)
    compare(tiny_llm(folder), model, prompt_of(9))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_the_other_backends_match(gemma, model, backend, device):
    llm = tiny_llm(gemma, backend=backend, device=device.type, dtype="float32", num_pages=8)
    if backend == "triton" and not llm.engine.runner.graphs:  # on a GPU it has CUDA graphs and overlaps already
        llm.engine.runner.use_static_buffers()
        llm.engine.overlap = True
    ours = oracle.run(llm, prompt_of(9), params(1, max_tokens=2 * CANVAS, steps=2))
    expected = oracle.generate(model, prompt_of(9), 1, max_new_tokens=2 * CANVAS, max_denoising_steps=2)
    oracle.assert_same(ours, expected)
