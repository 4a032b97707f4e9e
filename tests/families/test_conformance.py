"""Every family gives the tokens that its authors' code gives."""

import pytest
import torch
from safetensors.torch import load_file

from tests.decoders.support import requests_of, run
from tests.families.support import FOLDERS, llm_of, raw_logits
from tests.support import DATA, assert_conforms, load_cases, run_cases, tiny_llm
from unmask import SamplingParams

pytestmark = pytest.mark.parametrize("family", FOLDERS)

FULLY_BIDIRECTIONAL = ("llada", "dream")


def test_the_first_forward_has_the_reference_logits(family):
    step = load_file(DATA / family / "first_step.safetensors")
    logits = raw_logits(llm_of(family).engine.model, step["input_ids"][0], step["attention_mask"])
    torch.testing.assert_close(logits, step["logits"][0], atol=1e-3, rtol=0)


def test_each_case_matches_alone_from_a_cold_cache(family):
    llm = llm_of(family)
    for case in load_cases(family):
        llm.reset_prefix_cache()
        (output,) = run_cases(llm, [case])
        assert_conforms([case], [output])
        assert output.num_cached_tokens == 0
        assert output.outputs[0].text == case.get("output_text", output.outputs[0].text), case["name"]


def test_the_cases_match_in_one_batch_cold_and_then_from_the_cache(family):
    llm, cases = tiny_llm(DATA / family, page_size=4, num_pages=512), load_cases(family)
    assert_conforms(cases, run_cases(llm, cases))
    warm = run_cases(llm, cases)
    assert_conforms(cases, warm)
    assert any(output.num_cached_tokens for output in warm) == (family not in FULLY_BIDIRECTIONAL)


def test_the_cases_match_when_prompts_are_chunked_and_requests_preempted(family):
    rows = 128 if family in FULLY_BIDIRECTIONAL else 40
    llm, cases = tiny_llm(DATA / family, page_size=6, num_pages=24, max_num_batched_tokens=rows), load_cases(family)
    outputs = run(llm, requests_of(cases), preempt_every=3)
    assert_conforms(cases, outputs)
    assert sum(output.metrics.preemptions > 0 for output in outputs) > len(cases) / 2


def test_text_and_chat_prompts_become_the_reference_tokens(family):
    llm = llm_of(family)
    for case in load_cases(family):
        if "messages" in case:
            assert llm.prompts.chat(case["messages"]).token_ids == case["prompt_token_ids"]
            assert_conforms([case], llm.chat(case["messages"], SamplingParams(**case["params"])))
        elif case.get("prompt_text"):
            assert llm.prompts.plain(case["prompt_text"]).token_ids == case["prompt_token_ids"]
