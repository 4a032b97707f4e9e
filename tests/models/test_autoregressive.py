"""Llama, Qwen2 and Qwen3 against transformers, on tiny random checkpoints."""

import json
import random

import pytest
import torch
import transformers

from tests.support import tiny_llm, token_ids
from unmask import ParameterError, SamplingParams

SIZES = {
    "vocab_size": 131,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "eos_token_id": None,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": ("Llama", {"attention_bias": True}),
    "llama3 rope": (
        "Llama",
        {"rope_parameters": LLAMA3 | {"rope_theta": 500.0, "original_max_position_embeddings": 32}},
    ),
    "qwen2 tied": ("Qwen2", {"tie_word_embeddings": True}),
    "qwen2 window 8": ("Qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    "qwen3": ("Qwen3", {"head_dim": 32}),
    "qwen3 yarn": (
        "Qwen3",
        {
            "head_dim": 32,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
    ),
}
PROMPTS = [random.Random(length).choices(range(131), k=length) for length in (1, 7, 8, 9, 20)]


def random_model(name):
    family, settings = MODELS[name]
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}Config")(**SIZES, **settings))
    for parameter_name, parameter in model.named_parameters():
        parameter.data.normal_(1 if "norm" in parameter_name else 0, 0.2)
    return model.eval()


def greedy(model, prompt, **settings):
    ids = torch.tensor([prompt])
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False, **settings)[
        0, len(prompt) :
    ].tolist()


@pytest.mark.parametrize("name", MODELS)
def test_tokens_and_log_probabilities_from_a_sharded_checkpoint(tmp_path, name):
    model = random_model(name)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    llm = tiny_llm(tmp_path, page_size=4, max_num_batched_tokens=7)
    for _ in range(2):  # a warm cache must not hide the prompt's rows
        outputs = llm.generate(PROMPTS, SamplingParams(max_tokens=12, logprobs=0, prompt_logprobs=0))
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        answer = output.outputs[0]
        assert answer.token_ids == greedy(model, prompt)
        ids = torch.tensor(prompt + answer.token_ids)
        expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]).flatten()
        entries = output.prompt_logprobs[1:] + answer.logprobs
        assert [entry[token].logprob for token, entry in zip(ids[1:].tolist(), entries, strict=True)] == pytest.approx(
            expected.tolist(), abs=1e-3
        )
    text = ids[1:].tolist()  # several forwards' worth
    assert llm.score(prompt[:1], [text, text[:7]]) == pytest.approx(
        [sum(expected.tolist()[:n]) for n in (99, 7)], abs=3e-3
    )
    cached = llm.generate(PROMPTS, SamplingParams(max_tokens=12))
    assert token_ids(cached) == token_ids(outputs)
    assert [output.num_cached_tokens for output in cached] == [0, 4, 4, 8, 16]  # the last row always runs


def test_the_older_spelling_of_rope_scaling(tmp_path):
    model = random_model("llama3 rope")
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope})
    )
    assert token_ids(tiny_llm(tmp_path).generate(PROMPTS[-1], SamplingParams(max_tokens=12))) == [
        [greedy(model, PROMPTS[-1])]
    ]


def test_defaults_come_from_the_generation_config_and_diffusion_settings_are_refused(tmp_path):
    model = random_model("qwen3")
    plain = greedy(model, PROMPTS[-1])
    model.generation_config.repetition_penalty = 3.0
    model.save_pretrained(tmp_path)
    llm = tiny_llm(tmp_path)
    penalized, overridden = llm.generate(
        [PROMPTS[-1]] * 2, [SamplingParams(max_tokens=12, repetition_penalty=r) for r in (None, 1)]
    )
    assert penalized.outputs[0].token_ids == greedy(model, PROMPTS[-1]) != plain == overridden.outputs[0].token_ids
    for name, value in {"block_size": 4, "commit": "apd", "edit_threshold": 0.5, "steps": 2, "threshold": 0.5}.items():
        with pytest.raises(ParameterError, match=f"{name} cannot be honoured: this model is autoregressive"):
            llm.generate([1], SamplingParams(**{name: value}))
    with pytest.raises(ParameterError, match="no tokenizer"):
        llm.generate("text")


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_half_precision_weights_are_kept_as_stored_and_computed_in_float32(tmp_path, stored):
    random_model("qwen3").to(stored).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    llm = tiny_llm(tmp_path)
    assert token_ids(llm.generate(PROMPTS, SamplingParams(max_tokens=12))) == [[greedy(model, p)] for p in PROMPTS]
    assert llm.engine.model.embedding.nbytes < 131 * 48 * 4
