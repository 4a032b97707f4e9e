"""A damaged or partly downloaded checkpoint is refused by its file's name, and one that is only unusual loads."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from tests.support import DATA, SDAR, assert_conforms, edited_copy, load_cases, run_cases, sharded_copy, tiny_llm
from unmask import ModelError, ParameterError
from unmask.models.loading.damage import WeightsFile
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.quantize import quantize_checkpoint

CASES = load_cases("sdar")[:2]
UP, INDEX = "model.layers.1.mlp.up_proj.weight", "model.safetensors.index.json"
CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture
def folder(tmp_path):
    return edited_copy(SDAR, tmp_path / "model")


@pytest.fixture
def shards(tmp_path):
    return sharded_copy(SDAR, tmp_path / "shards", lambda name: f"part-{int('.mlp.' in name)}.safetensors")


def blank(file, start, end=1.0):
    data = bytearray(file.read_bytes())
    start, end = int(start * len(data)), int(end * len(data))
    data[start:end] = bytes(end - start)
    file.write_bytes(data)


def read_all(file):
    handle = safe_open(file, "pt")
    weights = WeightsFile(file, handle)
    return {name: weights.read(name, ...) for name in handle.offset_keys()}


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("sdar", "model.norm.weight", torch.nan),
        ("sdar", UP, torch.inf),
        ("sdar", "model.embed_tokens.weight", -torch.inf),
        ("dream", "model.layers.0.self_attn.q_proj.bias", torch.inf),
        ("llada2", "model.layers.1.mlp.gate.expert_bias", torch.nan),
        ("llada2", "model.layers.1.mlp.experts.3.down_proj.weight", torch.nan),
    ],
)
def test_one_value_that_is_not_finite(tmp_path, family, name, value):
    folder = edited_copy(DATA / family, tmp_path / "model", tensors=lambda t: t[name].view(-1)[-3].fill_(value))
    cause = rf"model\.safetensors is damaged: tensor {name} holds NaN or an infinity"
    with pytest.raises(ModelError, match=cause):
        tiny_llm(folder, max_model_len=64)
    with pytest.raises(ModelError, match=cause):
        quantize_checkpoint(str(folder), tmp_path / "quantized")


@pytest.mark.parametrize("quantization", [None, "int8", "fp8", "nvfp4"])
def test_a_file_that_ends_in_zeros(tmp_path, quantization):
    source = tmp_path / "quantized" if quantization else SDAR
    if quantization:
        quantize_checkpoint(str(SDAR), source, quantization=quantization)
    for start in (0.2, 0.5, 0.75, 0.9):
        folder = edited_copy(source, tmp_path / str(start))
        blank(folder / "model.safetensors", start)
        with pytest.raises(ModelError, match=r"model\.safetensors is damaged: .* run of zeros.* download"):
            tiny_llm(folder)


def test_a_gap_in_one_shard(shards):
    blank(shards / "part-1.safetensors", 0.41, 0.45)
    with pytest.raises(ModelError, match=r"part-1\.safetensors is damaged"):
        tiny_llm(shards)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int8])
def test_a_gap_within_one_matrix_at_a_real_width(tmp_path, dtype):
    file, generator = tmp_path / "file", torch.Generator().manual_seed(0)
    matrix = (torch.randn(64, 2048, generator=generator) * 30).to(dtype)
    for start, length in torch.rand(20, 2, generator=generator).tolist():
        save_file({"lm_head.weight": matrix}, file)
        blank(file, 0.1 + start / 3, 0.5 + length / 3)
        with pytest.raises(ModelError, match="run of zeros"):
            read_all(file)


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_either_nan_of_float8(tmp_path, code):
    codes = torch.tensor([[0x7E, 0xFE, 0x80, code]], dtype=torch.uint8)
    save_file({"weight_scale": codes.view(torch.float8_e4m3fn)}, tmp_path / "file")
    with pytest.raises(ModelError, match="weight_scale holds NaN"):
        read_all(tmp_path / "file")


def test_zeros_and_infinities_that_sound_weights_have(tmp_path):
    generator = torch.Generator().manual_seed(0)

    def values(*shape, keep=1.0, zero_rows=slice(0)):
        tensor = torch.randn(shape, generator=generator) * (torch.rand(shape, generator=generator) < keep)
        tensor[zero_rows] = 0
        return tensor

    tensors = {
        "a.padded_vocabulary.weight": values(64, 256, zero_rows=slice(50, None)),
        "b.new_layer.bias": torch.zeros(256),
        "b.new_layer.weight": torch.zeros(64, 256),
        "c.padded_both_ways.weight": torch.nn.functional.pad(values(40, 200), (0, 56, 0, 24)),
        **{f"d.pruned{keep}.weight": values(3000, 256, keep=keep, zero_rows=slice(0, None, 3)) for keep in (0.5, 0.05)},
        "e.dead_expert": values(4, 16, 256, zero_rows=slice(1, 3)),
        "f.untrained_norm.weight": torch.zeros(256),
        "g.sums_overflow.weight": torch.full((4, 256), 3e38),
        "g.sums_cancel.weight": torch.tensor([1.0, -1.0]).repeat(4, 128),
        "h.banning.bias": torch.tensor([0.0, -torch.inf]),
        "h.empty": torch.zeros(0, 4),
        "h.input_max": torch.tensor(torch.inf),
        "z.lora_A.weight": values(8, 256),
        "z.lora_B.weight": torch.zeros(256, 8),
    }
    save_file(tensors, tmp_path / "file")
    torch.testing.assert_close(read_all(tmp_path / "file"), tensors, atol=0, rtol=0)


def test_two_whole_sets_of_weights_are_refused_and_an_index_that_was_left_behind_is_not(shards, caplog):
    shutil.copy(SDAR / "model.safetensors", shards)
    with pytest.raises(ModelError, match=r"two sets of weights.* Remove model\.safetensors to use the shards"):
        tiny_llm(shards)
    (shards / "part-1.safetensors").unlink()
    assert_conforms(CASES, run_cases(tiny_llm(shards), CASES))
    assert "the index is ignored" in caplog.text


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("part-1.safetensors", None, r"has no part-1\.safetensors; download it again$"),
        ("part-1.safetensors", "Entry not found", r"part-1\.safetensors is truncated or damaged"),
        ("part-1.safetensors", "version https://git-lfs.github.com/spec/v1\n", r"part-1\.safetensors is a Git LFS"),
        (INDEX, None, rf"has part-0\.safetensors, .* but no {INDEX} .* download it again$"),
        (INDEX, "{}", f"{INDEX} lists no tensor"),
        (INDEX, '{"weight_map": {"lm_', f"{INDEX} is not valid JSON"),
        ("tokenizer.json", '{"version": "1.0", "tru', r"tokenizer\.json is not valid JSON"),
        ("tokenizer.json", "{}", r"tokenizer\.json cannot be read"),
        ("chat_template.jinja", "Entry not found", r"chat_template\.jinja never shows .* 'Entry not found'"),
        ("chat_template.jinja", "", r"chat_template\.jinja is empty"),
        ("chat_template.jinja", "{{ messages[0].role }}", r"chat_template\.jinja never shows"),
        ("chat_template.jinja", "\n{% for m in messages %}{{ m", r"chat_template\.jinja is not valid Jinja at line 2"),
    ],
)
def test_a_missing_or_spoiled_file(shards, file, text, cause):
    (shards / file).unlink() if text is None else (shards / file).write_text(text)
    with pytest.raises(ModelError, match=cause):
        tiny_llm(shards)


def test_no_weights_at_all_and_a_link_to_nothing(folder):
    for file in folder.glob("*.safetensors"):
        file.unlink()
    with pytest.raises(ModelError, match=r"has no model\.safetensors; download it again$"):
        tiny_llm(folder)
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").symlink_to("blob")
    with pytest.raises(ModelError, match=r"generation_config\.json is a link to a file that is gone"):
        tiny_llm(folder)


def test_a_shard_of_another_version_is_named(shards, caplog):
    save_file({UP: torch.ones(128, 64)}, shards / "part-1.safetensors")
    with pytest.raises(ModelError, match="is missing"):
        tiny_llm(shards)
    assert "part-1.safetensors lacks tensors that the index lists" in caplog.text


def test_a_vocabulary_and_merges_that_are_not_whole(folder, caplog):
    bpe = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    assert ModelFolder.find(str(folder)).tokenizer is None and "lacks tokenizer.json" in caplog.text
    merges = ["#version: 0.2\n", *(f"{a} {b}\n" for a, b in bpe["merges"])]
    (folder / "merges.txt").write_text("".join(merges))
    with pytest.raises(ModelError, match=r"no vocab\.json"):
        tiny_llm(folder)
    (folder / "vocab.json").write_text(json.dumps(bpe["vocab"])[:-9])
    with pytest.raises(ModelError, match=r"vocab\.json is not valid JSON"):
        tiny_llm(folder)
    (folder / "vocab.json").write_text(json.dumps(bpe["vocab"]))
    for newline in ("\n", "\r\n"):
        (folder / "merges.txt").write_text("".join(merges), newline=newline)
        assert tiny_llm(folder).engine.tokenizer
    for kept in (len(merges) // 2, len(merges) - 1):
        (folder / "merges.txt").write_text("".join(merges[:kept]))
        with pytest.raises(ModelError, match=r"merges\.txt is cut short.* Download it again"):
            tiny_llm(folder)


def test_half_of_a_wordpiece_vocabulary(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "vocab_size": 104}))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(95))]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    assert ModelFolder.find(str(tmp_path)).tokenizer.id_of("w94") == 99
    (tmp_path / "vocab.txt").write_text("\n".join(words[:50]))
    with pytest.raises(ModelError, match=r"vocab\.txt is cut short: it has 50 tokens"):
        tiny_llm(tmp_path)


def test_a_broken_template_is_named_where_it_is_and_another_can_replace_it(folder):
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    named = [{"name": "default", "template": settings["chat_template"]}, {"name": "tool_use", "template": "{% if"}]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": named}))
    with pytest.raises(ModelError, match=r"tokenizer_config\.json is not valid Jinja.* give another as chat_template"):
        tiny_llm(folder)
    with pytest.raises(ParameterError, match=r"^chat_template never shows"):
        tiny_llm(folder, chat_template="{{ message }}")
    assert tiny_llm(folder, chat_template="{{ messages[0].content | upper }}").prompts.chat(CHAT).text == "HI"


def test_a_template_that_fails_on_a_plain_chat_says_why_at_that_chat(folder):
    (folder / "chat_template.jinja").write_text("{{ mesages[0].content }}")
    llm = tiny_llm(folder)
    with pytest.raises(ParameterError, match=r"chat template refuses.*'mesages' is undefined"):
        llm.chat(CHAT)


def test_a_template_that_refuses_some_conversations_loads(folder):
    template = "{{ messages[2].content if messages | length > 2 else raise_exception('three turns') }}"
    (folder / "chat_template.jinja").write_text(template)
    assert tiny_llm(folder).prompts.chat(CHAT * 3).text == "hi"


def test_a_base_model_whose_template_is_blank_loads(folder):
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": ""}))
    with pytest.raises(ParameterError, match="has no chat template"):
        tiny_llm(folder).prompts.chat(CHAT)


@pytest.mark.parametrize("stray", [320, -1])
def test_an_end_of_text_id_outside_the_vocabulary(tmp_path, caplog, stray):
    folder = edited_copy(SDAR, tmp_path / "model", {"eos_token_id": stray})
    cause = f"eos_token_id {stray} in {folder / 'config.json'} is outside the vocabulary (0 to 319)"
    assert_conforms(CASES, run_cases(tiny_llm(folder), CASES))  # generation_config.json has the right ones
    assert cause in caplog.text
    (folder / "generation_config.json").unlink()
    with pytest.raises(ModelError) as refusal:
        tiny_llm(folder)
    assert str(refusal.value) == f"{cause}, so no answer could end"
    tiny_llm(folder, load_format="dummy")
