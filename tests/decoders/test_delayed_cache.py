"""The delayed cache gives the tokens of a dense loop of the method, under every condition, and shares no stale KV."""

import json
import re
from dataclasses import asdict, replace

import pytest
import torch
from safetensors.torch import load_file

from tests.decoders.dense import DenseLoop, Request
from tests.decoders.support import run
from tests.decoders.test_against_dense import RULES, TRAITS
from tests.families.support import folder_of, llm_of, random_prompt
from tests.support import DATA, SDAR, assert_conforms, load_cases, run_cases, tiny_llm
from unmask import ParameterError, SamplingParams
from unmask.decoders.block import BlockDiffusion

DELAYED = {"approximate_cache": "delayed"}
LONG = Request("static", block_size=16, max_tokens=36)  # 16 steps a block, so each has a refresh in its middle
REQUESTS = [LONG, replace(LONG, temperature=0.8, steps=11), replace(LONG, sub_block_size=4), *RULES]
PROMPTS = [random_prompt(3 + 5 * number % 17, seed=number) for number in range(len(REQUESTS))]


class DelayedLoop(DenseLoop):
    """Runs the whole sequence in transformers' Qwen3, and puts back the old keys and values of the cached positions.

    Its bookkeeping is that of dKV-Cache's decode variant: two sets of the positions that were written, one step apart.
    """

    def __init__(self, model, prompt, request):
        self.kept, self.cached = {}, []
        projections = [module for name, module in model.named_modules() if name.endswith(("k_proj", "v_proj"))]
        hooks = [module.register_forward_hook(self._put_back) for module in projections]

        def forward(ids, visible):
            return model(torch.tensor([ids]), attention_mask=visible[None, None], use_cache=False).logits[0]

        with torch.inference_mode():
            super().__init__(forward, TRAITS["sdar"], prompt, request)
        for hook in hooks:
            hook.remove()

    def _put_back(self, module, inputs, output):
        if self.cached:
            output[:, self.cached] = self.kept[module][:, self.cached]
        self.kept[module] = output.clone()

    def _open(self, positions):
        self.block, self.written = super()._open(positions), []
        return self.block

    def _logits(self):
        step = len(self.written)
        self.cached = self.written[-1] if step > 1 and step % 8 else []
        self.written.append([position for position in self.block.positions if position not in self.block.masks])
        return super()._logits()


def answers(llm, settings=DELAYED, **conditions):
    requests = [(prompt, asdict(request) | settings) for prompt, request in zip(PROMPTS, REQUESTS, strict=True)]
    return [(each.outputs[0].token_ids, each.outputs[0].commit_steps) for each in run(llm, requests, **conditions)]


def preempt_once_before(llm, forwards):
    """Has the scheduler preempt every running request before each of these forwards."""
    scheduler, schedule = llm.engine.scheduler, llm.engine.scheduler.schedule

    def disturbed():
        while llm.engine.stats().forwards in forwards and scheduler.running:
            scheduler.preempt(next(reversed(scheduler.running.values())))
        return schedule()

    scheduler.schedule = disturbed
    return llm


@pytest.fixture(scope="module")
def expected():
    from transformers import Qwen3Config, Qwen3ForCausalLM

    config = json.loads((SDAR / "config.json").read_text())
    model = Qwen3ForCausalLM(Qwen3Config(**config | {"model_type": "qwen3", "attn_implementation": "sdpa"})).eval()
    model.load_state_dict(load_file(SDAR / "model.safetensors"))
    loops = [DelayedLoop(model, prompt, request) for prompt, request in zip(PROMPTS, REQUESTS, strict=True)]
    return [(loop.tokens, loop.commit_steps) for loop in loops]


def test_a_batch_gives_the_dense_loops_tokens_and_not_the_exact_ones(expected):
    assert answers(llm_of("sdar")) == expected != answers(llm_of("sdar"), {})


def test_it_gives_the_tokens_of_its_authors_code(monkeypatch):
    """Their code is for LLaDA, which is a block model if one block holds the whole sequence."""
    scheme = BlockDiffusion(defaults=SamplingParams(temperature=0.0), stop_ids=frozenset(), mask_id=310)
    monkeypatch.setattr("unmask.engine.engine.scheme_of", lambda *arguments: scheme)
    cases = load_cases("delayed_cache")
    assert_conforms(cases, run_cases(tiny_llm(DATA / "llada"), cases))


def test_padded_and_overlapped_steps_give_them(expected):
    llm = tiny_llm(num_pages=64)
    llm.engine.runner.use_static_buffers()
    assert answers(llm, overlap=True) == expected


@pytest.mark.parametrize("options", [{"num_pages": 16, "page_size": 4}, {"max_num_batched_tokens": 24}])
def test_few_pages_or_few_rows_give_them(expected, options):
    llm = tiny_llm(**{"num_pages": 64} | options)
    assert answers(llm) == expected
    assert llm.engine.stats().preemptions or "num_pages" not in options


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_a_preempted_request_gives_them_even_if_it_is_preempted_while_it_catches_up(expected, prefix_caching):
    llm = preempt_once_before(tiny_llm(num_pages=64, enable_prefix_caching=prefix_caching), {6, 9, 19, 27, 28, 44})
    assert answers(llm) == expected
    assert llm.engine.stats().preemptions > len(REQUESTS)


@pytest.mark.slow
def test_two_ranks_give_them(expected):
    with tiny_llm(num_pages=64, tensor_parallel_size=2) as llm:
        assert answers(llm) == expected


def test_written_rows_leave_the_forward_one_step_late():
    llm = tiny_llm(num_pages=16)
    run(llm, [(random_prompt(16), asdict(replace(LONG, max_tokens=16)) | DELAYED)])
    assert llm.engine.stats().rows == 16 + sum([16, 16, 15, 14, 13, 12, 11, 10, 16, 8, 7, 6, 5, 4, 3, 2])


def test_the_pages_that_it_shares_are_exact():
    llm, prompt = tiny_llm(num_pages=64, page_size=4), random_prompt(16)
    (first,) = run(llm, [(prompt, asdict(replace(LONG, max_tokens=48)) | DELAYED)])
    request = prompt + first.outputs[0].token_ids, asdict(LONG) | {"logprobs": 2}
    (after,), (fresh,) = run(llm, [request]), run(tiny_llm(num_pages=64, page_size=4), [request])
    assert llm.engine.stats().cached_prompt_tokens == 48
    assert after.outputs[0].logprobs == fresh.outputs[0].logprobs


def test_a_stream_ends_with_the_same_tokens(expected):
    steps = list(llm_of("sdar").stream([PROMPTS[0]], SamplingParams(**asdict(LONG) | DELAYED), "drafts"))
    assert len(steps) > 30 and steps[-1][1].outputs[0].token_ids == expected[0][0]


@pytest.mark.parametrize("family", ["sdar", "sdar_moe", "llada2", "a2d_bd3lm", "stable_diffcoder"])
def test_a_grammar_holds_with_and_without_preemption(family):
    form = {"structured_outputs": {"regex": "[a-c]{9}-x[0-9]{12}"}, "commit": "static", "temperature": 1.0}
    requests = [(PROMPTS[seed], form | DELAYED | {"block_size": 16, "max_tokens": 32, "seed": seed}) for seed in (0, 1)]
    disturbed = preempt_once_before(tiny_llm(folder_of(family), num_pages=64), {5, 14})
    texts = [[output.outputs[0].text for output in run(llm, requests)] for llm in (llm_of(family), disturbed)]
    assert texts[0] == texts[1] and all(re.fullmatch("[a-c]{9}-x[0-9]{12}", text) for text in texts[0])


@pytest.mark.parametrize("family", ["llada", "dream", "fast_dllm_v2", "llada2_2", "nemotron"])
def test_a_family_that_it_does_not_suit_is_refused_with_those_that_it_does(family):
    with pytest.raises(ParameterError, match="SDAR, SDAR-MoE, LLaDA2") as caught:
        llm_of(family).generate(random_prompt(5), SamplingParams(**DELAYED))
    assert caught.value.param == "approximate_cache"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"commit": "refine"}, "written rows"),
        ({"edit_threshold": 0.5}, "written rows"),
        ({"max_open_blocks": 2}, "one block at a time"),
        ({"return_trajectory": True}, "stale KV"),
        ({"cfg_scale": 1.0}, "fully bidirectional"),
    ],
)
def test_settings_that_it_cannot_serve_are_refused(settings, reason):
    with pytest.raises(ParameterError, match=reason):
        llm_of("sdar").generate(random_prompt(5), SamplingParams(**DELAYED | settings))
