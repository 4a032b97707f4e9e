"""Rows whose hidden states are never read stop after the last layer's KV, and no result changes by a bit."""

import pytest

from tests.decoders.support import run
from tests.families.support import llm_of, random_prompt
from tests.support import DATA, SDAR, edited_copy, tiny_llm
from unmask import SamplingParams
from unmask.models.layers import GatedMLP
from unmask.models.transformer import Transformer

PLAIN = {"max_tokens": 10, "ignore_eos": True, "logprobs": 2, "seed": 1, "temperature": 0.7}
MASKED = PLAIN | {"block_size": 8, "commit": "static", "steps": 4}
SETTINGS = {
    "sdar": [MASKED, MASKED | {"edit_threshold": 0.2}, MASKED | {"max_open_blocks": 2}],
    "sdar_moe": [MASKED, MASKED | {"approximate_cache": "delayed"}],
    "llada2": [MASKED],
    "fast_dllm_v2": [MASKED],
    "llada": [MASKED, MASKED | {"cfg_scale": 1.5}, MASKED | {"approximate_cache": "dual"}],
    "dream": [MASKED, MASKED | {"cfg_scale": 1.5}, MASKED | {"approximate_cache": "prefix"}],
    "nemotron": [MASKED, PLAIN | {"mode": "self_speculation", "block_size": 4}, MASKED | {"prompt_logprobs": 1}],
}


def results(llm, settings, **conditions):
    llm.engine.reset_prefix_cache()
    requests = [(random_prompt(67 + 9 * number), each) for number, each in enumerate(settings)]
    outputs = run(llm, requests, **conditions)
    return [(each.outputs[0].token_ids, each.outputs[0].logprobs, each.prompt_logprobs) for each in outputs]


def assert_same_with_every_row(monkeypatch, work):
    """Unread rows are made NaN, so that reading one cannot go unnoticed. Returns each shortened forward's rows."""
    forward_for, counts = Transformer.forward_for, []

    def poisoned(self, read, ids, batch, caches):
        hidden, real = forward_for(self, read, ids, batch, caches), read.numbers[read.batch.hi > 0].tolist()
        hidden[sorted(set(range(len(ids))).difference(real))] = float("nan")
        counts.append((len(read.numbers), len(ids)))
        return hidden

    monkeypatch.setattr(Transformer, "forward_for", poisoned)
    shortened = work()
    assert counts
    monkeypatch.setattr(Transformer, "skips_unread_rows", False)
    assert shortened == work()
    return counts


@pytest.mark.parametrize("family", SETTINGS)
def test_tokens_and_log_probabilities_are_the_same(monkeypatch, family):
    assert_same_with_every_row(monkeypatch, lambda: results(llm_of(family), SETTINGS[family], preempt_every=5))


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


def test_chunks_of_a_prompt_read_no_row_even_with_sliding_layers(monkeypatch, tmp_path):
    config = {"model_type": "qwen3", "architectures": None}
    config |= {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "layer_types": None}
    llm = tiny_llm(edited_copy(SDAR, tmp_path / "model", config), num_pages=64, max_num_batched_tokens=66)
    counts = assert_same_with_every_row(monkeypatch, lambda: results(llm, [PLAIN, PLAIN | {"prompt_logprobs": 1}]))
    assert counts[0] == (0, 66)


def test_a_padded_forward_too_large_for_a_graph_pads_its_read_rows_to_a_bucket(monkeypatch):
    llm = tiny_llm(num_pages=256, max_num_batched_tokens=2500)
    llm.engine.runner.use_static_buffers()
    settings = [MASKED | {"max_tokens": 1, "steps": 1}] * 16
    counts = assert_same_with_every_row(monkeypatch, lambda: results(llm, settings, overlap=True))
    assert counts == [(80, 2304)]


def test_the_last_mlp_gets_only_the_masks(monkeypatch):
    rows, call = [], GatedMLP.__call__
    monkeypatch.setattr(GatedMLP, "__call__", lambda self, x, batch: rows.append(len(x)) or call(self, x, batch))
    run(tiny_llm(num_pages=16), [(random_prompt(75), MASKED | {"max_tokens": 5, "steps": 1})])
    assert rows == [80, 80, 5]


def test_networks_whose_rows_may_depend_on_each_other_run_them_all():
    class Own(Transformer):
        def forward(self, ids, batch, caches):
            return super().forward(ids, batch, caches) * 2

    own = Own.__new__(Own)
    vars(own).update(vars(llm_of("sdar").engine.model))
    assert llm_of("sdar").engine.model.skips_unread_rows
    assert not own.skips_unread_rows and not llm_of("llada2_2").engine.model.skips_unread_rows


@pytest.mark.slow
def test_two_ranks_give_the_tokens_of_one():
    with tiny_llm(DATA / "llada", num_pages=64, tensor_parallel_size=2) as llm:
        shared, alone = (results(each, SETTINGS["llada"]) for each in (llm, llm_of("llada")))
    assert [tokens for tokens, *_ in shared] == [tokens for tokens, *_ in alone]
