"""What has to follow LLaDA2.2's tokens when they move, and where its forwards may start."""

import pytest

from tests.decoders.support import answer, requests_of, run
from tests.families.support import llm_of, random_prompt
from tests.support import DATA, assert_conforms, load_cases, tiny_llm
from unmask import ParameterError

CASES = load_cases("llada2_2")


@pytest.fixture(scope="module")
def llm():
    return llm_of("llada2_2")


def shifting(llm, amount):
    """A bias that makes deletes and splits common."""
    return dict.fromkeys((llm.engine.scheme.delete_id, llm.engine.scheme.split_id), amount)


@pytest.mark.parametrize("page_size", [3, 4, 16])
def test_no_cache_hit_or_chunk_ends_inside_a_routing_block(page_size):
    llm, starts = tiny_llm(DATA / "llada2_2", page_size=page_size, num_pages=256, max_num_batched_tokens=35), set()
    forward = llm.engine.runner.forward

    def watched(scheduled):
        starts.update(edge for rows in scheduled for edge in (rows.start, rows.end))
        return forward(scheduled)

    llm.engine.runner.forward = watched
    prompt = CASES[3]["prompt_token_ids"]
    run(llm, [(prompt[:cut] + random_prompt(9), CASES[3]["params"] | {"max_tokens": 1}) for cut in (20, 37)])
    outputs = run(llm, requests_of(CASES[3:5] * 2))
    assert_conforms(CASES[3:5] * 2, outputs)
    assert any(output.num_cached_tokens for output in outputs) and not any(start % 8 for start in starts)


def test_each_token_keeps_its_own_logprob_and_step_as_it_moves(llm):
    outputs = run(llm, requests_of(CASES, logprobs=0))
    assert_conforms(CASES, outputs)
    for output in outputs:  # with no likeliest tokens to look in, another token's row would give no rank
        own = output.outputs[0]
        assert all(entry[token].rank for token, entry in zip(own.token_ids, own.logprobs, strict=True))
    for case, output in zip(CASES[:2], outputs, strict=False):
        own = output.outputs[0]
        for token, step in zip(own.token_ids, own.commit_steps, strict=True):
            assert token in case["trace"][step]


def test_only_an_escape_or_a_final_round_runs_a_step_again(llm):
    for case, output in zip(CASES, run(llm, requests_of(CASES)), strict=True):
        again = output.outputs[0].forwards - case["denoising_steps"]
        assert 0 <= again - case["loop_escapes"] <= (4 if case["params"]["max_edit_steps"] < 16 else 0), case["name"]


@pytest.mark.parametrize("settings", [{}, {"max_edit_steps": 0}, {"temperature": 1.0, "max_edit_steps": 2}], ids=str)
def test_a_model_that_always_deletes_or_splits_still_ends_with_ordinary_tokens(llm, settings):
    bias = shifting(llm, 100)
    own = answer(llm, random_prompt(5), logit_bias=bias, max_tokens=8, ignore_eos=True, seed=0, **settings)
    assert len(own.token_ids) == 8 and not {*bias, llm.engine.scheme.mask_id}.intersection(own.token_ids)


def test_fills_are_drawn_and_edits_are_greedy(llm):
    def likeliest(edit_threshold):
        settings = {"temperature": 50.0, "seed": 0, "logprobs": 0, "max_tokens": 16, "ignore_eos": True}
        own = answer(llm, random_prompt(8), edit_threshold=edit_threshold, **settings)
        return sum(entry[token].rank == 1 for token, entry in zip(own.token_ids, own.logprobs, strict=True))

    assert likeliest(1.0) < 3 and likeliest(0.0) > 10


def test_shifts_make_no_bad_word_and_no_early_stop(llm):
    (a,), (b,), stop = llm.prompts.encode("q", False), llm.prompts.encode("z", False), 9
    assert llm.prompts.encode("qz", False) == [a, b]
    settings = {"allowed_token_ids": [a, b, 8, stop, *shifting(llm, 0)], "temperature": 8.0, "max_edit_steps": 3}
    settings |= {"bad_words": ["qz"], "stop_token_ids": [stop], "min_tokens": 14, "max_tokens": 24, "n": 12, "seed": 0}
    for own in run(llm, [(random_prompt(5), settings | {"edit_threshold": 1.0})])[0].outputs:
        assert len(own.token_ids) >= 14 and "qz" not in own.text


def test_its_config_alone_makes_a_model_this_variant():
    for family, variant in (("llada2_2", "2.1"), ("llada2_1", "2.2")):
        with pytest.raises(ParameterError, match="has no variant"):
            tiny_llm(DATA / family, variant=variant)
