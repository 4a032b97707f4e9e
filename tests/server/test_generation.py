"""The official client gets, plain or streamed, what the engine gives offline."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from tests.server.support import HELLO, MODEL, gated, joined, serving
from tests.support import DATA, SDAR, edited_copy, tiny_llm
from unmask import SamplingParams

SETTINGS = [
    {},
    {"n": 3, "temperature": 1.3, "top_k": 20, "top_p": 0.9},
    {"stop": ["e", "th"], "n": 2},
    {"commit": "apd", "block_size": 8, "apd_aggressiveness": 0.3},
    {"commit": "static", "steps": 2, "edit_threshold": 0.2, "max_open_blocks": 2},
    {"max_tokens": 1},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_completions_equal_offline_and_streams_join_to_them(server, offline, settings):
    fields, prompts = {"seed": 7, "max_tokens": 30} | settings, ["once upon", "déjà vu"]
    outputs = offline.generate(prompts, SamplingParams(**fields))
    answers = [answer for output in outputs for answer in output.outputs]
    plain = server.complete(prompts, **fields)
    assert [(c.index, c.text, c.finish_reason) for c in plain.choices] == [
        (index, answer.text, answer.finish_reason) for index, answer in enumerate(answers)
    ]
    assert plain.usage.prompt_tokens == sum(len(output.prompt_token_ids) for output in outputs)
    assert plain.usage.completion_tokens == sum(len(answer.token_ids) for answer in answers)
    chunks = list(server.complete(prompts, stream=True, stream_options={"include_usage": True}, **fields))
    assert joined(chunks, lambda choice: choice.text) == [answer.text for answer in answers]
    assert joined(chunks, lambda choice: choice.finish_reason) == [answer.finish_reason for answer in answers]
    assert not chunks[-1].choices and chunks[-1].usage.total_tokens == plain.usage.total_tokens
    assert all(chunk.to_dict()["usage"] is None for chunk in chunks[:-1])


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_chat_equals_offline_and_streams_join_to_it(server, offline, settings):
    fields = {"seed": 3, "max_tokens": 30} | settings
    answers = offline.chat(HELLO, SamplingParams(**fields))[0].outputs
    plain = server.chat(**fields)
    assert [(c.message.content, c.finish_reason) for c in plain.choices] == [(a.text, a.finish_reason) for a in answers]
    chunks = list(server.chat(stream=True, **fields))
    assert joined(chunks, lambda choice: choice.delta.content) == [answer.text for answer in answers]
    assert joined(chunks, lambda choice: choice.delta.role) == ["assistant"] * len(answers)


def test_concurrent_requests_keep_their_own_settings(server, offline):
    each = [{"seed": seed, "max_tokens": 20} | SETTINGS[seed % len(SETTINGS)] for seed in range(24)]
    outputs = offline.generate(["hello"] * len(each), [SamplingParams(**fields) for fields in each])
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda fields: server.complete(**fields), each))
    assert [[c.text for c in reply.choices] for reply in replies] == [[a.text for a in o.outputs] for o in outputs]


def test_prompts_may_be_token_ids_and_echo_returns_them(server):
    ids = server.http.post("/tokenize", json={"prompt": "hello"}).json()["tokens"]
    assert server.http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": "hello"}
    text = server.complete("hello", seed=1, max_tokens=8).choices[0].text
    assert server.complete(ids, seed=1, max_tokens=8).choices[0].text == text
    assert [c.text for c in server.complete([ids, ids], seed=1, max_tokens=8, echo=True).choices] == [
        f"hello{text}"
    ] * 2


def test_the_model_and_its_tokenizer_are_described(server, offline):
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [(MODEL, 256)]
    assert server.client.models.retrieve(MODEL).id == MODEL
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|endoftext|>"
    counted = server.http.post("/tokenize", json={"messages": HELLO}).json()
    assert counted["tokens"] == offline.prompts.chat(HELLO).token_ids
    assert counted["count"] == server.chat(max_tokens=1).usage.prompt_tokens


def test_usage_counts_cached_tokens(server):
    usages = [server.complete(list(range(100, 140)), max_tokens=4).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 32]


def test_logprobs_are_the_offline_ones_plain_and_streamed(server, offline):
    fields = {"seed": 5, "max_tokens": 10, "ignore_eos": True}
    answer = offline.chat(HELLO, SamplingParams(logprobs=2, **fields))[0].outputs[0]
    content = server.chat(logprobs=True, top_logprobs=2, **fields).choices[0].logprobs.content
    for got, token, entry in zip(content, answer.token_ids, answer.logprobs, strict=True):
        assert (got.token, got.logprob) == (entry[token].decoded_token, entry[token].logprob)
        assert [top.logprob for top in got.top_logprobs] == sorted((p.logprob for p in entry.values()), reverse=True)[
            :2
        ]
    chunks = server.chat(stream=True, logprobs=True, top_logprobs=2, **fields)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == content
    plain = server.complete(logprobs=1, **fields).choices[0].logprobs
    pieces = [chunk.choices[0].logprobs for chunk in server.complete(stream=True, logprobs=1, **fields)]
    for name, values in plain.model_dump().items():
        assert len(values) == 10 and [value for piece in pieces for value in getattr(piece, name)] == values


def test_logprobs_place_and_spell_parts_of_characters_and_hidden_tokens(server, offline):
    encode, end = (lambda text: offline.prompts.encode(text, False)), 308
    script = [*encode("🙂"), end, *encode("é"), *encode("x")]
    assert len(script) == 8
    fields = {"max_tokens": 8, "ignore_eos": True, "extra_args": {"script": script, "start": 4}}
    choice = server.complete([1, 2, 3, 4], logprobs=0, **fields).choices[0]
    assert (choice.text, choice.logprobs.text_offset) == ("🙂éx", [0, 0, 0, 0, 1, 1, 1, 2])
    chunks = server.complete([1, 2, 3, 4], stream=True, logprobs=0, block_size=1, **fields)
    assert [at for chunk in chunks for at in chunk.choices[0].logprobs.text_offset] == choice.logprobs.text_offset
    fields["extra_args"]["start"] = len(offline.prompts.chat(HELLO).token_ids)
    content = server.chat(logprobs=True, top_logprobs=20, **fields).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in content).decode() == f"🙂{content[4].token}éx"
    assert all(top.bytes for entry in content for top in entry.top_logprobs)


def test_text_is_sent_in_the_step_that_settles_it(server, offline):
    with gated() as (gate, fields):
        fields["extra_args"] |= {"script": offline.prompts.encode("x", False), "start": 4}
        with server.complete([1, 2, 3, 4], stream=True, commit="static", steps=1, **fields) as stream:
            for _ in range(3):
                gate.allow(1)
                assert next(stream).choices[0].text == "xxxx"


def test_drafts_show_every_step_with_masks_and_edits(server, offline):
    fields = {"seed": 2, "max_tokens": 16, "block_size": 8, "edit_threshold": 0.0, "max_edit_steps": 2}
    steps = [output.outputs[0] for _, output in offline.stream(["hello"], SamplingParams(**fields), "drafts")]
    chunks = list(server.complete(stream=True, stream_options={"include_drafts": True}, **fields))
    drafts = [chunk.choices[0].draft for chunk in chunks]
    assert drafts == [[{"token_id": t.token_id, "text": t.text, "edited": t.edited} for t in s.draft] for s in steps]
    tokens = [token for draft in drafts for token in draft]
    assert any(token["token_id"] is None for token in tokens) and any(token["edited"] for token in tokens)
    assert joined(chunks, lambda choice: choice.text) == [steps[-1].text]


@pytest.mark.parametrize("prompt", ["the cat", "the cat "])
def test_a_suffix_is_infilled_as_offline(prompt):
    fill = tiny_llm(DATA / "llada").infill(f"{prompt}<gap:6> the mat", SamplingParams(seed=1))[0].outputs[0].fills[0]
    with serving(DATA / "llada") as server:
        fields = {"suffix": " the mat", "min_tokens": 6, "max_tokens": 6, "seed": 1}
        reply = server.complete(prompt, **fields)
        assert fill and reply.choices[0].text == fill and reply.usage.completion_tokens == 6
        assert joined(server.complete(prompt, stream=True, **fields), lambda choice: choice.text) == [fill]
        with pytest.raises(openai.BadRequestError, match=r"maximum context length.* up to max_tokens.* lower max"):
            server.complete(prompt, suffix="x", max_tokens=255)


def test_a_gap_of_unknown_length_streams_each_answer():
    with serving(DATA / "llada") as server:
        fields = {"suffix": " the mat", "max_tokens": 9, "n": 2, "temperature": 1, "seed": 1}
        reply = server.complete("the cat", **fields)
        assert {choice.finish_reason for choice in reply.choices} == {"stop"} and reply.usage.completion_tokens < 18
        chunks = server.complete("the cat", stream=True, stream_options={"include_drafts": True}, **fields)
        assert joined(chunks, lambda choice: choice.text) == [choice.text for choice in reply.choices]


def test_a_model_that_cannot_infill_says_what_a_suffix_does_and_what_to_do(server):
    with pytest.raises(openai.BadRequestError, match=r"up to max_tokens.* LLaDA.* leave suffix out"):
        server.complete(suffix="x")


def test_echo_scores_the_prompt_as_transformers_does(tmp_path):
    from transformers import Qwen3ForCausalLM

    config = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "attn_implementation": "eager"}
    folder, ids = edited_copy(SDAR, tmp_path / "qwen3", config), list(range(40, 60))
    with torch.no_grad():
        scores = Qwen3ForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0].log_softmax(-1)
    with serving(folder) as server:
        # The one token that is written is a stop token; harnesses drop the last entry whatever it is.
        stopping = {"extra_args": {"script": [308], "start": len(ids)}}
        for max_tokens in (0, 1):
            reply = server.complete(ids, echo=True, logprobs=1, max_tokens=max_tokens, **stopping)
            got = reply.choices[0].logprobs
            assert len(got.tokens) == len(got.token_logprobs) == len(ids) + max_tokens == reply.usage.total_tokens
            assert got.token_logprobs[0] is None
            assert got.token_logprobs[1:20] == pytest.approx(scores[range(19), ids[1:]].tolist(), abs=1e-4)
            best = [max(top.values()) for top in got.top_logprobs[1:20]]
            assert best == pytest.approx(scores[:19].amax(-1).tolist(), abs=1e-4)
        choice = server.complete("é🙂", echo=True, logprobs=0, max_tokens=1).choices[0]
        assert choice.logprobs.text_offset == [0, 0, 1, 1, 1, 1, 2]
        listed = server.complete(ids, prompt_logprobs=0, max_tokens=1).choices[0].prompt_logprobs
        assert listed[1][str(ids[1])]["logprob"] == pytest.approx(scores[0, ids[1]].item(), abs=1e-4)


def test_a_hybrid_models_thoughts_and_answer_equal_offline_plain_and_streamed():
    llm, turn = tiny_llm("demo-reasoning"), [{"role": "user", "content": "7+5-3*2"}]
    cases = [{}, {"max_tokens": 2}, {"thinking": False}, {"block_size_weights": {"6": 1, "12": 2}, "seed": 1}]
    answers = [llm.chat(turn, SamplingParams(**fields))[0].outputs[0] for fields in cases]
    assert [bool(answer.reasoning) for answer in answers] == [True, True, False, False]
    with serving("demo-reasoning") as server:
        for fields, answer in zip(cases, answers, strict=True):
            message = server.chat(turn, **fields).choices[0].message
            assert (message.content, message.model_extra.get("reasoning")) == (answer.text, answer.reasoning)
            chunks = list(server.chat(turn, stream=True, **fields))
            assert joined(chunks, lambda choice: choice.delta.content) == [answer.text]
            assert joined(chunks, lambda choice: choice.delta.model_extra.get("reasoning")) == [answer.reasoning or ""]
        answer, choice = llm.generate("7+5-3*2")[0].outputs[0], server.complete("7+5-3*2").choices[0]
        assert (choice.text, choice.reasoning) == (answer.text, answer.reasoning)
        chunks = server.complete("7+5-3*2", stream=True)
        assert joined(chunks, lambda choice: choice.model_extra.get("reasoning")) == [answer.reasoning]
        for effort, thinks in (("none", False), ("low", True)):
            message = server.chat(turn, reasoning_effort=effort).choices[0].message
            choice = server.complete("7+5-3*2", reasoning_effort=effort).choices[0]
            assert ("reasoning" in message.model_extra) == ("reasoning" in choice.model_extra) == thinks
        assert server.chat(turn, reasoning_effort="none", logprobs=True).choices[0].logprobs.content
        with pytest.raises(openai.BadRequestError, match="at most 1,024 block sizes"):
            server.chat(turn, block_size_weights={str(size): 1 for size in range(1, 1026)})
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            server.complete([5] * 254, stream=True)
