"""Rows whose hidden states are never read stop after the last layer's KV, and no result changes by a bit."""

from ctypes import c_void_p, cast
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.decoders.support import run
from tests.families.support import llm_of, random_prompt
from tests.models.test_adapters import make as make_adapter
from tests.support import DATA, SDAR, edited_copy, tiny_llm
from unmask import ModelError, SamplingParams
from unmask.decoders.plan import Plan
from unmask.decoders.prompt import Template
from unmask.decoders.read import MaskedRead
from unmask.engine.worker.runner import Runner
from unmask.engine.worker.warm_up import warm_up
from unmask.kernels.cpu.library import MAX_ARGUMENTS, REPLAYED
from unmask.kernels.cpu.tapes import Tape
from unmask.kernels.formats.nvfp4 import NVFP4Tensor
from unmask.kernels.reference import plain
from unmask.models.transformer import Transformer
from unmask.sampler.batch import SampleRequest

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
    """Leaves out even a single unread row, and makes it NaN, so that reading it cannot go unnoticed.

    Returns the rows of both parts of each forward that left some out.
    """
    execute_rest, counts = Runner.execute_rest, []

    def poisoned(self, begun, read):
        hidden, rows = execute_rest(self, begun, read), begun.packed.rows
        if read:
            hidden[np.setdiff1d(np.arange(rows), read.numbers)] = float("nan")
            counts.append((read.packed.rows, rows))
        return hidden

    def use_min_unread(rows):
        """For every runner. One that is made meanwhile keeps its own value, since later tests may share it."""
        override = property(lambda _: rows, lambda runner, own: vars(runner).update(min_unread=own))
        monkeypatch.setattr(Runner, "min_unread", override, raising=False)

    monkeypatch.setattr(Runner, "execute_rest", poisoned)
    use_min_unread(1)
    shortened = work()
    assert counts
    use_min_unread(10**9)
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


def test_chunks_of_a_prompt_have_no_second_part_even_with_sliding_layers(monkeypatch, tmp_path):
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


def test_padding_joins_no_block_of_routed_rows(monkeypatch):
    llm = tiny_llm(DATA / "llada2_2", num_pages=64)
    llm.engine.runner.use_static_buffers()
    counts = assert_same_with_every_row(monkeypatch, lambda: results(llm, [PLAIN] * 3, overlap=True))
    assert counts[0] == (32, 256)  # Three blocks of 8.


def last_layer(llm):
    """Its weights: of the keys and values, and then those that only the read rows need."""
    layer = llm.engine.model.layers[-1]
    attention, mlp = layer.attention, layer.mlp
    return [attention.qkv.weight, attention.queries.weight, attention.out.weight, mlp.gate_up, mlp.down.weight]


# After a prompt of 8, each block's 8 masks go in 2 steps. A block's first step also stores the 8 rows before it.
BLOCKS = [(random_prompt(8), MASKED | {"max_tokens": 40, "steps": 2})]
ROWS_OF_A_BLOCK = [16, 8, 8, 8, 8, 8, 4, 4, 4, 4]


def test_replayed_tapes_multiply_only_the_masks_after_the_last_keys_and_values(monkeypatch):
    llm, rows, init = tiny_llm(num_pages=16, enable_prefix_caching=False), [], Tape.__init__
    llm.engine.runner.min_unread = 1
    addresses = {cast(weight.struct, c_void_p).value for weight in last_layer(llm)}

    def counting(tape, library, recorder, result):
        """A product's call holds its function, its weight, its input, and its rows."""
        init(tape, library, recorder, result)
        calls, replay = np.frombuffer(bytes(recorder.calls), np.int64).reshape(-1, 1 + MAX_ARGUMENTS), tape.replay
        own = [call[3] for call in calls if "linear" in REPLAYED[call[0]] and call[1] in addresses]
        tape.replay = lambda: rows.extend(own) or replay()

    monkeypatch.setattr(Tape, "__init__", counting)
    run(llm, BLOCKS)
    rows.clear()
    run(llm, BLOCKS)
    assert rows == ROWS_OF_A_BLOCK * 5


def test_replayed_graphs_multiply_only_the_masks_after_the_last_keys_and_values():
    llm, rows = tiny_llm(num_pages=16, max_num_batched_tokens=16, backend="reference"), []
    runner, weights, linear = llm.engine.runner, last_layer(llm), llm.engine.kernels.linear
    runner.min_unread = 1
    runner.use_static_buffers()
    warm_up(runner, show_progress=False)
    captures = runner.graphs.captures

    def counting(x, weight, *bias):
        rows.extend([len(x)] * (weight in weights))
        return linear(x, weight, *bias)

    llm.engine.kernels.linear = counting
    run(llm, BLOCKS)
    assert rows == ROWS_OF_A_BLOCK * 5 and runner.graphs.captures == captures


def test_rows_are_picked_out_only_where_that_saves_more_than_it_costs(monkeypatch):
    llm, picked, execute_rest = tiny_llm(num_pages=64), [], Runner.execute_rest
    monkeypatch.setattr(Runner, "execute_rest", lambda *inputs: picked.append(inputs[-1]) or execute_rest(*inputs))
    run(llm, [(random_prompt(200), MASKED | {"max_tokens": 16})])
    assert [read.numbers.tolist() for read in picked] == [list(range(200, 208))]


def test_open_blocks_that_are_done_leave_the_forward_and_no_result_changes(monkeypatch):
    llm, settings = llm_of("sdar"), PLAIN | {"max_tokens": 24, "block_size": 4, "max_open_blocks": 3, "threshold": 0.5}

    def measured():
        before = llm.engine.stats().rows
        return results(llm, [settings | {"commit": "threshold"}] * 6), llm.engine.stats().rows - before

    answers, rows = measured()
    monkeypatch.setattr(Plan, "trimmed", lambda plan: plan)
    untrimmed, more_rows = measured()
    assert answers == untrimmed and rows < more_rows


@pytest.mark.parametrize(("slot", "shift", "end"), [(5, 0, 8), (8, 0, 12), (8, 1, 8), (13, 0, None)])
def test_a_read_ends_with_the_block_that_predicts_its_last_slot(slot, shift, end):
    scheme = replace(llm_of("sdar").engine.scheme, shift=shift)
    request = SampleRequest("read", SamplingParams(block_size=4), 0, frozenset(), [1] * 4)
    assert MaskedRead(request, Template([2] * 11, [slot - 4], [[3, 4]]), scheme, 64).plan.window_end == end


def test_queries_that_lie_apart_still_share_their_nvfp4_scale_with_keys_and_values():
    llm = tiny_llm(backend="reference", quantization="nvfp4", num_pages=16)
    stored, attention = load_file(SDAR / "model.safetensors"), llm.engine.model.layers[-1].attention
    joined = torch.cat([stored[f"model.layers.2.self_attn.{name}_proj.weight"] for name in "qkv"])
    apart = torch.cat([plain(each.weight).dequantize() for each in (attention.queries, attention.qkv)])
    assert apart.equal(NVFP4Tensor.of(joined).dequantize())
    with pytest.raises(ModelError, match="they share a scale"):
        llm.update_weights({(name := "model.layers.2.self_attn.q_proj.weight"): stored[name]})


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
