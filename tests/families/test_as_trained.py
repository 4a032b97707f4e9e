"""A checkpoint is decoded as its config or its own name says, and is refused if neither does."""

import json

import pytest

from tests.families.support import folder_of
from tests.support import DATA, SDAR, assert_conforms, edited_copy, load_cases, run_cases, tiny_llm, token_ids
from unmask import ModelError, ParameterError, SamplingParams
from unmask.mixins import SamplerMixin
from unmask.models.loading.quantize import quantize_checkpoint

A2D, LLADA2 = DATA / "a2d_bd3lm", DATA / "llada2_1"
CACHED = "hub/models--{}/snapshots/20ab"


def answer(folder, variant=None, **settings):
    params = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True, **settings)
    return token_ids(tiny_llm(folder, variant=variant, num_pages=16).generate(list(range(40, 51)), params))


def written_config(source, target):
    quantize_checkpoint(str(source), target, quantization="int8")
    return json.loads((target / "config.json").read_text())


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.mark.parametrize(
    ("family", "name", "config", "size"),
    [
        ("sdar", "checkpoint-500", {"block_size": 32}, 32),
        ("sdar_moe", "checkpoint-500", {"block_size": 32}, 32),
        ("sdar", "SDAR-8B-Chat-b32", {"block_size": 8}, 8),
        ("sdar", "SDAR-8B-Chat-b32", {}, 32),
        ("sdar_moe", CACHED.format("JetLM--SDAR-30B-A3B-Chat-b16"), {}, 16),
        ("sdar", "runs-b32/SDAR-8B-Chat", {}, 4),
        ("sdar", "SDAR-b32f9c", {}, 4),
        ("sdar", "model", {"block_size": 2, "use_regular_causal": False}, 2),
    ],
)
def test_sdars_block_size_is_the_configs_or_else_the_names(root, family, name, config, size):
    assert answer(edited_copy(DATA / family, root / name, config)) == answer(DATA / family, block_size=size)
    assert (answer(DATA / family, block_size=size) == answer(DATA / family)) == (size == 4)


def test_dream_reasoner_takes_its_configs_block_size_in_transformers_5s_form(root):
    config = {
        "auto_map": {"AutoModelForCausalLM": "modeling_dream.DreamForCausalLM"},
        "block_size": 4,
        "mask_token_id": 311,
        "layer_types": ["full_attention"] * 3,
        "rope_theta": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
    }
    llm = tiny_llm(edited_copy(folder_of("dream_reasoner"), root / "model", config))
    cases = [case for case in load_cases("dream_reasoner") if case["params"].get("block_size") == 4]
    assert_conforms(cases, run_cases(llm, cases, block_size=None))


def test_dreams_weights_under_dream_reasoners_name_are_refused(root):
    with pytest.raises(ModelError, match="q_norm"):
        tiny_llm(edited_copy(DATA / "dream", root / "model", {"architectures": ["DreamForCausalLM"]}))


def test_a_name_with_two_block_sizes_is_refused(root):
    with pytest.raises(ModelError, match=r'block sizes \[4, 32\]; add "block_size"'):
        tiny_llm(edited_copy(SDAR, root / "sdar-b4-to-b32"))


@pytest.mark.parametrize(
    ("config", "code"),
    [
        *[({"block_size": size}, "") for size in (1, 3, 7)],
        ({"block_size": 4}, "causal = getattr(config, 'use_regular_causal', True)"),
    ],
)
def test_a_model_that_may_be_idlm_or_sdar_is_refused(root, config, code):
    folder = edited_copy(SDAR, root / "model", config)
    (folder / "modeling_sdar.py").write_text(code)
    with pytest.raises(ModelError, match="true for I-DLM, or false for SDAR"):
        tiny_llm(folder)


@pytest.mark.parametrize(
    ("source", "name", "variant", "other"),
    [
        (LLADA2, "LLaDA2.0-mini", "2.0", "2.1"),
        (LLADA2, CACHED.format("inclusionAI--LLaDA2.1-flash"), "2.1", "2.0"),
        (LLADA2, "LLaDA2.1-runs/llada2.0-tuned", "2.0", "2.1"),
        (A2D, "Qwen3-0.6B-diffusion-mdlm-v0.1", "mdlm", "bd3lm"),
        (A2D, CACHED.format("mdlm-lab--Qwen3-0.6B-diffusion-bd3lm-v0.1"), "bd3lm", "mdlm"),
    ],
)
def test_a_models_own_name_gives_its_variant_however_it_is_reached(
    root, monkeypatch, caplog, source, name, variant, other
):
    folder, expected = edited_copy(source, root / name), answer(source, variant)
    (root / "current").symlink_to(folder)
    monkeypatch.chdir(folder)
    assert answer(folder) == answer(root / "current") == answer(".") == expected != answer(folder, other)
    assert f"as variant {variant!r}, from its name" in caplog.text


@pytest.mark.parametrize(
    ("source", "name", "variant"),
    [
        (A2D, "checkpoint-500", "mdlm"),
        (A2D, "bd3lm-project/checkpoint-500", "mdlm"),
        (A2D, "mdlm-from-bd3lm", "mdlm"),
        (LLADA2, "checkpoint-2.1", "2.1"),
    ],
)
def test_a_name_that_does_not_tell_is_refused_until_an_option_or_a_key_does(root, source, name, variant):
    folder = edited_copy(source, root / name)
    assert answer(folder, variant) == answer(source, variant)
    assert answer(edited_copy(source, root / "keyed" / name, {"unmask_variant": variant})) == answer(source, variant)
    (folder / "model.safetensors").unlink()  # the refusal does not wait for weights
    with pytest.raises(ParameterError, match=r'set variant \(--variant\), or add "unmask_variant"'):
        tiny_llm(folder)


def test_a_link_whose_name_contradicts_its_folders_is_refused(root):
    (root / "mdlm").symlink_to(A2D)
    with pytest.raises(ParameterError, match="may be variant 'bd3lm' or 'mdlm'"):
        tiny_llm(root / "mdlm")


def test_a_quantized_copy_records_what_was_known_and_no_guess(root):
    assert "unmask_variant" not in written_config(edited_copy(A2D, root / "checkpoint-500"), root / "a")
    assert written_config(edited_copy(A2D, root / "tuned-mdlm"), root / "b")["unmask_variant"] == "mdlm"
    assert "block_size" not in written_config(SDAR, root / "c")
    assert written_config(edited_copy(SDAR, root / "SDAR-b32"), root / "d")["block_size"] == 32
    with pytest.raises(ParameterError, match="may be variant"):
        tiny_llm(root / "a")


@pytest.mark.parametrize(
    ("family", "config", "lacking"),
    [("sdar_moe", {}, "mask token"), ("llada2", {}, "mask token"), ("llada2", {"mask_token_id": 310}, "end-of-text")],
)
def test_real_weights_need_their_special_tokens_and_dummies_do_not(root, family, config, lacking):
    folder = edited_copy(DATA / family, root / "model", config)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ModelError, match=rf"has no {lacking}.* files are missing.*--tokenizer"):
        tiny_llm(folder)
    cases = load_cases(family)[:2]
    assert_conforms(cases, run_cases(tiny_llm(folder, tokenizer=str(DATA / family)), cases))
    assert tiny_llm(folder, load_format="dummy").generate([1, 2], SamplingParams(max_tokens=4))[0].finished


@pytest.mark.parametrize(("given", "mask"), [(315, 315), (-1, 311)])
def test_the_configs_mask_outranks_the_tokenizers(root, given, mask):
    assert tiny_llm(edited_copy(SDAR, root / "model", {"mask_token_id": given})).engine.scheme.mask_id == mask


def stop_reason(folder, token):
    class Writes(SamplerMixin):
        def postprocess(self, batch, output):
            super().postprocess(batch, output)
            output.tokens[:] = token

    (output,) = tiny_llm(folder, sampler_mixins=[Writes]).generate([1, 2], SamplingParams(max_tokens=4))
    return output.outputs[0].finish_reason


@pytest.mark.parametrize(("family", "end"), [("sdar", 308), ("fast_dllm_v2", 310)])
def test_without_an_end_in_its_configs_a_model_stops_at_its_tokenizers(root, family, end):
    folder = edited_copy(DATA / family, root / "model", {"eos_token_id": None})
    (folder / "generation_config.json").unlink()
    assert stop_reason(folder, end) == "stop"


@pytest.mark.parametrize("family", ["dream_reasoner", "idlm"])
def test_a_model_that_sglang_serves_stops_at_its_configs_end_and_at_its_tokenizers(root, family):
    folder = edited_copy(folder_of(family), root / "model", {"eos_token_id": 310})
    (folder / "generation_config.json").unlink()
    assert [stop_reason(folder, token) for token in (310, 308, 309)] == ["stop", "stop", "length"]


def test_diffucoder_stops_at_its_tokenizers_pad_token(root):
    folder = edited_copy(DATA / "dream", root / "DiffuCoder")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text().replace("<|beginoftext|>", "<|dlm_pad|>"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"pad_token": "<|dlm_pad|>"}))
    assert (stop_reason(folder, 311), stop_reason(DATA / "dream", 311)) == ("stop", "length")


def test_tiny_a2d_renders_chats_without_thinking_unless_it_is_asked_for():
    # As in Qwen3's template, only a switch that is defined and false turns thinking off.
    template = "{{ messages[0].content }}{{ ' off' if enable_thinking is defined and not enable_thinking else ' on' }}"

    def rendered(llm, thinking=None, **options):
        params = SamplingParams(max_tokens=1, thinking=thinking)
        return llm.chat([{"role": "user", "content": "hi"}], params, **options)[0].prompt

    llm = tiny_llm(A2D, chat_template=template)
    assert rendered(llm) == rendered(tiny_llm(A2D), chat_template=template) == "hi off"
    assert rendered(llm, thinking=True) == rendered(llm, chat_template_kwargs={"enable_thinking": True}) == "hi on"
    assert rendered(tiny_llm(chat_template=template)) == "hi on"
