"""A trajectory holds all that another implementation needs to compute its log-probabilities again."""

import math
from functools import partial
from itertools import groupby

import pytest
import torch

from examples import grpo
from tests.decoders.support import run
from tests.decoders.test_against_dense import COMMON_TOKENS, TRAITS, sdar_in_transformers
from tests.families.support import llm_of, model_of, random_prompt, raw_logits
from tests.support import DATA, SDAR, tiny_llm
from unmask import ParameterError, SamplingParams
from unmask.mixins import SamplerMixin

TRACED = {"return_trajectory": True, "seed": 3, "max_tokens": 13, "block_size": 8, "top_p": 1.0, "top_k": 0}
SETTINGS = [
    {"commit": "static", "steps": 3, "temperature": 0.0, "ignore_eos": True},
    {"commit": "static", "steps": 4, "temperature": 1.3, "ignore_eos": True},
    {"commit": "threshold", "threshold": 0.5, "temperature": 0.7, "top_k": 5, "ignore_eos": True},
    {"commit": "static", "steps": 2, "temperature": 1.0, "edit_threshold": 0.3, "max_edit_steps": 2},
    *({"commit": "ancestral", "temperature": 1.0, "stop_token_ids": COMMON_TOKENS, "seed": seed} for seed in range(4)),
]


def replay(forward, prompt, trajectory, settings, mask, grid="none", shift=0, closing=()):
    """The log-probability of each write, from one uncached forward for each step. Also returns the final answer."""
    start, size = len(prompt), settings["block_size"]
    offset = -start % size if grid == "prompt" else 0
    tokens, logprobs = [*prompt, *[mask] * (settings["max_tokens"] + size)], []
    writes = zip(trajectory.steps, trajectory.positions, trajectory.token_ids, strict=True)
    for _, group in groupby(writes, lambda write: write[0]):
        step = [(start + position, token) for _, position, token in group]
        end = start + settings["max_tokens"]
        if grid != "prompt" and grid != "none":
            end = (max(step)[0] // size + 1) * size
        seen = [*tokens[:end], *closing]
        block = (torch.arange(len(seen)) + offset) // size * (grid != "none")
        logits = forward(seen, block[None, :] <= block[:, None]).double()
        for position, token in step:
            row = logits[position - shift].clone()
            is_greedy = shift and grid == "absolute" and position % size == 0  # a block's first, in Fast-dLLM v2
            temperature, top_k = (0, 0) if is_greedy else (settings["temperature"], settings["top_k"])
            if top_k:
                row[row < row.topk(top_k).values[-1]] = -math.inf
            row[mask] = -math.inf
            logprobs.append(float((row / (temperature or 1)).log_softmax(0)[token]))
            tokens[position] = token
    return logprobs, tokens[start:]


def check(llm, forward, all_settings, prompts=None, **traits):
    """Runs the requests in one batch under preemption, replays each, and returns their answers."""
    all_settings = [TRACED | settings for settings in all_settings]
    prompts = prompts or [random_prompt(3 + 5 * i % 17, seed=i) for i in range(len(all_settings))]
    closing = traits.get("closing", [])
    requests = [(prompt + closing, settings) for prompt, settings in zip(prompts, all_settings, strict=True)]
    outputs = run(llm, requests, overlap=True, preempt_every=3)
    assert any(output.metrics.preemptions for output in outputs)
    answers, worst = [output.outputs[0] for output in outputs], 0
    for prompt, settings, answer in zip(prompts, all_settings, answers, strict=True):
        logprobs, final = replay(forward, prompt, answer.trajectory, settings, **traits)
        assert answer.trajectory.logprobs == pytest.approx(logprobs, abs=1e-3), settings
        assert final[: len(answer.token_ids)] == answer.token_ids
        assert answer.trajectory.steps == sorted(answer.trajectory.steps)
        worst = max(worst, *(abs(a - b) for a, b in zip(answer.trajectory.logprobs, logprobs, strict=True)))
    print(f"the largest difference is {worst:.1e} nats")
    return answers


def goes_past_a_stop(answer):
    return answer.finish_reason == "stop" and max(answer.trajectory.positions) >= len(answer.token_ids)


def has_edits(answer):
    return len(set(answer.trajectory.positions)) < len(answer.trajectory.positions)


def in_transformers(model):
    return torch.inference_mode()(lambda ids, visible: model(torch.tensor([ids])).logits[0])


@pytest.fixture(scope="module")
def qwen():
    return sdar_in_transformers()


@pytest.mark.parametrize("family", ["sdar", "llada", "llada2_1", "a2d_bd3lm", "dream", "fast_dllm_v2"])
def test_answers_that_stop_overhang_and_are_edited_replay(family, qwen):
    traits = TRAITS[family]
    plain = partial(raw_logits, model_of(DATA / family, ("cpu", "float32", "reference")))
    forward = qwen if family == "sdar" else plain
    answers = check(llm_of(family), forward, SETTINGS, mask=traits.mask, grid=traits.grid, shift=traits.shift)
    assert any(map(goes_past_a_stop, answers)) and any(map(has_edits, answers))
    overhangs = any(max(answer.trajectory.positions) >= TRACED["max_tokens"] for answer in answers)
    assert overhangs == (traits.grid == "absolute")


def test_several_open_blocks_replay(qwen):
    settings = {"commit": "threshold", "threshold": 0.5, "block_size": 4, "max_open_blocks": 3, "temperature": 0.9}
    check(llm_of("sdar"), qwen, [settings | {"ignore_eos": True}] * 3, mask=311, grid="absolute")


def test_the_masks_share_is_left_out_however_large_it_is(qwen):
    def biased(ids, visible):
        return qwen(ids, visible).index_add(1, torch.tensor([311]), torch.full((len(ids), 1), 30.0))

    check(llm_of("sdar"), biased, [SETTINGS[1] | {"logit_bias": {311: 30}}] * 2, mask=311, grid="absolute")


def test_a_tiny_roberta_replays_in_transformers(masked_lms):
    folder, model = masked_lms["roberta"]
    banned = {"logit_bias": {1: -100}}  # transformers gives RoBERTa's pad no position
    forward = in_transformers(model)
    prompts = [[token + 2 for token in random_prompt(5, seed)] for seed in range(len(SETTINGS))]

    def without_pad(ids, visible):
        return forward(ids, visible).index_fill(1, torch.tensor([1]), -math.inf)

    answers = check(tiny_llm(folder), without_pad, [each | banned for each in SETTINGS], prompts, mask=319)
    assert any(map(goes_past_a_stop, answers))


def test_roberta_replays_in_transformers(hub_model):
    from transformers import RobertaForMaskedLM

    folder = hub_model("FacebookAI/roberta-base")
    llm, forward = tiny_llm(folder, num_pages=64), in_transformers(RobertaForMaskedLM.from_pretrained(folder))
    *prompt, closing = llm.prompts.plain("The capital of France is").token_ids
    (period,) = llm.prompts.encode(".", False)
    settings = {"max_tokens": 8, "commit": "static", "steps": 4, "temperature": 0.8, "stop_token_ids": [period]}
    each = [settings | {"seed": seed} for seed in range(4)]
    answers = check(llm, forward, each, [prompt] * 4, mask=llm.engine.scheme.mask_id, closing=[closing])
    assert any(map(goes_past_a_stop, answers))


def test_asking_changes_no_answer_and_only_the_last_output_of_a_stream_has_it():
    prompt, settings = random_prompt(5), {"temperature": 1.0, "max_tokens": 12, "n": 2}
    (plain,) = tiny_llm(seed=0).generate(prompt, SamplingParams(**settings))
    traced = SamplingParams(**settings, return_trajectory=True)
    outputs = [output for _, output in tiny_llm(seed=0).stream([prompt], traced, "drafts")]
    assert [answer.token_ids for answer in outputs[-1].outputs] == [answer.token_ids for answer in plain.outputs]
    assert [answer.trajectory for answer in plain.outputs] == [None, None]
    answers = [answer for output in outputs for answer in output.outputs]
    assert all((answer.trajectory is not None) == answer.finished() for answer in answers)


def test_an_answer_that_a_stop_string_ends_has_every_step():
    llm, prompt, settings = llm_of("sdar"), random_prompt(5), TRACED | SETTINGS[0] | {"max_tokens": 40}
    whole = run(llm, [(prompt, settings)])[0].outputs[0]
    stop = next(character for character in whole.text[3:] if character.isalpha())
    cut = run(llm, [(prompt, settings | {"stop": [stop]})], overlap=True)[0].outputs[0]
    count = sum(step < cut.forwards for step in whole.trajectory.steps)
    assert cut.stop_reason == stop and 0 < count < len(whole.trajectory.steps)
    assert cut.trajectory.token_ids == whole.trajectory.token_ids[:count]


def test_an_autoregressive_trajectory_has_the_answers_logprobs():
    params = SamplingParams(mode="autoregressive", temperature=1.0, seed=0, max_tokens=6, ignore_eos=True)
    params.logprobs, params.return_trajectory = 64, True
    answer = tiny_llm(DATA / "nemotron").generate(random_prompt(5), params)[0].outputs[0]
    assert answer.trajectory.positions == answer.trajectory.steps == list(range(6))
    assert answer.trajectory.token_ids == answer.token_ids
    assert sum(answer.trajectory.logprobs) == pytest.approx(answer.cumulative_logprob, abs=0.05)


def test_a_token_that_a_mixin_chose_has_no_logprob():
    class NextToken(SamplerMixin):
        def postprocess(self, batch, output):
            super().postprocess(batch, output)
            output.tokens[batch.positions == 6] += 1

    params = SamplingParams(return_trajectory=True, max_tokens=3, ignore_eos=True)
    own = tiny_llm(sampler_mixins=[NextToken]).generate(random_prompt(5), params)[0].outputs[0].trajectory
    assert [at for at, logprob in zip(own.positions, own.logprobs, strict=True) if math.isnan(logprob)] == [1]


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (SDAR, {"commit": "refine"}),
        (SDAR, {"structured_outputs": {"regex": "a+"}}),
        (DATA / "llada", {"approximate_cache": "dual"}),
        (DATA / "llada2_2", {}),
        (DATA / "nemotron", {"mode": "self_speculation"}),
        ("demo-reasoning", {}),
    ],
)
def test_steps_that_cannot_be_replayed_are_refused(model, settings):
    with pytest.raises(ParameterError, match="return_trajectory cannot be honoured"):
        tiny_llm(model).generate([5, 6], SamplingParams(return_trajectory=True, **settings))


@pytest.mark.slow
def test_the_grpo_examples_reward_rises():
    rewards = list(grpo.train(seed=0, iterations=30))
    assert sum(rewards[-5:]) / 5 > rewards[0] + 0.15
