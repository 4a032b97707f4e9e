"""Commit rules on chosen confidences, and the distributions of the random ones."""

import math

import numpy as np
import pytest

from tests.families.support import llm_of, random_prompt
from tests.support import DATA, tiny_llm, token_ids
from unmask import ParameterError, SamplingParams
from unmask.decoders.masked import even
from unmask.decoders.open_blocks import RefinedBlock
from unmask.kernels.interface import Stat
from unmask.mixins import APDCommitMixin, OpenBlock, SampleBatch, SampleOutput, SamplerMixin
from unmask.sampler.batch import SampleRequest

STOP = 9


def accepted(confidences, tokens=0, step=0, steps=8, quota=1, **settings):
    request = SampleRequest("r", SamplingParams(**settings), 0, frozenset({STOP}), [])
    block = OpenBlock(request, 0, 0.0, candidates=list(range(len(confidences))), step=step, steps=steps, quota=quota)
    stats = np.zeros((len(confidences), len(Stat)), np.float32)
    stats[:, Stat.TOKEN] = tokens
    stats[:, Stat.PROBABILITY] = stats[:, Stat.RAW_PROBABILITY] = confidences
    output = SampleOutput(SampleBatch([block]), stats)
    APDCommitMixin().postprocess(output.batch, output)
    return list(output.accepted_map["r"][0])


def test_apd_takes_the_confident_or_else_fills_its_quota():
    assert accepted([0.95, 0.89, 0.97], commit="apd") == [0, 2]
    assert accepted([0.2, 0.3, 0.1], commit="apd") == [1]
    assert accepted([math.nan] * 3, commit="apd") == [0]
    assert accepted([math.inf, 0.1], commit="apd") == [1]


def test_apd_delays_endings_only_when_asked_and_while_others_are_left():
    endings = [0, STOP, STOP]
    assert accepted([0.2, 0.99, 0.99], endings, commit="apd", delay_endings=True) == [0]
    assert accepted([0.2, 0.99, 0.99], endings, commit="apd") == [1, 2]
    assert accepted([0.95, 0.99, 0.3], endings, commit="apd", delay_endings=True) == [0, 1]


def test_apds_threshold_holds_then_falls_and_its_last_step_takes_all():
    confidences = [0.91, 0.89, 0.71, 0.69, 0.1]
    assert accepted(confidences, step=6, steps=41, commit="apd") == [0]  # 15% of the way
    assert accepted(confidences, step=23, steps=41, commit="apd") == [0, 1, 2]  # half way down, at 0.7
    assert accepted(confidences, step=40, steps=41, commit="apd") == [0, 1, 2, 3, 4]
    assert accepted([0.46, 0.44, 0.9], commit="apd", apd_aggressiveness=0.5) == [0, 2]


def test_apd_takes_a_confidence_at_its_threshold_and_the_threshold_rule_does_not():
    assert accepted([0.9, 0.95], commit="apd") == [0, 1]
    assert accepted([0.9, 0.95], commit="threshold", threshold=0.9) == [1]


def test_ties_go_to_the_lower_position():
    assert accepted([0.1, 0.5, 0.5, 0.5], quota=2, commit="static") == [1, 2]


@pytest.mark.parametrize("value", [-0.1, 1.1, math.nan, math.inf])
def test_an_aggressiveness_outside_its_range_is_refused(value):
    with pytest.raises(ParameterError, match="apd_aggressiveness"):
        SamplingParams(commit="apd", apd_aggressiveness=value)


def test_ancestral_takes_each_candidate_independently_and_skips_empty_steps():
    """Three positions over three steps: of the 27 equally likely schedules, 3 use one step, 18 two, and 6 three."""
    count = 900
    params = SamplingParams(commit="ancestral", block_size=3, steps=3, max_tokens=3, ignore_eos=True, seed=0, n=count)
    answers = llm_of("sdar").generate(random_prompt(3), params)[0].outputs
    orders = [tuple(answer.commit_steps) for answer in answers]
    ways = {order: 1 if max(order) == 2 else 3 for order in set(orders)}
    assert len(ways) == 13 and sum(ways.values()) == 27
    expected = {order: count * n / 27 for order, n in ways.items()}
    assert sum((orders.count(order) - e) ** 2 / e for order, e in expected.items()) < 32.9  # chi-squared, p = 0.001
    assert all(answer.forwards == max(answer.commit_steps) + 1 for answer in answers)


def test_refinement_masks_a_tenth_again_in_all_rounds_but_the_last():
    positions = range(5000)
    request = SampleRequest("r", SamplingParams(commit="refine", steps=3), 7, frozenset(), [])
    block = RefinedBlock(request, 0, positions, positions, even)
    first, second, last = (set(block.advance(dict.fromkeys(positions, 1))) for _ in range(3))
    assert 430 < len(first) < 570 and 430 < len(second) < 570 and 25 < len(first & second) < 75
    assert not last and block.done


@pytest.mark.parametrize("family", ["sdar", "fast_dllm_v2", "dream"])
def test_a_mixin_that_withholds_every_other_step_only_delays_the_answer(family):
    class Hesitates(SamplerMixin):
        def postprocess(self, batch, output):
            super().postprocess(batch, output)
            output.accepted &= batch.per_block(lambda block: block.request.forwards % 2 == 1)

    prompts = [random_prompt(8), random_prompt(5)]
    params = SamplingParams(
        commit="static", min_tokens_per_step=1, block_size=4, max_tokens=12, temperature=0, logprobs=0
    )
    delayed = tiny_llm(DATA / family, sampler_mixins=[Hesitates]).generate(prompts, params)
    assert token_ids(delayed) == token_ids(llm_of(family).generate(prompts, params))
