"""Draws, filters, penalties and log-probabilities, against transformers on the same weights."""

import random
from collections import Counter

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import SDAR, edited_copy, tiny_llm, token_ids
from unmask import SamplingParams

PROMPT = [83, 81, 64, 262, 268, 264, 257]  # one position of its block is left
MASK = 311


@pytest.fixture(scope="module")
def llm():
    return tiny_llm()


@pytest.fixture(scope="module")
def logits():
    """Of the first generated position."""
    config = transformers.Qwen3Config.from_json_file(SDAR / "config.json")
    config._attn_implementation = "eager"
    model = transformers.Qwen3ForCausalLM(config).eval()
    model.load_state_dict(load_file(SDAR / "model.safetensors"))
    blocks = torch.arange(8) // 4
    bias = torch.where(blocks[None] <= blocks[:, None], 0, -torch.inf)[None, None]
    with torch.no_grad():
        return model(torch.tensor([[*PROMPT, MASK]]), attention_mask=bias).logits[0, -1]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 2.5},
        {"temperature": 3.0, "top_k": 5},
        {"temperature": 2.0, "top_p": 0.7},
        {"temperature": 4.0, "top_k": 12, "top_p": 0.6, "repetition_penalty": 3.0},
    ],
    ids=str,
)
def test_draws_fit_the_distribution(logits, backend, settings):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(settings.get("repetition_penalty", 1.0)),
        transformers.TemperatureLogitsWarper(settings["temperature"]),
        transformers.TopKLogitsWarper(settings.get("top_k", 320)),
        transformers.TopPLogitsWarper(settings.get("top_p", 1.0)),
    ]
    scores = transformers.LogitsProcessorList(processors)(torch.tensor([PROMPT]), logits[None].clone())[0]
    expected = scores.index_fill(0, torch.tensor(MASK), -torch.inf).softmax(-1)
    draws = 2000 if backend == "cpu" else 500
    (output,) = tiny_llm(backend=backend).generate(
        PROMPT, SamplingParams(n=draws, seed=1, max_tokens=1, ignore_eos=True, **settings)
    )
    counts = Counter(answer.token_ids[0] for answer in output.outputs)
    observed = torch.tensor([counts[token] for token in range(320)]) / draws
    assert not observed[expected == 0].any()
    assert (observed.cumsum(0) - expected.cumsum(0)).abs().max() < 1.95 / draws**0.5  # Kolmogorov-Smirnov, at 0.1%
    assert len(counts) > 1


def test_log_probabilities_come_before_temperature_and_penalty(llm, logits):
    params = SamplingParams(n=8, seed=0, max_tokens=1, ignore_eos=True, temperature=3, repetition_penalty=5, logprobs=3)
    expected = logits.log_softmax(-1)
    ranked = expected.argsort(descending=True).tolist()
    for answer in llm.generate(PROMPT, params)[0].outputs:
        (token,), (entry,) = answer.token_ids, answer.logprobs
        assert list(entry) == list(dict.fromkeys([token, *ranked[:3]]))
        for other, logprob in entry.items():
            assert logprob.logprob == pytest.approx(expected[other].item(), abs=1e-3)
            assert logprob.rank == ranked.index(other) + 1
        assert answer.cumulative_logprob == entry[token].logprob


def test_answers_differ_and_a_seed_repeats_them(llm):
    def answers(seed):
        return token_ids(
            llm.generate(PROMPT, SamplingParams(n=8, seed=seed, temperature=4, max_tokens=16, ignore_eos=True))
        )[0]

    assert len(set(map(tuple, answers(1) + answers(2) + answers(None) + answers(None)))) == 32
    assert answers(1) == answers(1)


@pytest.mark.slow
def test_requests_keep_their_own_settings_alone_batched_and_shuffled(llm):
    rng = random.Random(0)
    rules = [{"commit": rule} for rule in ("static", "threshold", "left_to_right", "ancestral", "apd")]
    requests = [
        (
            rng.choices(range(300), k=rng.randint(1, 30)),
            SamplingParams(
                **rules[seed % 5],
                seed=seed,
                max_tokens=rng.randint(1, 24),
                block_size=rng.choice([2, 4, 8, 16]),
                steps=rng.choice([2, 3, 8]),
                temperature=rng.choice([0, 0.7, 1.5]),
                top_k=rng.choice([0, 0, 7]),
                top_p=rng.choice([1, 1, 0.8]),
                repetition_penalty=rng.choice([1, 1, 1.4]),
                logprobs=rng.choice([None, 0, 4]),
                edit_threshold=rng.choice([None, None, 0.6]),
            ),
        )
        for seed in range(40)
    ]
    alone = [llm.generate(prompt, params)[0].outputs for prompt, params in requests]
    small_chunks = tiny_llm(page_size=3, max_num_batched_tokens=50)
    small_chunks.engine.runner.head.chunk_rows = 7
    for engine, order in ((llm, list(range(40))), (small_chunks, rng.sample(range(40), 40))):
        outputs = engine.generate(*zip(*(requests[i] for i in order), strict=True))
        assert [output.outputs for output in outputs] == [alone[i] for i in order]  # log-probabilities to the bit


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1}, {"temperature": 1, "top_k": 1}])
def test_the_mask_is_never_proposed_even_when_it_is_the_best_token(tmp_path, logits, settings):
    best = logits.argmax().item()

    def favour_the_mask(tensors):
        tensors["lm_head.weight"][MASK] = 1.5 * tensors["lm_head.weight"][best]

    llm = tiny_llm(edited_copy(SDAR, tmp_path / "model", tensors=favour_the_mask))
    answers = llm.generate(PROMPT, SamplingParams(n=50, seed=0, max_tokens=1, logprobs=1, **settings))[0].outputs
    assert Counter(answer.token_ids[0] for answer in answers).most_common()[0][0] == best
    assert all(answer.token_ids != [MASK] and answer.logprobs[0][MASK].rank == 1 for answer in answers)


def test_the_heads_memory_does_not_grow_with_the_batch(tmp_path):
    vocabulary = 2**16

    class LargestLogits(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (vocabulary,):
                self.largest = max(self.largest, result.numel())
            return result

    llm = tiny_llm(edited_copy(SDAR, tmp_path / "model", {"vocab_size": vocabulary}), load_format="dummy", page_size=64)
    peaks = []
    for requests in (2, 12):
        with LargestLogits() as watch:
            llm.generate([[1] * 32] * requests, SamplingParams(block_size=32, steps=1, max_tokens=32, logprobs=1))
        peaks.append(watch.largest)
    assert peaks == [64 * vocabulary] * 2
