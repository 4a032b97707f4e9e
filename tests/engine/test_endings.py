"""Where an answer ends, and that its stream is the same answer."""

import pytest

from tests.support import load_cases, tiny_llm
from unmask import SamplingParams
from unmask.engine.output.text import TextStream

(CASE,) = (case for case in load_cases("sdar") if case["name"] == "threshold_with_quota")
PROMPT, FULL, TEXT = CASE["prompt_token_ids"], CASE["output_token_ids"], CASE["output_text"]
MASK = 311


@pytest.fixture(scope="module", params=[False, True], ids=["in turn", "overlapped"])
def llm(request):
    llm = tiny_llm()
    llm.engine.overlap = request.param
    return llm


def params(**changes):
    return SamplingParams(**CASE["params"] | changes)


def test_a_stop_id_at_every_offset_with_the_limit_before_at_and_after_it(llm):
    plans = [
        (i, limit) for i, token in enumerate(FULL) if FULL.index(token) == i for limit in (i, i + 1, i + 2) if limit
    ]
    each = [params(stop_token_ids=[FULL[i]], max_tokens=n, logprobs=0) for i, n in plans]
    outputs = llm.generate([PROMPT] * len(plans), each)
    for (offset, limit), output in zip(plans, outputs, strict=True):
        answer = output.outputs[0]
        assert answer.token_ids == FULL[: min(offset + 1, limit)]
        assert len(answer.logprobs) == len(answer.commit_steps) == len(answer.token_ids)
        assert (answer.finish_reason, answer.stop_reason) == (
            ("stop", FULL[offset]) if limit > offset else ("length", None)
        )
        assert answer.text == llm.engine.tokenizer.decode(FULL[:offset])


@pytest.mark.parametrize("limit", [1, 2, 3, 9])
def test_every_field_agrees_with_the_limit(llm, limit):
    before = llm.engine.stats().generated_tokens
    answer = llm.generate(PROMPT, params(max_tokens=limit, logprobs=2))[0].outputs[0]
    assert answer.token_ids == FULL[:limit]
    assert answer.text == llm.engine.tokenizer.decode(FULL[:limit])
    assert len(answer.logprobs) == len(answer.commit_steps) == llm.engine.stats().generated_tokens - before == limit


def test_the_end_of_the_context_ends_an_answer():
    answer = tiny_llm(max_model_len=len(PROMPT) + 5).generate(PROMPT, params())[0].outputs[0]
    assert (len(answer.token_ids), answer.finish_reason) == (5, "length")


def test_ignore_eos_runs_past_the_models_stop_ids(llm):
    (case,) = (case for case in load_cases("sdar") if case["name"] == "eos_mid_block")
    answer = llm.generate(case["prompt_token_ids"], SamplingParams(**case["params"], ignore_eos=True))[0].outputs[0]
    length = len(case["output_token_ids"])
    assert answer.token_ids[:length] == case["output_token_ids"] and answer.token_ids[length] in (308, 310)
    assert len(answer.token_ids) == case["max_tokens"]


def test_a_stop_string_ends_the_stream_and_the_plain_answer_alike(llm):
    stops = [TEXT[start : start + size] for start in range(len(TEXT) - 1) for size in (1, 4, 11)]
    each = [params(stop=[stop, TEXT[3:9] + "never"]) for stop in stops]
    plain = [output.outputs[0] for output in llm.generate([PROMPT] * len(each), each)]
    streamed = [""] * len(each)
    for number, output in llm.stream([PROMPT] * len(each), each):
        assert output.outputs[0].text.startswith(streamed[number])
        streamed[number] = output.outputs[0].text
    decode = llm.engine.tokenizer.decode
    for stop, answer, text in zip(stops, plain, streamed, strict=True):
        assert answer.text == text == TEXT[: TEXT.index(stop)]
        assert (answer.finish_reason, answer.stop_reason) == ("stop", stop)
        assert stop in decode(answer.token_ids) and stop not in decode(answer.token_ids[:-1])


def test_streams_of_invalid_utf8_join_to_the_plain_answer(llm):
    each = [SamplingParams(seed=seed, temperature=3, max_tokens=30) for seed in range(40)]
    plain = [output.outputs[0] for output in llm.generate([PROMPT] * len(each), each)]
    streamed = [""] * len(each)
    for number, output in llm.stream([PROMPT] * len(each), each):
        assert output.outputs[0].text.startswith(streamed[number])
        streamed[number] = output.outputs[0].text
    assert streamed == [answer.text for answer in plain] == [llm.engine.tokenizer.decode(a.token_ids) for a in plain]
    assert any("\ufffd" in text for text in streamed)


@pytest.mark.parametrize("step", [1, 2, 5])
def test_a_character_or_marker_split_across_tokens_is_held_back(llm, step):
    tokenizer = llm.engine.tokenizer
    ids = tokenizer.encode("né 😀 <e <end> more")
    stream, seen = TextStream(tokenizer, SamplingParams(stop=["<end>"]), None), []
    for start in range(0, len(ids), step):
        stream.add(ids[start : start + step])
        seen.append(stream.text[:])
        if stream.stop:
            break
    assert seen[-1] == "né 😀 <e "
    assert all(seen[-1].startswith(text) for text in seen)


@pytest.mark.parametrize("text", ["<|MASK|> train for", "train <|MASK|> for", "train for<|MASK|>", "<|MASK|>"])
def test_a_mask_token_in_the_prompt_is_not_denoised(llm, text):
    engine = llm.engine
    parent = engine.input_processor.prepare(text, params(block_size=16, steps=16, max_tokens=6))
    ids, decoder = list(parent.prompt.token_ids), parent.answers[0].decoder
    assert MASK in ids and decoder.plan.blocks[0].candidates == list(range(len(ids), 16))
    engine.add(parent)
    while not (outputs := engine.step()):
        pass
    assert decoder.tokens[: len(ids)] == ids
    assert outputs[0].outputs == llm.generate(ids, params(block_size=16, steps=16, max_tokens=6))[0].outputs
