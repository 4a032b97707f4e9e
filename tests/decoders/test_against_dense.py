"""The engine, batched and cached, writes the same tokens at the same steps as a dense loop."""

import json
from dataclasses import asdict, replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.decoders.dense import DenseLoop, Request, Traits, noise_quota, rounded_quota
from tests.families.support import llm_of, random_prompt, raw_logits
from tests.support import SDAR, tiny_llm, token_ids
from unmask import SamplingParams

# Written down from the authors' code, and not read from the schemes, so that a wrong scheme fails here.
TRAITS = {
    "sdar": Traits(311, (310, 308)),
    "sdar_moe": Traits(311, (310, 308)),
    "llada2": Traits(310, (309,)),
    "llada2_1": Traits(310, (309,)),
    "a2d_bd3lm": Traits(311, (310,), "prompt", quota=rounded_quota, raw_confidence=True),
    "a2d_mdlm": Traits(311, (310,), "none", quota=rounded_quota, raw_confidence=True),
    "fast_dllm_v2": Traits(311, (310,), shift=1),
    "llada": Traits(310, (309,), "none", raw_confidence=True),
    "dream": Traits(312, (308,), "none", shift=1, quota=noise_quota),
}
RULES = [
    Request("static", steps=3),
    Request("threshold", threshold=0.6),
    Request("left_to_right", steps=4),
    Request("ancestral", steps=5),
    Request("entropy_bound", entropy_bound=1.5),
    Request("apd", steps=6, apd_aggressiveness=0.2),
]
REFINE = [Request("refine"), Request("refine", steps=1), Request("refine", steps=6, temperature=0.8)]
COMMON_TOKENS = tuple(range(250, 300))  # as stop ids, they turn up in every few blocks


def edited(request):
    return replace(request, edit_threshold=0.5, max_edit_steps=3)


def compare(llm, forward, traits, requests):
    """Runs the requests in one batch, on prompts of all alignments, and returns the dense runs."""
    prompts = [random_prompt(3 + 5 * i % 17, seed=i) for i in range(len(requests))]
    outputs = llm.generate(prompts, [SamplingParams(**asdict(request)) for request in requests])
    runs = [DenseLoop(forward, traits, prompt, request) for prompt, request in zip(prompts, requests, strict=True)]
    for request, output, run in zip(requests, outputs, runs, strict=True):
        assert (output.outputs[0].token_ids, output.outputs[0].commit_steps) == (run.tokens, run.commit_steps), request
        assert output.metrics.denoising_steps <= run.steps, request
    return runs


def sdar_in_transformers():
    """The tiny SDAR's forward, run by transformers' Qwen3."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    config = json.loads((SDAR / "config.json").read_text())
    model = Qwen3ForCausalLM(Qwen3Config(**config | {"model_type": "qwen3", "attn_implementation": "sdpa"})).eval()
    model.load_state_dict(load_file(SDAR / "model.safetensors"))

    @torch.inference_mode()
    def forward(ids, visible):
        return model(torch.tensor([ids]), attention_mask=visible[None, None], use_cache=False).logits[0]

    return forward


@pytest.fixture(scope="module")
def check():
    return partial(compare, llm_of("sdar"), sdar_in_transformers(), TRAITS["sdar"])


def test_every_rule_greedy_and_sampled(check):
    check(RULES + [replace(rule, temperature=0.7, ignore_eos=False) for rule in RULES])


def test_every_rule_with_edits(check):
    sampled_apd = replace(RULES[-1], temperature=0.5)  # its edits, too, go by the confidence at temperature 1
    assert all(run.edits for run in check([edited(rule) for rule in [*RULES, sampled_apd]]))


def test_rankings_and_constant_quotas(check):
    ranked = [replace(rule, rank_by=name) for rule in RULES[:2] for name in ("margin", "entropy")]
    check(ranked + [Request(name, min_tokens_per_step=3) for name in ("static", "left_to_right", "apd")])


def test_sub_blocks(check):
    check([replace(rule, sub_block_size=3) for rule in [*RULES, edited(RULES[1])]])


def test_apd_at_each_level_and_with_delayed_endings(check):
    levels = [Request("apd", steps=steps, apd_aggressiveness=a) for steps, a in ((1, 0), (2, 0), (8, 0.5), (8, 1))]
    check(levels + [replace(RULES[-1], delay_endings=True, stop_token_ids=COMMON_TOKENS)] * 6)


def test_refinement(check):
    assert any(run.edits for run in check(REFINE))


def test_several_open_blocks(check):
    threshold = Request("threshold", threshold=0.5, block_size=4, max_open_blocks=3)
    requests = [
        threshold,
        replace(threshold, open_block_threshold=0, semi_complete_threshold=0.5),
        replace(threshold, open_block_threshold=0.5, semi_complete_threshold=1),
        replace(threshold, temperature=0.8, max_open_blocks=2),
        edited(threshold),
        *(replace(rule, max_open_blocks=3, semi_complete_threshold=0.3) for rule in RULES),
    ]
    assert {run.most_open for run in check(requests)} == {2, 3}


def test_a_stop_id_keeps_more_blocks_from_opening(check):
    request = Request("threshold", threshold=0.5, block_size=4, max_open_blocks=4, stop_token_ids=COMMON_TOKENS[:15])
    assert any(len(run.tokens) < request.max_tokens for run in check([request, edited(request)] * 4))


def test_one_open_block_is_plain_decoding_and_so_is_opening_only_after_a_full_block():
    plain = SamplingParams(temperature=0, threshold=0.6, block_size=8, max_tokens=30, ignore_eos=True)
    settings = [plain, replace(plain, max_open_blocks=1), replace(plain, max_open_blocks=4, open_block_threshold=1)]
    first, *others, several = llm_of("sdar").generate(
        [random_prompt(11)] * 4, [*settings, replace(plain, max_open_blocks=4)]
    )
    assert all(other.outputs == first.outputs for other in others)
    assert several.outputs[0].commit_steps != first.outputs[0].commit_steps


def test_several_open_blocks_survive_preemption_and_chunking():
    params = SamplingParams(seed=1, threshold=0.5, max_tokens=40, ignore_eos=True, max_open_blocks=3)
    prompts = [random_prompt(length) for length in (5, 18, 27, 32)]
    tight = tiny_llm(page_size=6, num_pages=18, max_num_batched_tokens=20).generate(prompts, params)
    assert any(output.metrics.preemptions for output in tight)
    assert token_ids(tight) == token_ids(llm_of("sdar").generate(prompts, params))


@pytest.mark.parametrize("family", TRAITS)
def test_every_rule_with_and_without_edits_on_every_family(family):
    """The dense loop runs the family's own layers, which the reference logits vouch for."""
    llm, traits = llm_of(family), TRAITS[family]
    # LLaDA2.1 edits unless told otherwise.
    plain = [replace(r, edit_threshold=1, max_edit_steps=0) for r in RULES] if family == "llada2_1" else RULES
    requests = [*plain, *map(edited, RULES), REFINE[2], replace(plain[1], temperature=0.7)]
    if traits.grid != "none" and not traits.shift:
        requests.append(replace(plain[1], max_open_blocks=2))
    runs = compare(llm, partial(raw_logits, llm.engine.model), traits, [replace(r, max_tokens=13) for r in requests])
    assert any(run.edits for run in runs[len(RULES) : 2 * len(RULES)])


@pytest.mark.parametrize("family", ["llada", "dream", "a2d_mdlm"])
def test_infilling(family):
    llm, traits = llm_of(family), TRAITS[family]
    left, middle, right = (llm.prompts.encode(text, False) for text in ("the cat", " sat on", " and ran"))
    prompt = [*left, *[traits.mask] * 3, *middle, *[traits.mask] * 7, *right]
    gaps = [position for position, token in enumerate(prompt) if token == traits.mask]
    requests = [*RULES, edited(RULES[1]), *REFINE]
    params = [SamplingParams(**asdict(request) | {"max_tokens": None}) for request in requests]
    outputs = llm.infill(["the cat <gap:3> sat on <gap:7> and ran"] * len(requests), params)
    for request, output in zip(requests, outputs, strict=True):
        run = DenseLoop(partial(raw_logits, llm.engine.model), traits, prompt, request, gaps)
        assert (output.outputs[0].token_ids, output.outputs[0].commit_steps) == (run.tokens, run.commit_steps), request
