"""Each method gives its authors' tokens however it is run, and works with the engine's other features."""

import math
import re
from itertools import dropwhile

import pytest

from tests.batch.support import batch, by_row, write_jsonl
from tests.decoders.support import answer, requests_of, run
from tests.families.support import folder_of, llm_of, random_prompt
from tests.server.support import joined, serving
from tests.support import assert_conforms, load_cases, tiny_llm
from unmask import ParameterError, SamplingParams

# By checkpoint, the folders of cases.
FOLDERS = {
    "llada": ["llada_prefix_cache", "llada_dual_cache", "llada_cfg"],
    "dream": ["dream_prefix_cache", "dream_dual_cache"],
    "llada2_2": ["llada2_2"],
    "nemotron": ["nemotron", "nemotron_ar", "nemotron_self_speculation"],
    "fast_dllm_v2": ["fast_dllm_v2_block_cache"],
    "dmax": ["dmax"],
    "dream_reasoner": ["dream_reasoner"],
    "idlm": ["idlm"],
    "stable_diffcoder": ["stable_diffcoder"],
}
DRAFTING = ("nemotron_self_speculation", "idlm")  # their traces have only the output
METHODS = [(family, folder) for family, folders in FOLDERS.items() for folder in folders]
each_method = pytest.mark.parametrize(("family", "folder"), METHODS, ids=[folder for _, folder in METHODS])


def mixed_cases(family):
    """Every method's cases in turn, with some of the family's plain ones."""
    folders = dict.fromkeys([*FOLDERS[family], family])
    return [case for cases in zip(*map(load_cases, folders), strict=False) for case in cases]


@each_method
def test_each_case_matches_alone(family, folder):
    llm = llm_of(family)
    for case in load_cases(folder):
        llm.reset_prefix_cache()
        (output,) = run(llm, requests_of([case]))
        assert_conforms([case], [output])
        assert output.outputs[0].text == case["output_text"]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("family", FOLDERS)
def test_all_cases_match_in_one_batch(family, overlap):
    cases = mixed_cases(family)
    assert_conforms(cases, run(llm_of(family), requests_of(cases), overlap))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("family", FOLDERS)
def test_all_cases_match_under_preemption_and_tight_budgets(family, overlap):
    rows = 210 if family in ("llada", "dream") else 45
    llm = tiny_llm(folder_of(family), page_size=6, num_pages=60, max_num_batched_tokens=rows, max_num_seqs=7)
    cases = mixed_cases(family)
    outputs = run(llm, requests_of(cases), overlap, preempt_every=4)
    assert_conforms(cases, outputs)
    assert sum(output.metrics.preemptions > 0 for output in outputs) > len(cases) / 2
    assert bool(llm.engine.pool.index) == (family not in ("llada", "dream")), "stale KV must never be shared"


def test_the_block_cache_runs_fewer_rows_and_leaves_only_exact_kv_to_share():
    llm, case = tiny_llm(folder_of("fast_dllm_v2"), page_size=4), load_cases("fast_dllm_v2_block_cache")[0]
    schedule, counts = llm.engine.scheduler.schedule, set()

    def watched():
        scheduled = schedule()
        counts.update(rows.count for rows in scheduled)
        return scheduled

    llm.engine.scheduler.schedule = watched
    prompt = case["prompt_token_ids"] + answer(llm, case["prompt_token_ids"], **case["params"]).token_ids
    assert min(counts) == case["params"]["sub_block_size"]
    params = SamplingParams(block_size=case["params"]["block_size"], max_tokens=8, logprobs=1)
    (warm,) = llm.generate(prompt, params)
    llm.reset_prefix_cache()
    assert warm.num_cached_tokens > len(case["prompt_token_ids"])
    assert warm.outputs == llm.generate(prompt, params)[0].outputs


@pytest.mark.parametrize("family", FOLDERS)
def test_the_cases_match_in_padded_steps_on_the_reference_backend(family):
    llm, cases = tiny_llm(folder_of(family), backend="reference", num_pages=64), mixed_cases(family)[:4]
    llm.engine.runner.use_static_buffers()
    assert_conforms(cases, run(llm, requests_of(cases)))


@each_method
def test_sampled_answers_and_their_logprobs_survive_preemption(family, folder):
    requests = requests_of(load_cases(folder)[:2], temperature=0.9, seed=3, n=2, logprobs=1)
    alone = [run(llm_of(family), [request])[0].outputs for request in requests]
    disturbed = run(llm_of(family), requests, overlap=True, preempt_every=3)
    assert [output.outputs for output in disturbed] == alone and disturbed[-1].metrics.preemptions
    for first, second in alone:
        assert first.token_ids != second.token_ids and math.isfinite(first.cumulative_logprob)


def written_part(row, mask):
    return list(dropwhile(mask.__eq__, reversed(row)))[::-1]


@each_method
def test_the_drafts_follow_the_reference_step_by_step(family, folder):
    llm = llm_of(family)
    mask = llm.engine.scheme.mask_id
    for case in load_cases(folder)[:2]:
        length, shown = len(case["output_token_ids"]), []
        for _, output in llm.stream([case["prompt_token_ids"]], SamplingParams(**case["params"]), "drafts"):
            own = output.outputs[0]
            assert own.token_ids == case["output_token_ids"][: len(own.token_ids)]
            draft = [mask if token.token_id is None else token.token_id for token in own.draft]
            shown.append(own.token_ids + draft * (folder not in DRAFTING))
        shown = [written_part(row, mask) for row in shown]  # a finished block is shown with the next one's masks
        assert all(written_part(row[:length], mask) in shown for row in case["trace"])


@each_method
def test_a_stop_string_ends_the_answer_where_it_is(family, folder):
    case = load_cases(folder)[1]
    stop = re.findall("[a-z]", text := case["output_text"])[-1]
    own = answer(llm_of(family), case["prompt_token_ids"], **case["params"], stop=stop)
    assert (own.text, own.stop_reason) == (text[: text.index(stop)], stop)


@each_method
def test_a_grammar_holds_and_preemption_does_not_change_it(family, folder):
    llm, pattern = llm_of(family), r"[a-m]{2,6}: the answer is [0-9]{3}(,[x-z]){2}"
    settings = {"structured_outputs": {"regex": pattern}, "max_tokens": 48, "seed": 1}
    requests = requests_of(load_cases(folder)[:2], **settings) + requests_of(
        load_cases(folder)[2:4], **settings, temperature=1.0, logprobs=0
    )
    outputs = [output.outputs for output in run(llm, requests)]
    assert all(re.fullmatch(pattern, own.text) and own.finish_reason == "stop" for (own,) in outputs), outputs
    assert [output.outputs for output in run(llm, requests, overlap=True, preempt_every=3)] == outputs


@each_method
def test_the_controls_hold(family, folder):
    llm, cases = llm_of(family), load_cases(folder)[:4]
    stop_ids, allowed = list(range(0, 300, 3)), range(20, 140)
    controls = {"min_tokens": 9, "stop_token_ids": stop_ids, "allowed_token_ids": allowed, "logit_bias": {21: 3}}
    if "speculation" not in folder:
        controls |= {"presence_penalty": 0.5, "repetition_penalty": 1.2}
    requests = requests_of(cases, **controls, temperature=0.8, min_p=0.05, seed=0)
    outputs = [output.outputs for output in run(llm, requests)]
    assert all(len(own.token_ids) >= 9 and set(own.token_ids) <= set(allowed) for (own,) in outputs)
    assert any(own.finish_reason == "stop" for (own,) in outputs)
    assert [output.outputs for output in run(llm, requests, overlap=True, preempt_every=3)] == outputs


@pytest.mark.parametrize("family", FOLDERS)
@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_server_streams_each_method(family):
    with serving(folder_of(family)) as server:
        for folder in FOLDERS[family]:
            case = load_cases(folder)[0]
            chunks = server.complete(case["prompt_token_ids"], stream=True, **case["params"])
            assert joined(chunks, lambda choice: choice.text) == [case["output_text"]]


@pytest.mark.parametrize("family", FOLDERS)
def test_the_rows_of_a_batch_file_each_name_their_method(tmp_path, family):
    cases = [load_cases(folder)[0] for folder in FOLDERS[family]]
    rows = write_jsonl(tmp_path / "in.jsonl", [{"prompt": case["prompt_token_ids"]} | case["params"] for case in cases])
    assert batch(rows, tmp_path / "out.jsonl", "--model", folder_of(family), "--num-pages", 64) == 0
    assert [line["text"] for line in by_row(tmp_path / "out.jsonl")] == [case["output_text"] for case in cases]


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("sdar", {"approximate_cache": "dual"}, "fully bidirectional"),
        ("llada2", {"cfg_scale": 1.0}, "fully bidirectional"),
        ("llada", {"cfg_scale": 1.0, "approximate_cache": "prefix"}, "whole sequence"),
        ("dream", {"approximate_cache": "dual", "commit": "refine"}, "first token"),
        ("dream", {"approximate_cache": "dual", "edit_threshold": 0.5}, "first token"),
        ("sdar", {"mode": "autoregressive"}, "only one"),
        ("llada2_2", {"block_size": 12}, "8 positions at once"),
        ("llada2_2", {"max_open_blocks": 2}, "deletes and inserts"),
        ("llada2_2", {"commit": "refine"}, "deletes and inserts"),
        ("dmax", {"edit_threshold": 0.5}, "rewrites every token"),
        ("dmax", {"return_trajectory": True}, "confidences"),
        ("dmax", {"commit": "refine"}, "rewrites every token"),
        ("dmax", {"max_open_blocks": 2}, "rewrites every token"),
        ("fast_dllm_v2", {"approximate_cache": "prefix"}, "this model has 'dual'"),
        ("fast_dllm_v2", {"approximate_cache": "dual", "edit_threshold": 0.5}, "one sub-block"),
        ("fast_dllm_v2", {"return_trajectory": True, "approximate_cache": "dual"}, "stale KV"),
        ("idlm", {"threshold": 0.5}, "autoregressive tokens"),
        ("idlm", {"approximate_cache": "prefix"}, "fully bidirectional models; this model has none"),
        ("nemotron", {"approximate_cache": "dual"}, "fully bidirectional models and Fast-dLLM v2"),
        ("nemotron", {"approximate_cache": "dual", "mode": "autoregressive"}, "and Fast-dLLM v2"),
        ("nemotron", {"max_open_blocks": 2}, "first token"),
        ("nemotron", {"block_size": 4, "mode": "autoregressive"}, "no use for it"),
        ("nemotron", {"threshold": 0.5, "mode": "self_speculation"}, "no use for it"),
        ("nemotron", {"repetition_penalty": 1.2, "mode": "self_speculation"}, "several positions"),
        ("nemotron", {"bad_words": ["a"], "mode": "self_speculation"}, "several positions"),
    ],
)
def test_a_method_that_a_family_cannot_use_is_refused_with_the_reason(family, settings, reason):
    with pytest.raises(ParameterError, match=reason) as caught:
        llm_of(family).generate(random_prompt(5), SamplingParams(**settings))
    assert caught.value.param == next(iter(settings))
