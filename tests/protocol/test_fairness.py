"""What one request can cost is bounded, and a short one is answered beside the costliest that is admitted."""

import random
from math import ceil

import pytest

from tests.sampler.grammar.support import FAMILIES, models, random_settings
from tests.support import drain
from unmask import ParameterError, SamplingParams
from unmask.config.options import options_of
from unmask.protocol.errors import error_response
from unmask.protocol.parse import parse_request

ROWS = 1024  # a quarter of a CPU's default, as are the sizes below
LIMITS = {"max_model_len": 1024, "max_num_batched_tokens": ROWS, "max_num_seqs": 64, "num_pages": 256}
SHORT = {"prompt": [7, 8, 9], "max_tokens": 16, "ignore_eos": True}
FEW = {"prompt": [5], "max_tokens": 4, "ignore_eos": True, "commit": "static"}
LONG = {"prompt": [5], "max_tokens": 1000, "ignore_eos": True}
COSTLIEST = {
    "a block of all rows": ("sdar", FEW | {"block_size": ROWS}),
    "all slots and pages": ("sdar", LONG | {"prompt": [[n] * 500 for n in range(8)], "n": 128, "max_tokens": 500}),
    "guidance": ("llada", LONG | {"max_tokens": 500, "cfg_scale": 1, "n": 8}),
}


@pytest.fixture(scope="module")
def llm_of(tmp_path_factory):
    return models(tmp_path_factory.mktemp("fairness"))


def submit(engine, body):
    """As the server does."""
    parents, caller = parse_request("/v1/completions", body, engine.input_processor, "tiny").requests, object()
    for parent in parents:
        engine.add(parent, caller)
    return parents


def answer_within(forwards, engine, body):
    """The tokens of the request's answer, or None if it takes more forwards."""
    (parent,) = submit(engine, body)
    outputs = (output for _ in range(forwards) for output in engine.step())
    return next((output.outputs[0].token_ids for output in outputs if output.request_id == parent.id), None)


@pytest.mark.parametrize("kind", COSTLIEST)
def test_sixteen_tokens_take_at_most_fifty_forwards_beside_the_costliest_request(llm_of, kind):
    family, body = COSTLIEST[kind]
    engine = llm_of(family, **LIMITS).engine
    alone = answer_within(50, engine, SHORT | {"seed": 1, "cache_salt": "alone"})
    submit(engine, body)
    for _ in range(3):
        engine.step()
    assert len(alone) == 16 and answer_within(50, engine, SHORT | {"seed": 1}) == alone
    assert engine.has_work, "the costly request was not costly"


def test_a_short_request_is_not_kept_behind_the_long_answers_of_sixty_callers(llm_of):
    engine = llm_of("sdar", max_model_len=2048, num_pages=8192 // 16).engine
    for number in range(60):
        submit(engine, LONG | {"prompt": [number] * 500})
    for _ in range(3):
        engine.step()
    assert engine.stats().waiting > 40
    for prompt in ([7, 8, 9], [77] * 500):
        assert len(answer_within(50, engine, SHORT | {"prompt": prompt})) == 16


@pytest.mark.parametrize(
    ("family", "settings", "param", "limit"),
    [
        ("sdar", {"block_size": 4096}, "block_size", "at most 1,024 denoising steps"),
        ("sdar", {"block_size": 1048576}, "block_size", "at most 1,024 denoising steps"),
        ("sdar", {"commit": "refine", "steps": 65536}, "steps", "which is 1,280"),
        ("sdar", {"block_size": 1, "edit_threshold": 0, "max_edit_steps": 400}, "max_edit_steps", "can take 1,604"),
        ("llada", {"commit": "refine", "steps": 2000}, "steps", "plus 64 times max_tokens"),
        ("llada2_2", {"steps": 65536}, "steps", "denoising steps"),
        ("nemotron", {"mode": "self_speculation", "block_size": 2048}, "block_size", "denoising steps"),
        ("hybrid", {"block_size_weights": {"4": 1, "4000": 1}}, "block_size_weights", "denoising steps"),
        ("diffusion_gemma", {"block_size": 1, "steps": 400}, "steps", "can take 1,600"),
    ],
)
def test_settings_that_buy_steps_past_the_limit_get_a_400_that_names_it(llm_of, family, settings, param, limit):
    engine = llm_of(family, max_model_len=4096 if family != "diffusion_gemma" else 256).engine
    with pytest.raises(ParameterError, match=limit) as refusal:
        submit(engine, {"prompt": [5], "max_tokens": 4} | settings)
    status, body = error_response(refusal.value)
    assert (status, body["error"]["param"], engine.has_work) == (400, param, False)


EXTREMES = {
    "block_size": [1, 3, 64, 4096, 2**20],
    "sub_block_size": [1, 10**9],
    "steps": [1, 7, 40, 2**16],
    "commit": ["threshold", "static", "apd", "ancestral", "left_to_right", "entropy_bound", "refine"],
    "threshold": [0, 1],
    "min_tokens_per_step": [1, 10**9],
    "rank_by": ["margin", "entropy"],
    "apd_aggressiveness": [1],
    "delay_endings": [True],
    "edit_threshold": [0, 1],
    "max_edit_steps": [0, 5, 4096],
    "max_open_blocks": [2, 1024],
    "open_block_threshold": [0, 1],
    "semi_complete_threshold": [0, 1],
    "approximate_cache": ["prefix", "dual", "delayed"],
    "cfg_scale": [100],
    "entropy_bound": [0, 1e9],
    "confidence_threshold": [0, 1e9],
    "stability_threshold": [0, 2**16],
    "canvas_token_ids": [[30, 31]],
    "mode": ["diffusion", "autoregressive", "self_speculation"],
    "thinking": [True, False],
    "block_size_weights": [{"1": 1, "9": 1}, {"999999": 1}],
    "temperature": [0, 1e-9, 1e9],
    "top_p": [1e-9],
    "top_k": [1],
    "min_p": [1],
    "repetition_penalty": [0.001, 1000],
    "presence_penalty": [-2, 2],
    "frequency_penalty": [-2, 2],
    "logit_bias": [{"40": 100}, {"40": -100}],
    "allowed_token_ids": [[40], [40, 41]],
    "bad_words": [["a"], ["ab", "II"]],
    "min_tokens": [1, 10**9],
    "n": [3, 129],
    "stop": [["a"]],
    "stop_token_ids": [[40]],
    "ignore_eos": [True],
    "logprobs": [0, 5],
    "prompt_logprobs": [1],
    "structured_outputs": [{"regex": "[0-9]+"}, {"choice": ["yes", "no"]}, {"json_object": True}],
}


def most_forwards(family, params, context):
    """From docs/decoding.md's account of each rule, rather than from the decoders' own."""
    block = min(max([params.block_size or 1, *(params.block_size_weights or [16] * (family == "hybrid"))]), context)
    tokens, steps = params.max_tokens, params.steps or 0
    retries = tokens * bool(params.structured_outputs or params.bad_words)
    if family == "diffusion_gemma":
        return (ceil(tokens / (params.block_size or 8)) + bool(retries)) * steps + 3 * retries
    thoughts = 48 * (block + 1) if family == "hybrid" and params.thinking is not False else 0
    positions = tokens + block + thoughts
    again = steps if params.commit == "refine" or family == "llada2_2" else 0
    again += (params.max_edit_steps or 0) if params.edit_threshold is not None else 0
    one_pass = positions + (ceil(tokens / block) + 1 + bool(retries)) * (again + 1) + bool(retries) * block + retries
    return one_pass * {"llada2_2": 7, "nemotron": 2}.get(family, 1)  # steps that run again; drafts and verdicts


@pytest.mark.parametrize("family", FAMILIES)
def test_any_request_is_refused_on_arrival_or_ends_within_its_bound(llm_of, family):
    context, rng = 96, random.Random(family)
    engine = llm_of(family, max_model_len=context, max_num_batched_tokens=192, max_num_seqs=6, num_pages=14).engine
    admitted, refused = [], 0
    while len(admitted) < 24:
        body = {"prompt": rng.choices(range(20, 250), k=rng.randint(1, 20)), "max_tokens": rng.choice([1, 4, 11])}
        body |= random_settings(family, rng) if rng.random() < 0.7 else {"seed": 0}
        body |= {name: rng.choice(EXTREMES[name]) for name in rng.sample(sorted(EXTREMES), rng.randint(1, 4))}
        try:
            admitted += submit(engine, body)
        except ParameterError:
            refused += 1
    finished = drain(engine, limit=20_000)
    for parent in admitted:
        for answer in finished[parent.id].outputs:
            # A draw may allow only tokens that its grammar forbids.
            is_stuck = parent.params.allowed_token_ids and "no way to go on" in (answer.error or "")
            assert answer.finish_reason in ("stop", "length") or is_stuck, (answer.error, parent.params.given())
            assert answer.forwards <= most_forwards(family, parent.params, context), parent.params.given()
    assert refused and engine.stats().held_pages == engine.pool.usage == 0


def test_the_draws_cover_every_setting_that_can_change_the_work():
    drawn_anyway = {"max_tokens", "seed"}
    only_the_output = {"include_stop_str_in_output", "skip_special_tokens", "cache_salt", "extra_args"}
    only_the_output.add("return_trajectory")
    assert {option.name for option in options_of(SamplingParams)} == EXTREMES.keys() | drawn_anyway | only_the_output
