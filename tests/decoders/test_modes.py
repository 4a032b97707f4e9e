"""Nemotron's modes share their KV, and self-speculation is the autoregressive mode in fewer steps."""

import pytest

from tests.decoders.support import answer, requests_of, run
from tests.families.support import llm_of, random_prompt
from tests.server.support import serving
from tests.support import DATA, assert_conforms, load_cases, tiny_llm
from unmask import SamplingParams
from unmask.decoders.plan import RowMode

CASES = load_cases("nemotron_self_speculation")
# Random weights draft badly, but agree often enough among so few tokens.
AGREEABLE = {"logit_bias": {70: 12, 71: 12, 72: 11}, "max_tokens": 30}


def test_it_accepts_the_drafts_that_the_reference_does_in_as_many_forwards():
    for case, output in zip(CASES, run(llm_of("nemotron"), requests_of(CASES)), strict=True):
        own, rounds = output.outputs[0], case["accepted_drafts"]
        assert (own.accepted_drafts, own.forwards) == (sum(rounds), case["denoising_steps"])
        assert own.accepted_drafts + own.rejected_drafts == len(rounds) * (case["params"]["block_size"] - 1)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.5, "top_k": 20, "top_p": 0.95, "n": 2},
        {"temperature": 1.0, "min_tokens": 12, "stop_token_ids": [72], "logprobs": 2, "prompt_logprobs": 0},
        {"temperature": 1.0, "structured_outputs": {"regex": "[a-z]{5}, then [a-z]{4}[0-9]{3}"}},
        {"temperature": 0.0, "structured_outputs": {"regex": "[a-z]{9}[0-9]{3}"}, "logprobs": 0},
    ],
    ids=["sampled", "controls", "forced text", "grammar"],
)
def test_it_gives_the_autoregressive_answer_whatever_the_settings(settings):
    llm, accepted = llm_of("nemotron"), 0
    for seed, size in enumerate((1, 2, 5, 16)):
        prompt, common = random_prompt(9, seed), AGREEABLE | settings | {"seed": seed}
        modes = {"mode": "autoregressive"}, {"mode": "self_speculation", "block_size": size}
        plain, drafted = run(llm, [(prompt, common | mode) for mode in modes], preempt_every=5)
        assert drafted.prompt_logprobs == plain.prompt_logprobs
        for own, expected in zip(drafted.outputs, plain.outputs, strict=True):
            assert (own.token_ids, own.logprobs, own.error) == (expected.token_ids, expected.logprobs, None)
            accepted += own.accepted_drafts
    assert accepted


@pytest.mark.parametrize("mode", ["diffusion", "self_speculation"])
def test_a_block_stops_at_the_contexts_end(mode):
    own = answer(
        tiny_llm(DATA / "nemotron", max_model_len=20), random_prompt(9), mode=mode, block_size=8, ignore_eos=True
    )
    assert (len(own.token_ids), own.finish_reason) == (11, "length")


@pytest.mark.parametrize("mode", ["diffusion", "self_speculation"])
def test_what_one_mode_stored_serves_another(mode):
    llm, prompt = tiny_llm(DATA / "nemotron", page_size=3, num_pages=64), random_prompt(7)
    longer = prompt + answer(llm, prompt, mode=mode, block_size=4, **AGREEABLE).token_ids
    request = longer, {"mode": "autoregressive", "max_tokens": 4, "logprobs": 0}
    (warm,) = run(llm, [request])
    llm.reset_prefix_cache()
    assert warm.num_cached_tokens >= 27 and warm.outputs == run(llm, [request])[0].outputs


def test_only_the_rows_of_a_draft_are_marked_for_the_draft_adapter():
    llm, marked = tiny_llm(DATA / "nemotron", num_pages=64), []
    forward = llm.engine.runner.forward

    def watched(scheduled):
        plan = scheduled[0].request.plan
        marked.append([(each.start, each.end) for each in plan.inserts if each.mode == RowMode.DRAFT])
        return forward(scheduled)

    llm.engine.runner.forward, case = watched, CASES[0]
    assert_conforms([case], run(llm, requests_of([case])))
    seeds = [len(case["prompt_token_ids"]) + len(row) - 1 for row in case["trace"][:-1]]
    assert marked[1::2] == [[(seed, seed + 8)] for seed in seeds] and not any(marked[::2])


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_server_reports_the_drafts_in_its_usage():
    with serving(DATA / "nemotron") as server:
        case = CASES[1]
        details = server.complete(case["prompt_token_ids"], **case["params"]).usage.completion_tokens_details
        assert details.accepted_prediction_tokens == sum(case["accepted_drafts"]) > 0
        assert server.complete(max_tokens=4).usage.completion_tokens_details is None


def test_prompts_that_are_scored_together_each_get_their_own_number_of_likeliest_tokens():
    llm = tiny_llm(DATA / "nemotron")
    each = [SamplingParams(mode="autoregressive", max_tokens=1, prompt_logprobs=top) for top in (0, 5, 2)]
    together = [output.prompt_logprobs for output in llm.generate([[3, 4, 5, 6]] * 3, each)]
    alone = [llm.generate([3, 4, 5, 6], params)[0].prompt_logprobs for params in each]
    assert [list(map(list, own[1:])) for own in together] == [list(map(list, own[1:])) for own in alone]
    assert all(len(entry) in (5, 6) for entry in together[1][1:])
