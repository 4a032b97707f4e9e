"""Each family has its authors' defaults, and refuses by name what it cannot do."""

from dataclasses import replace

import pytest

from tests.families.support import MASKED, llm_of, random_prompt
from tests.support import token_ids
from unmask import ParameterError, SamplingParams


def resolved(family, **settings):
    return llm_of(family).engine.input_processor.resolve(SamplingParams(**settings))


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("sdar_moe", {"block_size": 4, "commit": "threshold", "threshold": 0.85, "temperature": 1, "top_k": 0}),
        ("llada2", {"block_size": 32, "threshold": 0.95, "temperature": 0, "edit_threshold": None}),
        ("llada2_1", {"block_size": 32, "threshold": 0.95, "edit_threshold": 0.9, "max_edit_steps": 16}),
        ("a2d_bd3lm", {"block_size": 32, "commit": "static", "max_tokens": 128, "temperature": 0}),
        ("a2d_mdlm", {"block_size": 128, "commit": "static", "max_tokens": 128, "temperature": 0}),
        ("fast_dllm_v2", {"block_size": 32, "sub_block_size": 8, "threshold": 1, "top_p": 0.95, "temperature": 0}),
        ("llada", {"block_size": 128, "commit": "static", "max_tokens": 128, "temperature": 0}),
        ("dream", {"block_size": None, "commit": "ancestral", "steps": 512, "temperature": 0}),
    ],
)
def test_defaults_are_the_authors_and_not_those_of_generation_config(family, expected):
    defaults = resolved(family)
    assert {name: getattr(defaults, name) for name in expected} == expected
    assert defaults.repetition_penalty == 1


def test_defaults_that_belong_to_the_familys_own_rule_give_way_under_another():
    assert resolved("dream", commit="apd").steps is None
    assert resolved("dream", commit="refine").steps == 2
    assert resolved("llada2_1", commit="refine").edit_threshold is None


def test_llada2_gives_a_block_no_more_steps_than_the_answer_has_tokens():
    assert resolved("llada2", max_tokens=10).steps == 10
    assert resolved("llada2", max_tokens=10, steps=4).steps == 4
    assert resolved("llada2_1", max_tokens=10).steps is None


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("fast_dllm_v2", {"max_open_blocks": 2}, "max_open_blocks .* first token"),
        ("llada", {"max_open_blocks": 2}, "max_open_blocks .* fully bidirectional"),
        ("dream", {"max_open_blocks": 2}, "max_open_blocks .* fully bidirectional"),
        ("a2d_mdlm", {"max_open_blocks": 2}, "max_open_blocks .* fully bidirectional"),
        ("llada", {"threshold": 0.5}, "threshold .* commit='threshold'"),
        ("sdar", {"apd_aggressiveness": 0.5}, "apd_aggressiveness .* commit='apd'"),
        ("sdar", {"commit": "refine", "edit_threshold": 0.5}, "edit_threshold"),
        ("sdar", {"commit": "refine", "max_open_blocks": 2}, "max_open_blocks"),
        ("llada2", {"max_edit_steps": 2}, "max_edit_steps .* edit_threshold"),
        ("sdar", {"open_block_threshold": 0.5}, "open_block_threshold .* max_open_blocks"),
        ("dream", {"canvas_token_ids": [1]}, "canvas_token_ids"),
    ],
)
def test_what_a_family_or_rule_cannot_do_is_refused_by_name(family, settings, message):
    with pytest.raises(ParameterError, match=message):
        llm_of(family).generate([1, 2, 3], SamplingParams(**settings))


@pytest.mark.parametrize("family", MASKED)
def test_the_defaults_run_up_to_the_last_position_of_the_context(family):
    llm = llm_of(family)
    outputs = llm.generate([random_prompt(255), random_prompt(250)], SamplingParams(ignore_eos=True))
    assert [(len(o.outputs[0].token_ids), o.outputs[0].finish_reason) for o in outputs] == [
        (1, "length"),
        (6, "length"),
    ]


@pytest.mark.parametrize("family", MASKED)
def test_seeded_sampling_is_the_same_alone_and_batched(family):
    llm = llm_of(family)
    base = SamplingParams(temperature=1.3, top_p=0.95, block_size=4, max_tokens=9, ignore_eos=True, logprobs=1)
    prompts, params = [random_prompt(n) for n in (1, 7, 20)], [replace(base, seed=seed) for seed in range(3)]
    batched = llm.generate(prompts, params)
    llm.reset_prefix_cache()
    alone = [llm.generate(prompt, own)[0] for prompt, own in zip(prompts, params, strict=True)]
    assert [output.outputs for output in alone] == [output.outputs for output in batched]  # log-probabilities too
    assert token_ids(llm.generate(prompts[0], params[1])) != token_ids(alone[:1])
