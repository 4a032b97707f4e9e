"""Rows whose hidden states are never read stop after the last layer's KV, and no result changes by a bit."""

import pytest
import torch

from tests.decoders.support import run
from tests.families.support import llm_of, random_prompt
from tests.models.test_adapters import make as make_adapter
from tests.support import DATA, SDAR, edited_copy, tiny_llm
from unmask import SamplingParams
from unmask.engine.worker.packing import unpack
from unmask.engine.worker.runner import Runner
from unmask.models.layers import GatedMLP
from unmask.models.transformer import Transformer

PLAIN = {"max_tokens": 10, "ignore_eos": True, "logprobs": 2, "seed": 1, "temperature": 0.7}
MASKED = PLAIN | {"block_size": 8, "commit": "static", "steps": 4}
SETTINGS = {
    "sdar": [MASKED, MASKED | {"edit_threshold": 0.2}, MASKED | {"max_open_blocks": 2}],
    "sdar_moe": [MASKED, MASKED | {"approximate_cache": "delayed"}],
    "llada2": [MASKED],
    "llada2_2": [PLAIN | {"block_size": 16}, PLAIN],  # Its experts are picked for 8 rows at once.
    "dmax": [PLAIN | {"block_size": 8, "temperature": 0}],
    "fast_dllm_v2": [MASKED],
    "llada": [MASKED, MASKED | {"cfg_scale": 1.5}, MASKED | {"approximate_cache": "dual"}],
    "dream": [MASKED, MASKED | {"cfg_scale": 1.5}, MASKED | {"approximate_cache": "prefix"}],
    "nemotron": [MASKED, PLAIN | {"mode": "self_speculation", "block_size": 4}, MASKED | {"prompt_logprobs": 1}],
}


def results(llm, settings, **conditions):
    llm.engine.reset_prefix_cache()
    prompts = ([token % 256 for token in random_prompt(67 + 9 * number)] for number in range(len(settings)))
    outputs = run(llm, list(zip(prompts, settings, strict=True)), **conditions)
    return [(each.outputs[0].token_ids, each.outputs[0].logprobs, each.prompt_logprobs) for each in outputs]


def assert_same_with_every_row(monkeypatch, work):
    """Unread rows are made NaN, so that reading one cannot go unnoticed. Returns each shortened forward's rows."""
    execute, counts = Runner.execute, []

    def poisoned(self, packed):
        hidden = execute(self, packed)
        if read := packed.read:
            numbers, _, batch = unpack(torch.from_numpy(read.buffer), read.rows, read.requests, torch.zeros(1, 1))
            hidden[sorted(set(range(packed.rows)).difference(numbers[batch.hi > 0].tolist()))] = float("nan")
            counts.append((read.rows, packed.rows))
        return hidden

    monkeypatch.setattr(Runner, "execute", poisoned)
    shortened = work()
    assert counts
    monkeypatch.setattr(Runner, "_with_read_rows", lambda self, packed, scheduled: packed)
    assert shortened == work()
    return counts


@pytest.mark.parametrize("family", SETTINGS)
def test_tokens_and_log_probabilities_are_the_same(monkeypatch, family):
    assert_same_with_every_row(monkeypatch, lambda: results(llm_of(family), SETTINGS[family], preempt_every=5))


def test_they_are_the_same_with_a_draft_adapter(monkeypatch, tmp_path):
    adapter = make_adapter(tmp_path, DATA / "nemotron", ("o_proj",))[0]
    llm = tiny_llm(DATA / "nemotron", num_pages=64, draft_adapter=adapter)
    settings = [PLAIN | {"mode": "self_speculation", "block_size": 4}] * 3
    assert_same_with_every_row(monkeypatch, lambda: results(llm, settings, preempt_every=3))


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantization": "int8", "quantize_activations": True}])
def test_they_are_the_same_in_fewer_bits(monkeypatch, options):
    llm = tiny_llm(num_pages=64, **options)
    assert_same_with_every_row(monkeypatch, lambda: results(llm, SETTINGS["sdar"]))


@pytest.mark.parametrize(("family", "scale"), [("sdar", None), ("llada", None), ("dream", 1.0)])
def test_likelihoods_are_the_same(monkeypatch, family, scale):
    params = SamplingParams(cfg_scale=scale, seed=0)
    assert_same_with_every_row(
        monkeypatch, lambda: llm_of(family).score([random_prompt(70)], [random_prompt(6)], params, samples=3)
    )


def test_chunks_of_a_prompt_keep_one_row_even_with_sliding_layers(monkeypatch, tmp_path):
    config = {"model_type": "qwen3", "architectures": None}
    config |= {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "layer_types": None}
    llm = tiny_llm(edited_copy(SDAR, tmp_path / "model", config), num_pages=64, max_num_batched_tokens=66)
    counts = assert_same_with_every_row(monkeypatch, lambda: results(llm, [PLAIN, PLAIN | {"prompt_logprobs": 1}]))
    assert counts[0] == (1, 66)


def test_a_padded_forward_too_large_for_a_graph_pads_its_read_rows_to_a_bucket(monkeypatch):
    llm = tiny_llm(num_pages=256, max_num_batched_tokens=2500)
    llm.engine.runner.use_static_buffers()
    settings = [MASKED | {"max_tokens": 1, "steps": 1}] * 16
    counts = assert_same_with_every_row(monkeypatch, lambda: results(llm, settings, overlap=True))
    assert counts == [(80, 2304)]


def test_padding_joins_no_block_of_routed_rows(monkeypatch):
    llm = tiny_llm(DATA / "llada2_2", num_pages=64)
    llm.engine.runner.use_static_buffers()
    monkeypatch.setattr("unmask.engine.worker.runner.GRAPH_ROWS", 64)
    counts = assert_same_with_every_row(monkeypatch, lambda: results(llm, [PLAIN] * 3, overlap=True))
    assert counts[0] == (32, 256)  # Three blocks of 8.


def test_the_last_mlp_gets_only_the_masks(monkeypatch):
    rows, call = [], GatedMLP.__call__
    monkeypatch.setattr(GatedMLP, "__call__", lambda self, x, batch: rows.append(len(x)) or call(self, x, batch))
    run(tiny_llm(num_pages=16), [(random_prompt(75), MASKED | {"max_tokens": 5, "steps": 1})])
    assert rows == [80, 80, 5]


def test_a_subclass_with_a_forward_of_its_own_runs_every_row():
    class Own(Transformer):
        def forward(self, ids, batch, caches):
            return super().forward(ids, batch, caches) * 2

    own = Own.__new__(Own)
    vars(own).update(vars(llm_of("sdar").engine.model))
    assert llm_of("sdar").engine.model.read_block and not own.read_block


@pytest.mark.slow
def test_two_ranks_give_the_tokens_of_one():
    with tiny_llm(DATA / "llada", num_pages=64, tensor_parallel_size=2) as llm:
        shared, alone = (results(each, SETTINGS["llada"]) for each in (llm, llm_of("llada")))
    assert [tokens for tokens, *_ in shared] == [tokens for tokens, *_ in alone]
