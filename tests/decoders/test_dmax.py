"""DMax is chosen only when something says so, and its soft tokens stay out of the prefix cache."""

import pytest

from tests.decoders.support import answer, requests_of, run
from tests.families.support import llm_of
from tests.support import DATA, SDAR, assert_conforms, edited_copy, load_cases, run_cases, tiny_llm
from unmask import ParameterError, SamplingParams

CASES = load_cases("dmax")


def named(folder, name):
    return edited_copy(DATA / "llada2", folder / name, {"unmask_variant": None})


def test_its_name_or_the_option_selects_it(tmp_path):
    for llm in (tiny_llm(named(tmp_path, "DMax-Math-16B")), tiny_llm(DATA / "llada2", variant="dmax")):
        assert_conforms(CASES[:1], run_cases(llm, CASES[:1]))


def test_a_name_that_may_also_mean_llada2_is_refused(tmp_path):
    with pytest.raises(ParameterError, match="its name does not say which"):
        tiny_llm(named(tmp_path, "DMax-LLaDA2.0-mini"))


def test_another_family_is_told_whose_variant_it_is():
    with pytest.raises(ParameterError, match="variant of the model_type llada2_moe"):
        tiny_llm(SDAR, variant="dmax")


def test_it_gives_its_authors_tokens_in_blocks_of_32(tmp_path):
    def calm(weights):
        """Otherwise rounding grows over a block's 32 steps until it decides the tokens."""
        weights["model.word_embeddings.weight"] *= 8
        for name in weights:
            if name.endswith("query_layernorm.weight"):
                weights[name] *= 0.25

    llm = tiny_llm(edited_copy(DATA / "llada2", tmp_path / "calm", {}, calm), variant="dmax")
    cases = load_cases("dmax_block_32")
    assert_conforms(cases, run(llm, requests_of(cases), preempt_every=5))


def test_an_answer_in_the_prefix_cache_has_the_kv_of_its_plain_tokens():
    llm, case = llm_of("dmax"), CASES[0]
    settings = case["params"] | {"max_tokens": 40, "ignore_eos": True}
    prompt = case["prompt_token_ids"] + answer(llm, case["prompt_token_ids"], **settings).token_ids
    params = SamplingParams(**case["params"], logprobs=1)
    (warm,) = llm.generate(prompt, params)
    llm.reset_prefix_cache()
    (cold,) = llm.generate(prompt, params)
    assert warm.num_cached_tokens > len(case["prompt_token_ids"])
    assert warm.outputs == cold.outputs


@pytest.mark.slow
def test_the_cases_match_under_tensor_parallelism():
    with tiny_llm(DATA / "llada2", variant="dmax", tensor_parallel_size=2) as llm:
        assert_conforms(CASES[:3], run_cases(llm, CASES[:3]))
