"""`LLM.score` against uncached forwards, and against the bound's definition: the mean over all orders of writing."""

from functools import cache
from itertools import permutations
from statistics import fmean

import pytest
import torch

from tests.families.support import llm_of, random_prompt, raw_logits
from tests.reasoning.test_hybrid import SECTION
from tests.support import DATA, SDAR, edited_copy, tiny_llm
from unmask import ParameterError, SamplingParams

PROMPT, TEXT = random_prompt(6), random_prompt(7, seed=1)
BLOCKS = SamplingParams(block_size=4)


def logprobs(llm, tokens, masked=(), blocks=None, shift=0):
    """Of each position's own token. A row sees the columns whose entry in `blocks` is not above its own."""
    ids = [llm.engine.scheme.mask_id if at in masked else token for at, token in enumerate(tokens)]
    blocks = torch.tensor(blocks[: len(ids)] if blocks else [0] * len(ids))
    rows = raw_logits(llm.engine.model, ids, blocks[None, :] <= blocks[:, None]).log_softmax(1)
    return [float(rows[at - shift, token]) for at, token in enumerate(tokens)]


def over_all_orders(positions, given_masks):
    given_masks = cache(given_masks)
    return fmean(
        sum(given_masks(frozenset(order[i:]))[at] for i, at in enumerate(order)) for order in permutations(positions)
    )


@pytest.mark.parametrize(("family", "shift"), [("llada", 0), ("dream", 1)])
def test_a_bidirectional_model_masks_the_whole_continuation(family, shift):
    llm, tokens = llm_of(family), PROMPT + TEXT[:4]
    expected = over_all_orders(range(6, 10), lambda masked: logprobs(llm, tokens, masked, shift=shift))
    assert llm.score(PROMPT, TEXT[:4]) == pytest.approx([expected], abs=2e-3)


# For each block: the tokens that the row before gives exactly, those that are denoised, and the end of its rows.
@pytest.mark.parametrize(
    ("family", "options", "grid", "shift", "blocks"),
    [
        ("sdar", {}, "0000111122223333", 0, [([], [6, 7], 8), ([], [8, 9, 10, 11], 12), ([], [12], 16)]),
        ("a2d_bd3lm", {}, "0011112222333", 0, [([], [6, 7, 8, 9], 10), ([], [10, 11, 12], 13)]),
        ("fast_dllm_v2", {}, "0000111122223333", 1, [([], [6, 7], 8), ([8], [9, 10, 11], 12), ([12], [], 16)]),
        ("dream", {"variant": "d2f"}, "0000001111222", 1, [([], [6, 7, 8, 9], 10), ([], [10, 11, 12], 13)]),
        ("nemotron", {}, None, 0, [([6], [7, 8, 9], 10), ([10], [11, 12], 14)]),
    ],
)
def test_a_block_model_masks_one_block_at_a_time_after_clean_ones(family, options, grid, shift, blocks):
    llm, expected = tiny_llm(DATA / family, page_size=2, num_pages=256, **options), 0
    for exact, denoised, end in blocks:
        tokens = (PROMPT + TEXT + [llm.engine.scheme.mask_id] * 4)[:end]
        seen = list(map(int, grid)) if grid else [min(at, exact[0]) for at in range(end)]
        expected += sum(logprobs(llm, tokens, (), seen, shift=1)[at] for at in exact)
        expected += over_all_orders(denoised, lambda masked: logprobs(llm, tokens, masked, seen, shift))  # noqa: B023
    assert llm.score(PROMPT, TEXT, BLOCKS) == pytest.approx([expected], abs=3e-3)


def test_an_autoregressive_score_is_exact(tmp_path):
    qwen = tiny_llm(edited_copy(SDAR, tmp_path / "qwen", {"model_type": "qwen3", "architectures": None}), num_pages=8)
    for llm, params in ((qwen, None), (llm_of("nemotron"), SamplingParams(mode="autoregressive"))):
        each = logprobs(llm, PROMPT + TEXT, blocks=list(range(13)), shift=1)
        assert llm.score(PROMPT, [TEXT, TEXT[:1]], params) == pytest.approx([sum(each[6:]), each[6]], abs=1e-3)


def test_guidance_mixes_the_logits_as_in_generation():
    llm = llm_of("llada")
    mask = llm.engine.scheme.mask_id
    c, u = (raw_logits(llm.engine.model, [*before, mask])[-1] for before in (PROMPT, [mask] * 6))
    expected = float((u + 2.5 * (c - u)).log_softmax(0)[TEXT[0]])
    assert llm.score(PROMPT, TEXT[:1], SamplingParams(cfg_scale=1.5)) == pytest.approx([expected], abs=2e-3)


def test_the_estimate_is_seeded_and_centred_on_the_bound():
    llm, text = llm_of("llada"), TEXT[:5]
    (bound,) = llm.score(PROMPT, text, samples=31)  # every way to mask five tokens
    estimates = llm.score(PROMPT, [text] * 60, [SamplingParams(seed=seed) for seed in range(60)], samples=4)
    assert len(set(estimates)) > 50 and llm.score(PROMPT, text, SamplingParams(seed=7), samples=4) == [estimates[7]]
    assert fmean(estimates) == pytest.approx(bound, abs=3 * float(torch.tensor(estimates).std()) / 60**0.5)


@pytest.mark.parametrize(("family", "size"), [("sdar", 4), ("llada2_2", 8), ("llada", None)])
def test_a_score_is_the_same_alone_and_in_a_tight_batch(family, size):
    prompts, texts = [random_prompt(length) for length in (3, 29, 18)], [TEXT, TEXT[:2], TEXT * 2]
    params = SamplingParams(block_size=size)
    alone = [llm_of(family).score(*pair, params, samples=6)[0] for pair in zip(prompts, texts, strict=True)]
    tight = tiny_llm(
        DATA / family, page_size=3, num_pages=20, max_num_batched_tokens=24 if size else 40, max_num_seqs=5
    )
    assert tight.score(prompts, texts, params, samples=6) == alone
    assert tight.engine.stats().held_pages == 0


def test_a_continuation_of_many_blocks_takes_two_forwards_and_the_cache_changes_no_score():
    arguments = random_prompt(9), random_prompt(90), SamplingParams(block_size=4)
    cached, uncached = (tiny_llm(page_size=4, num_pages=2048, enable_prefix_caching=on) for on in (True, False))
    assert cached.score(*arguments, samples=3) == uncached.score(*arguments, samples=3)
    assert cached.engine.stats().forwards == 2


def test_text_is_scored_as_its_tokens():
    llm = llm_of("llada")
    prompt, text = llm.prompts.plain("hello").token_ids, llm.prompts.encode(" there", add_special_tokens=False)
    assert llm.score("hello", [" there"], samples=4) == llm.score(prompt, text, samples=4)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((PROMPT, ""), {}, "at least one token"),
        ((PROMPT, [10**6]), {}, "outside the vocabulary"),
        ((PROMPT, [1] * 251), {}, "maximum context"),
        (([PROMPT] * 2, [TEXT] * 3), {}, "3 continuations for 2 prompts"),
        ((PROMPT, TEXT), {"samples": 0}, "samples must be"),
        ((PROMPT, TEXT, SamplingParams(temperature=0.5)), {}, "plays no part"),
        ((PROMPT, TEXT, BLOCKS), {}, "plays no part"),
    ],
)
def test_bad_input_is_refused(arguments, options, message):
    with pytest.raises(ParameterError, match=message):
        llm_of("llada").score(*arguments, **options)


def test_what_the_engine_cannot_score_is_refused(tmp_path):
    with pytest.raises(ParameterError, match="cannot score"):
        tiny_llm(edited_copy(SDAR, tmp_path / "hybrid", {"reasoning": SECTION}), num_pages=8).score(PROMPT, TEXT)
    with pytest.raises(ParameterError, match="13 rows in one forward"):
        tiny_llm(DATA / "llada", max_num_batched_tokens=12, num_pages=8).score(PROMPT, TEXT)


def test_a_score_between_a_streams_steps_is_refused_and_the_stream_goes_on():
    llm, params = llm_of("llada"), SamplingParams(max_tokens=6)
    expected, stream = llm.generate(PROMPT, params)[0].outputs, llm.stream([PROMPT], params, "drafts")
    next(stream)
    with pytest.raises(RuntimeError, match="still streaming"):
        llm.score(PROMPT, TEXT)
    assert list(stream)[-1][1].outputs == expected


@pytest.mark.parametrize(("family", "settings"), [("llada", {"cfg_scale": 1.0}), ("nemotron", {}), ("llada2_2", {})])
def test_padded_steps_and_a_forward_left_in_flight_change_no_score(family, settings):
    llm, params = tiny_llm(DATA / family, num_pages=64, max_num_seqs=5), SamplingParams(**settings)
    llm.engine.runner.use_static_buffers()
    llm.engine.overlap = True
    stream = llm.stream([TEXT], SamplingParams(max_tokens=16), "drafts")
    next(stream)
    stream.close()
    assert llm.score(PROMPT, TEXT, params, samples=6) == llm_of(family).score(PROMPT, TEXT, params, samples=6)
