"""The usual controls: each step against a plain loop over the model's own logits, and what holds of whole answers."""

import random
import re
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.diffusion_gemma import tiny
from tests.models.test_autoregressive import random_model
from tests.support import DATA, tiny_llm, token_ids
from unmask import LLM, ParameterError, SamplingParams
from unmask.cli.main import run
from unmask.engine.worker.warm_up import warm_up
from unmask.kernels.interface import Stat

PROMPTS = [list(range(20 + n, 29 + 3 * n)) for n in range(4)]
FREE = SamplingParams(max_tokens=18, ignore_eos=True, temperature=0, seed=0)
WAYS = {
    "static": ("sdar", {"commit": "static", "steps": 2}),
    "one shot": ("llada", {"steps": 1}),
    "edits": ("llada2_1", {"commit": "threshold", "threshold": 0.3, "edit_threshold": 0.0, "max_edit_steps": 3}),
    "open blocks": ("sdar", {"commit": "threshold", "threshold": 0.1, "max_open_blocks": 3, "open_block_threshold": 0}),
    "any order": ("dream", {"commit": "ancestral", "steps": 6}),
    "refine": ("a2d_bd3lm", {"commit": "refine", "steps": 3}),
    "shifted": ("fast_dllm_v2", {}),
    "autoregressive": ("llama", {}),
    "canvas": ("gemma", {}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    llama = tmp_path_factory.mktemp("llama")
    model = random_model("llama")
    model.config.eos_token_id = model.generation_config.eos_token_id = 130  # The tokenizer's is past its vocabulary.
    model.save_pretrained(llama)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(DATA / "sdar" / name, llama)
    (llama / "generation_config.json").write_text('{"eos_token_id": 2}')  # the tokenizer's is past this vocabulary
    return {"gemma": tiny.build(tmp_path_factory.mktemp("gemma")), "llama": llama}


@pytest.fixture(params=WAYS)
def way(request, folders, monkeypatch):
    """An engine whose chunks cut through blocks, and a way to decode on it."""
    monkeypatch.setattr("unmask.engine.worker.head.chunk_rows", lambda *_: 7)
    family, settings = WAYS[request.param]
    return tiny_llm(folders.get(family, DATA / family), page_size=4), replace(FREE, **settings)


def expected_distribution(logits, request, prompt, position, temperature, llm):
    """vLLM's order, one token at a time."""
    params, cap, mask = request.params, llm.engine.model.soft_cap, llm.engine.scheme.mask_id
    answer = {p: t for p, t in enumerate(request.tokens) if len(prompt) <= p < len(prompt) + params.max_tokens}
    counts = Counter(t for p, t in answer.items() if p != position and t != mask and t not in request.stop_ids)
    values = []
    for token, x in enumerate(logits):
        x = (cap * np.tanh(x / cap) if cap else x) + params.logit_bias.get(token, 0)
        if token != mask and token in request.tokens:
            x = x * params.repetition_penalty if x < 0 else x / params.repetition_penalty
        x -= params.frequency_penalty * counts[token] + params.presence_penalty * (counts[token] > 0)
        early = token in request.stop_ids and position - len(prompt) < params.min_tokens
        values.append(-np.inf if early or token not in (params.allowed_token_ids or [token]) else x)
    weights = np.exp((np.array(values) - max(values)) / (temperature or 1))
    if temperature:
        best = max(weights[token] for token in range(len(weights)) if token != mask)
        kept = [weight for weight in sorted(weights, reverse=True) if weight >= params.min_p][: params.top_k or None]
        last = next(weight for i, weight in enumerate(kept) if sum(kept[: i + 1]) >= params.top_p * sum(kept))
        weights[weights < min(last, best)] = 0
    return weights / weights.sum()


def test_every_proposal_comes_from_the_distribution_that_a_plain_loop_gives(way):
    (llm, free), rng = way, random.Random(0)
    engine, head, checked = llm.engine, llm.engine.runner.head, Counter()
    vocabulary = range(engine.model.vocab_size)
    penalties = {} if engine.model.soft_cap else {"presence_penalty": 1.5, "frequency_penalty": -0.7}
    bias = {token: rng.uniform(-4, 4) for token in rng.sample(vocabulary, 100)}
    each = [
        replace(free, **penalties, logit_bias=bias, temperature=1.7, min_p=0.2, top_p=0.8, top_k=0),
        replace(free, temperature=0.9, top_p=1, top_k=0),
        replace(free, allowed_token_ids=rng.sample(vocabulary, 30), logit_bias=bias, top_p=1, top_k=0),
        replace(free, stop_token_ids=[40], logit_bias={40: 100}, min_tokens=9, min_p=0.01, top_k=3, temperature=3),
    ]
    if penalties:
        each[2] = replace(each[2], frequency_penalty=2, repetition_penalty=1.4)
    propose = head.propose

    def checking(hidden, rows, batch):
        logits = torch.empty(len(rows), len(vocabulary))
        engine.model.logits(hidden[rows], logits)
        proposals = propose(hidden, rows, batch)
        for row, stats in enumerate(proposals.packed.tolist()):
            block = batch.blocks[batch.block_of[row]]
            number = int(block.request.id.removeprefix("request-"))
            own = logits[row].double().numpy(), block.request, PROMPTS[number], batch.positions[row], block.temperature
            expected = expected_distribution(*own, llm)
            entropy = -sum(p * np.log(p) for p in expected if p)
            assert stats[Stat.PROBABILITY] == pytest.approx(expected[int(stats[Stat.TOKEN])], rel=2e-3)
            assert stats[Stat.ENTROPY] == pytest.approx(entropy, abs=2e-3)
            checked[number] += 1
        return proposals

    head.propose = checking
    outputs = llm.generate(PROMPTS, each)
    head.propose = propose
    assert len(checked) == 4 and set(outputs[2].outputs[0].token_ids) <= set(each[2].allowed_token_ids)
    assert (len(outputs[3].outputs[0].token_ids), outputs[3].outputs[0].finish_reason) == (10, "stop")
    assert token_ids(outputs) == [token_ids(llm.generate(*pair))[0] for pair in zip(PROMPTS, each, strict=True)]


def test_a_request_without_controls_keeps_every_bit_beside_those_with_them(way):
    llm, free = way
    free, seen, commit = replace(free, temperature=0.8, cache_salt="free"), [], llm.engine.sampler.commit

    def recording(batch, stats):
        seen.extend(stats[batch.per_request(lambda params: params.cache_salt == "free")].tolist())
        return commit(batch, stats)

    llm.engine.sampler.commit = recording
    llm.generate(PROMPTS[1], free)
    alone, seen[:] = list(seen), []
    other = replace(free, cache_salt=None, logit_bias={5: 3}, min_p=0.3, min_tokens=3, bad_words=["a b"])
    llm.generate(PROMPTS[:3], [other, free, other])
    assert seen == alone


def spelled(ids, word):
    return any(ids[start : start + len(word)] == word for start in range(len(ids)))


def test_a_bad_word_never_appears_in_whatever_order_its_tokens_are_written(way):
    """With four tokens to choose from, free answers are full of these words."""
    llm, free = way
    tokenizer = llm.engine.tokenizer
    spell = {text: tokenizer.encode(text, add_special_tokens=False) for text in ("Q", "QQ", "QZ", "ZXZ", "J", "X", "Z")}
    words, letters = ["QQ", "QZ", "ZXZ"], [spell[letter][0] for letter in "QZXJ"]
    assert all(len(ids) == len(text) for text, ids in spell.items())
    bias = dict(zip(letters, [9, 9, 9, 0], strict=True))
    free = replace(free, allowed_token_ids=letters, logit_bias=bias, temperature=20, top_p=1, top_k=0, n=4)
    found = []
    for params in (free, replace(free, bad_words=words), replace(free, bad_words=[*words, "X"])):
        answers = [ids for own in token_ids(llm.generate(PROMPTS, params)) for ids in own]
        assert {len(ids) for ids in answers} == {free.max_tokens}
        found.append({word for word in [*words, "X", "Q"] for ids in answers if spelled(ids, spell[word])})
    assert found[0] & set(words) and found[1] <= {"X", "Q"} and found[2] <= {"Q"} and found[1]


def test_counts_and_biases_follow_a_request_through_preemption_to_another_slot():
    each = [replace(FREE, max_tokens=24, frequency_penalty=2 - n, logit_bias={50 + n: 9}) for n in range(4)]
    tight = tiny_llm(page_size=4, num_pages=18, max_num_seqs=3)
    alone = [token_ids(tiny_llm().generate(*pair))[0] for pair in zip(PROMPTS, each, strict=True)]
    assert token_ids(tight.generate(PROMPTS, each)) == alone and tight.engine.stats().preemptions


def test_padded_chunks_under_a_soft_cap_change_nothing_and_record_no_graph(folders):
    each = [replace(FREE, logit_bias={40 + n: 5} if n % 2 else None, logprobs=1, block_size=5) for n in range(4)]
    llm = tiny_llm(folders["gemma"], max_num_batched_tokens=64)
    expected = [output.outputs[0].logprobs for output in llm.generate(PROMPTS, each)]
    assert expected == [llm.generate(*pair)[0].outputs[0].logprobs for pair in zip(PROMPTS, each, strict=True)]
    runner = llm.engine.runner
    runner.use_static_buffers()
    warm_up(runner)
    captures = runner.graphs.captures
    assert [output.outputs[0].logprobs for output in llm.generate(PROMPTS, each)] == expected
    assert runner.graphs.captures == captures


def test_a_step_sends_no_more_for_a_long_answer_than_for_a_short_one():
    llm, sent = tiny_llm(), []
    staging, controls = llm.engine.runner.head._staging, {"logit_bias": dict.fromkeys(range(200), 1), "min_p": 0.1}
    staging.upload = lambda: sent.append(staging._used)
    llm.generate(PROMPTS[0], replace(FREE, max_tokens=200, frequency_penalty=1, bad_words=["QZ"], **controls))
    assert max(sent[-40:]) <= max(sent[5:45]) < sent[0] / 2


def test_a_stop_string_counts_only_after_min_tokens():
    llm, free = LLM("demo"), SamplingParams(stop=[" "])
    chat = [{"role": "user", "content": "sort 7 3 9 1"}]
    texts = [llm.chat(chat, replace(free, min_tokens=n))[0].outputs[0].text for n in (0, 1, 2, 4)]
    assert texts == ["1", "1", "1 3", "1 3 7"]


def test_the_controls_are_flags(capsys):
    seven = LLM("demo").engine.tokenizer.encode("7")[-1]
    flags = [
        "--logit-bias",
        f'{{"{seven}": 100}}',
        "--bad-words",
        "777",
        "--presence-penalty",
        "-1",
        "--max-tokens",
        "4",
    ]
    assert run(["generate", "--chat", "--min-tokens", "4", "--commit", "left_to_right", *flags, "sort 7 3 9 1"]) == 0
    assert re.fullmatch("77[^7]7\n", capsys.readouterr().out)


def test_a_reasoning_model_thinks_freely_and_its_answer_is_held_to_the_controls():
    llm, messages = LLM("demo-reasoning"), [{"role": "user", "content": "12 + 30 + 7"}]
    one = llm.engine.tokenizer.encode("1", add_special_tokens=False)
    free = llm.chat(messages)[0].outputs[0]
    stops = list(llm.engine.scheme.stop_ids)
    params = SamplingParams(allowed_token_ids=one + stops, logit_bias=dict.fromkeys(stops, 100), min_tokens=5)
    held = llm.chat(messages, params)[0].outputs[0]
    assert free.reasoning and (held.reasoning, held.text) == (free.reasoning, "11111")


def test_gaps_are_held_to_the_controls_and_the_given_text_is_not_counted():
    llm = tiny_llm(DATA / "llada")
    q, z = (llm.engine.tokenizer.encode(letter, add_special_tokens=False)[0] for letter in "QZ")
    params = SamplingParams(allowed_token_ids=[q, z], logit_bias={q: 100}, bad_words=["QX"], temperature=0)
    assert llm.infill("a<gap:2>X<gap>b", params)[0].outputs[0].text == "aQZXQb"
    plain, counted = (replace(FREE, max_tokens=None, frequency_penalty=penalty) for penalty in (0, 2))
    (token,) = token_ids(llm.infill("QQ<gap>ZZ", replace(plain, allowed_token_ids=[q, z])))
    assert token_ids(llm.infill("QQ<gap>ZZ", replace(counted, allowed_token_ids=[q, z]))) == [token]


@pytest.mark.parametrize(
    "given",
    [
        {"logit_bias": {1: 101}},
        {"logit_bias": {"one": 1}},
        {"logit_bias": {1: True}},
        {"logit_bias": {1: float("nan")}},
        {"logit_bias": {10**6: 1}},
        {"presence_penalty": 2.1},
        {"min_p": 1.1},
        {"min_tokens": 9, "max_tokens": 8},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [-1]},
        {"allowed_token_ids": [7], "stop_token_ids": [7], "min_tokens": 1},
        {"bad_words": [" "]},
        {"bad_words": ["\ud83d"]},
    ],
)
def test_a_bad_value_is_refused_by_name(given):
    with pytest.raises(ParameterError) as caught:
        tiny_llm().generate(PROMPTS[0], SamplingParams(**given))
    assert caught.value.param == next(iter(given))


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty"])
def test_a_canvas_of_noise_has_nothing_to_count(folders, name):
    llm = tiny_llm(folders["gemma"])
    assert llm.generate(PROMPTS[0], replace(FREE, **{name: 0}))
    with pytest.raises(ParameterError, match=f"{name} cannot be honoured"):
        llm.generate(PROMPTS[0], replace(FREE, **{name: 1}))
