"""Hybrid reasoning against a dense, uncached loop over transformers' Qwen3, on random weights."""

import random
from collections import Counter

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support import SDAR, edited_copy, tiny_llm
from unmask import ContextLengthError, ModelError, ParameterError, SamplingParams
from unmask.sampler.random import Stream, random_bits, uniform

MASK, STOPS = 311, (308, 310)
# Tokens that these random weights often write, so that every branch is taken.
THINK, END, PADDING, SIZES = 312, 60, 87, {2: 82, 3: 292, 6: 24}
SECTION = {
    "mode": "adaptive",
    "block_sizes": list(SIZES),
    "size_token_ids": SIZES,
    "prompt_attention": "causal",
    "think_token_id": THINK,
    "end_think_token_id": END,
    "thought_pad_token_id": PADDING,
}
PROMPTS = [random.Random(seed).choices(range(300), k=3 + seed) for seed in range(10)]


@pytest.fixture(scope="module")
def network():
    config = transformers.Qwen3Config.from_json_file(SDAR / "config.json")
    config._attn_implementation = "sdpa"
    model = transformers.Qwen3ForCausalLM(config).eval()
    model.load_state_dict(load_file(SDAR / "model.safetensors"))
    return model


def folder_with(tmp_path, **changes):
    return edited_copy(SDAR, tmp_path / "model", {"reasoning": SECTION | changes})


class Dense:
    def __init__(self, network, prompt, attention, context):
        self.network, self.ids, self.context = network, list(prompt), context
        self.blocks = [(0, len(prompt))] * (attention == "bidirectional")
        self.thoughts, self.ended_itself = [], False

    @torch.no_grad()
    def logits(self):
        visible = torch.ones(len(self.ids), len(self.ids)).tril().bool()
        for start, end in self.blocks:
            visible[start:end, start:end] = True
        return self.network(torch.tensor([self.ids]), attention_mask=visible[None, None]).logits[0]

    def denoise(self, size):
        masks = list(range(len(self.ids), len(self.ids) + size))
        self.blocks.append((masks[0], masks[0] + size))
        self.ids += [MASK] * size
        while masks:
            confidence, best = self.logits().softmax(-1).index_fill(1, torch.tensor(MASK), 0).max(-1)
            for position in [p for p in masks if confidence[p] > 0.4] or [max(masks, key=lambda p: confidence[p])]:
                self.ids[position] = best[position].item()
                masks.remove(position)
        return self.ids[-size:]

    def adaptive(self):
        self.ids.append(THINK)
        while len(self.thoughts) < 48:
            logits = self.logits()[-1]
            token, size = max([(END, 0), *((token, size) for size, token in SIZES.items())], key=lambda o: logits[o[0]])
            self.ended_itself = token == END
            if token == END or self.context - (len(self.ids) + 1 + size) < 8:
                break
            self.ids.append(token)
            self.thoughts.append(self.denoise(size))
        self.ids.append(END)

    def fixed(self, size):
        self.ids.append(THINK)
        while len(self.thoughts) < 40 and self.context - (len(self.ids) + size) >= 8 and not self.ended_itself:
            self.thoughts.append(self.denoise(size))
            self.ended_itself = END in self.thoughts[-1]
        self.ids += [END] * (not self.ended_itself)

    def answer(self, limit, penalty):
        answer = []
        while len(answer) < limit and len(self.ids) < self.context:
            logits = self.logits()[-1].index_fill(0, torch.tensor(MASK), -torch.inf)
            for token in set(answer):
                logits[token] *= penalty if logits[token] < 0 else 1 / penalty
            self.ids.append(token := logits.argmax().item())
            if token in STOPS:
                break
            answer.append(token)
        return answer


def compare(network, folder, think, attention="causal", context=48, prompts=PROMPTS):
    """Returns the dense runs. The engine runs the prompts in one batch, on a tight pool, cold and then cached."""
    params = SamplingParams(threshold=0.4, max_tokens=9, repetition_penalty=1.8)
    llm = tiny_llm(folder, max_model_len=context, page_size=4, num_pages=context // 2, max_num_batched_tokens=20)
    outputs, again = llm.generate(prompts, params), llm.generate(prompts, params)
    decode, runs = llm.engine.tokenizer.decode, []
    for prompt, output, cached in zip(prompts, outputs, again, strict=True):
        runs.append(dense := Dense(network, prompt, attention, context))
        think(dense)
        thinking = len(dense.ids) - len(prompt)
        expected, answer = dense.answer(9, 1.8), output.outputs[0]
        assert (answer.token_ids, answer.text) == (dense.ids[len(prompt) :], decode(expected))
        cut = [
            ids[: ids.index(END)] if END in ids and dense.ids[len(prompt) + 1] not in SIZES.values() else ids
            for ids in dense.thoughts
        ]
        texts = [decode([token for token in ids if token != PADDING]) for ids in cut]
        assert [(t.size, t.text) for t in answer.thoughts] == list(zip(map(len, dense.thoughts), texts, strict=True))
        assert answer.thinking_ended_itself == dense.ended_itself
        assert [phase.tokens for phase in answer.phases.values()] == [thinking, len(answer.token_ids) - thinking]
        assert cached.outputs == output.outputs
    return runs


@pytest.mark.parametrize("attention", ["causal", "bidirectional"])
def test_adaptive_thoughts(network, tmp_path, attention):
    runs = compare(network, folder_with(tmp_path, prompt_attention=attention), Dense.adaptive, attention)
    assert {run.ended_itself for run in runs} == {True, False}
    assert {len(thought) for run in runs for thought in run.thoughts} == set(SIZES)


@pytest.mark.parametrize("attention", ["causal", "bidirectional"])
def test_fixed_slots(network, tmp_path, attention):
    folder = folder_with(tmp_path, mode="fixed", block_sizes=[8], prompt_attention=attention)
    runs = compare(network, folder, lambda dense: dense.fixed(8), attention)
    assert {run.ended_itself for run in runs} == {True, False}


@pytest.mark.parametrize(("mode", "limit"), [("adaptive", 48), ("fixed", 40)])
def test_thinking_is_closed_at_its_limit(tmp_path, mode, limit):
    def never_end(tensors):
        tensors["lm_head.weight"][313] = tensors["lm_head.weight"][82]  # a tie goes to the lower id

    section = SECTION | {"mode": mode, "block_sizes": [2], "end_think_token_id": 313}
    llm = tiny_llm(edited_copy(SDAR, tmp_path / "model", {"reasoning": section}, never_end))
    answer = llm.generate([1], SamplingParams(max_tokens=3, ignore_eos=True))[0].outputs[0]
    assert (len(answer.thoughts), answer.thinking_ended_itself, answer.token_ids[-4]) == (limit, False, 313)


def test_plain_continuation_in_blocks_of_drawn_sizes(network, tmp_path):
    llm, sizes = tiny_llm(folder_with(tmp_path)), Counter()
    each = [
        SamplingParams(block_size_weights={5: 1, "2": 3, 7: 0}, seed=s, threshold=0.4, max_tokens=20, ignore_eos=True)
        for s in range(10)
    ]
    for seed, (prompt, output) in enumerate(zip(PROMPTS, llm.generate(PROMPTS, each), strict=True)):
        dense = Dense(network, prompt, "causal", 256)
        while len(dense.ids) < len(prompt) + 20:
            draw = uniform(random_bits(seed, [0], 0, Stream.SAMPLE), len(dense.ids), 0, Stream.BLOCK_SIZE)
            sizes[len(dense.denoise(2 if draw < 0.75 else 5))] += 1
        assert output.outputs[0].token_ids == dense.ids[len(prompt) :][:20]
        assert not output.outputs[0].thoughts
    assert 2 * sizes[5] < sizes[2] < 5 * sizes[5]


def test_only_the_ratios_of_the_weights_matter(tmp_path):
    each = [SamplingParams(block_size_weights={4: weight}, seed=0, max_tokens=40) for weight in (1, 5e-324)]
    plain, tiny = tiny_llm(folder_with(tmp_path)).generate([[1], [1]], each)
    assert plain.outputs == tiny.outputs


def test_a_stream_only_grows_and_stops_apply_to_the_answer_alone(tmp_path):
    llm = tiny_llm(folder_with(tmp_path), max_model_len=64)
    plain = next(o for o in llm.generate(PROMPTS, SamplingParams(max_tokens=8)) if len(o.outputs[0].thoughts) > 1)
    answer = plain.outputs[0]
    in_thought = next(token for token in answer.token_ids[2:] if token not in answer.token_ids[-8:])
    params = SamplingParams(max_tokens=8, stop_token_ids=[in_thought], stop=[answer.thoughts[0].text])
    steps = [output.outputs[0] for _, output in llm.stream([plain.prompt_token_ids], params, "drafts")]
    assert steps[-1] == answer and any(step.draft for step in steps)
    assert all(
        answer.reasoning.startswith(step.reasoning or "") and answer.text.startswith(step.text) for step in steps
    )
    assert all(phase.seconds > 0 for phase in answer.phases.values())


def test_thinking_is_switched_off_by_the_setting_or_by_the_template_variable(tmp_path):
    llm, turn = tiny_llm(folder_with(tmp_path)), [{"role": "user", "content": "hi"}]
    by_setting = llm.chat(turn, SamplingParams(thinking=False, seed=0, max_tokens=8))[0].outputs
    by_variable = llm.chat(turn, SamplingParams(seed=0, max_tokens=8), chat_template_kwargs={"enable_thinking": False})
    assert by_setting == by_variable[0].outputs and THINK not in by_setting[0].token_ids


def test_what_cannot_be_honoured(tmp_path):
    llm = tiny_llm(folder_with(tmp_path), max_model_len=32)
    for name, value in {
        "block_size": 4,
        "edit_threshold": 0.5,
        "max_open_blocks": 2,
        "commit": "refine",
        "logprobs": 1,
    }.items():
        with pytest.raises(ParameterError, match=f"{name} cannot be honoured"):
            llm.generate([1], SamplingParams(**{name: value}))
    with pytest.raises(ContextLengthError, match="no room"):
        llm.generate([1] * 30)
    assert llm.generate([1] * 29, SamplingParams(ignore_eos=True))[0].outputs[0].token_ids[:2] == [THINK, END]
    for settings in ({"thinking": True}, {"block_size_weights": {4: 1}}):
        with pytest.raises(ParameterError, match="cannot be honoured"):
            tiny_llm().generate([1], SamplingParams(**settings))
    for weights in ({}, {0: 1}, {"x": 1}, {4: -1}, {4: 0}, {4: "1"}, {4: float("nan")}, {2.5: 1}):
        with pytest.raises(ParameterError, match="block_size_weights must"):
            SamplingParams(block_size_weights=weights)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mode": "free"}, "'mode'"),
        ({"block_sizes": [4]}, "has no '4'"),
        ({"think_token_id": 999}, "must be a token id"),
        ({"mode": "fixed"}, "one size"),
    ],
)
def test_a_faulty_reasoning_section(tmp_path, change, cause):
    with pytest.raises(ModelError, match=cause):
        tiny_llm(folder_with(tmp_path, **change))
