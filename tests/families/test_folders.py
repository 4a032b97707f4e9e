"""Folders load as they are published: their special tokens, their tokenizers, and their variants."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.families.support import FOLDERS, llm_of, raw_logits
from tests.support import DATA, edited_copy, load_cases, tiny_llm, token_ids
from unmask import ParameterError, SamplingParams
from unmask.mixins import SamplerMixin


@pytest.mark.parametrize("family", FOLDERS)
def test_the_mask_and_stop_ids_are_the_references(family):
    reference, scheme = json.loads((DATA / family / "cases.json").read_text()), llm_of(family).engine.scheme
    assert (scheme.mask_id, scheme.stop_ids) == (reference["mask_token_id"], set(reference["eos_token_ids"]))


@pytest.mark.parametrize(("family", "turn_end"), [("llada", 313), ("dream", 310), ("llada2", 313)])
def test_chat_stops_at_a_turn_end_that_no_config_lists_and_generate_does_not(family, turn_end):
    class EndsEveryTurn(SamplerMixin):
        def postprocess(self, batch, output):
            super().postprocess(batch, output)
            output.tokens[:] = turn_end

    llm, params = tiny_llm(DATA / family, sampler_mixins=[EndsEveryTurn]), SamplingParams(max_tokens=4)
    (chat,) = llm.chat([{"role": "user", "content": "hi"}], params)
    assert (chat.outputs[0].token_ids, chat.outputs[0].stop_reason) == ([turn_end], turn_end)
    assert token_ids(llm.generate(chat.prompt_token_ids, params)) == [[[turn_end] * 4]]


def test_dreams_tokenizer_loads_from_its_vocabulary_and_merges_without_its_remote_code(tmp_path):
    folder = edited_copy(DATA / "dream", tmp_path / "dream")
    bpe = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(bpe["vocab"]))
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in bpe["merges"]]
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]), encoding="utf-8")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"], template = None, config["chat_template"]
    remote = {"tokenizer_class": "DreamTokenizer", "auto_map": {"AutoTokenizer": ["tokenization_dream.Dream", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | remote))
    (folder / "chat_template.jinja").write_text(template)

    llm, case = tiny_llm(folder), load_cases("dream")[-1]
    (output,) = llm.chat(case["messages"], SamplingParams(**case["params"]))
    assert (output.prompt_token_ids, output.outputs[0].text) == (case["prompt_token_ids"], case["output_text"])
    assert (llm.engine.scheme.mask_id, llm.prompts.tokenizer.turn_end_ids) == (312, {310})


def test_the_user_overrides_the_name_with_a_variant_that_exists():
    assert tiny_llm(DATA / "llada2_1", variant="2.0").engine.scheme.defaults.edit_threshold is None
    with pytest.raises(ParameterError, match=r"it has '2\.0' and '2\.1'"):
        tiny_llm(DATA / "llada2", variant="mdlm")
    with pytest.raises(ParameterError, match="it has none"):
        tiny_llm(DATA / "sdar", variant="mdlm")


def test_tiny_a2d_on_qwen2_has_the_logits_of_fast_dllms_qwen2_network(tmp_path):
    config = {"model_type": "a2d-qwen2", "architectures": ["A2DQwen2LMHeadModel"], "mask_token_id": 319}
    llm = tiny_llm(edited_copy(DATA / "fast_dllm_v2", tmp_path / "bd3lm", config))
    step = load_file(DATA / "fast_dllm_v2" / "first_step.safetensors")
    logits = raw_logits(llm.engine.model, step["input_ids"][0], step["attention_mask"])
    torch.testing.assert_close(logits, step["logits"][0], atol=1e-3, rtol=0)
