"""What the approximate caches and guidance run, and their limits."""

import pytest

from tests.decoders.support import answer, run
from tests.families.conftest import masked_lms  # noqa: F401
from tests.families.support import llm_of, random_prompt, raw_logits
from tests.support import DATA, tiny_llm
from unmask import ParameterError, SamplingParams
from unmask.decoders.prompt import Prompt

PROMPT = random_prompt(10)
STATIC = {"max_tokens": 12, "block_size": 4, "commit": "static", "ignore_eos": True}


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"cfg_scale": 0}, 12 * 22),
        ({"cfg_scale": 1}, 12 * 22 * 2),
        ({"approximate_cache": "prefix"}, 3 * 22 + 3 * (12 + 8 + 4)),
        ({"approximate_cache": "dual"}, 3 * 22 + 9 * 4),
    ],
)
def test_each_step_is_one_forward_of_only_the_rows_that_it_needs(settings, rows):
    llm = llm_of("llada")
    before = llm.engine.stats()
    answer(llm, PROMPT, **STATIC, **settings)
    after = llm.engine.stats()
    assert (after.forwards - before.forwards, after.rows - before.rows) == (12, rows)


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_guidance_in_gaps_masks_all_the_given_text(family):
    llm, gaps = llm_of(family), (2, 3, 7)
    mask, shift = llm.engine.scheme.mask_id, llm.engine.scheme.shift
    tokens = [mask if position in gaps else token for position, token in enumerate(PROMPT)]
    own = answer(
        llm, Prompt(list(tokens), gaps=gaps), commit="left_to_right", min_tokens_per_step=1, cfg_scale=2.5, logprobs=0
    )
    for position, logprobs in zip(gaps, own.logprobs, strict=True):
        blank = [token if at in gaps else mask for at, token in enumerate(tokens)]
        c, u = (raw_logits(llm.engine.model, ids)[position - shift] for ids in (tokens, blank))
        expected = (u + 3.5 * (c - u)).log_softmax(0)
        tokens[position] = int(expected.argmax())
        assert logprobs[tokens[position]].logprob == pytest.approx(float(expected.max()), abs=1e-3)


@pytest.mark.parametrize("limit", [{"max_num_seqs": 1}, {"max_num_batched_tokens": 43}, {"num_pages": 3}], ids=str)
def test_guidance_is_refused_unless_both_branches_fit_and_runs_once_they_do(limit):
    ((option, value),), request = limit.items(), (PROMPT, STATIC | {"cfg_scale": 1})
    with pytest.raises(ParameterError, match=f"needs {option}={value + 1}"):
        run(tiny_llm(DATA / "llada", **{"num_pages": 16} | limit), [request])
    outputs = run(
        tiny_llm(DATA / "llada", **{"num_pages": 16, option: value + 1}), [request, (PROMPT, STATIC), request]
    )
    assert outputs[0].outputs == outputs[2].outputs == run(llm_of("llada"), [request])[0].outputs


def test_leaving_a_guided_request_frees_both_branches():
    llm = llm_of("llada")
    stream = llm.stream([PROMPT], SamplingParams(**STATIC, cfg_scale=1), "drafts")
    next(stream)
    assert llm.engine.stats().held_pages == 4
    stream.close()
    assert (llm.engine.stats().held_pages, llm.engine.stats().running) == (0, 0)


def test_a_masked_lm_takes_a_cache_but_not_guidance(masked_lms):  # noqa: F811
    llm = tiny_llm(masked_lms["bert"][0], num_pages=16)
    refreshes_only = STATIC | {"block_size": 1}
    assert answer(llm, PROMPT, **refreshes_only, approximate_cache="dual") == answer(llm, PROMPT, **refreshes_only)
    with pytest.raises(ParameterError, match="all masks"):
        answer(llm, PROMPT, cfg_scale=1)
