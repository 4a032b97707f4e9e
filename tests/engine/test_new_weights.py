"""After an update, or a sleep, an engine gives what a fresh engine gives on the same weights."""

import asyncio
import shutil
import weakref
import zlib

import pytest
import torch
from safetensors.torch import load_file

from tests.diffusion_gemma import tiny
from tests.engine.test_gpu_path import warmed
from tests.families.conftest import masked_lms  # noqa: F401 - a fixture
from tests.families.support import model_of, random_prompt, raw_logits
from tests.models.test_adapters import in_two_shards
from tests.models.test_adapters import make as make_adapter
from tests.server.mixins import Puppet, until
from tests.server.support import gated
from tests.support import DATA, SDAR, edited_copy, tiny_llm
from unmask import AsyncLLM, EngineDeadError, EngineSleepingError, ModelError, ParameterError, SamplingParams
from unmask.config.registered import REGISTERED
from unmask.families import Family, register_family
from unmask.kernels import formats
from unmask.kernels.cpu.weights import FloatPanels
from unmask.kernels.interface import Kernels
from unmask.models.families import sdar
from unmask.models.loading.quantize import quantize_checkpoint
from unmask.models.loading.record import LoadRecord, tensors_in
from unmask.models.loading.update import plan_update

MOE = DATA / "sdar_moe"
FORMATS = [None, *formats.FORMATS]
PROMPTS = [random_prompt(37), random_prompt(5)]
PARAMS = SamplingParams(max_tokens=8, ignore_eos=True, temperature=0.0, logprobs=0)
Q, K, V = (f"model.layers.1.self_attn.{name}_proj.weight" for name in "qkv")
TABLE, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def engine(folder=SDAR, **options):
    return tiny_llm(folder, num_pages=64, **options)


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def trained(base, target, only=None):
    """A copy of the model in which every tensor, or `only` some, has other values."""

    def change(weights):
        for name in only or weights:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            weights[name] = weights[name].float() * (1 + 0.4 * torch.randn(weights[name].shape, generator=generator))

    return edited_copy(base, target, tensors=change)


def summary(outputs):
    """Tokens and their log-probabilities, which show any difference in the weights."""
    return [(output.outputs[0].token_ids, output.outputs[0].cumulative_logprob) for output in outputs]


def answers(llm):
    return summary(llm.generate(PROMPTS, PARAMS, use_tqdm=False))


def assert_like_fresh(llm, folder, **options):
    with engine(folder, **options) as fresh:
        assert answers(llm) == answers(fresh)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return trained(SDAR, tmp_path_factory.mktemp("new") / "sdar")


def check_every_way_to_update(base, tmp_path, **options):
    new = trained(base, tmp_path / base.name)
    with engine(new, **options) as fresh:
        expected = answers(fresh)
    with engine(base, **options) as llm:
        before = answers(llm)
        assert before != expected
        llm.update_weights(new)
        assert answers(llm) == expected
        with pytest.raises(ModelError, match="nowhere"):
            llm.update_weights({"nowhere": torch.ones(1)})
        llm.update_weights(weights_of(base).items())
        assert answers(llm) == before
        llm.sleep(2)
        llm.wake_up(["weights"])
        llm.update_weights(weights_of(new))
        llm.wake_up(["kv_cache"])
        assert answers(llm) == expected
        llm.sleep(1)
        llm.wake_up()
        assert answers(llm) == expected


@pytest.mark.parametrize("format", FORMATS)
def test_on_one_rank(format, tmp_path):
    check_every_way_to_update(MOE if format in (None, "nvfp4") else SDAR, tmp_path, quantization=format)


@pytest.mark.parametrize(
    "options",
    [{"backend": "reference"}, {"dtype": "bfloat16"}, {"quantization": "nvfp4", "quantize_activations": True}],
)
def test_in_other_layouts(options, tmp_path):
    check_every_way_to_update(DATA / "llada2", tmp_path, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("base", "format"), [(SDAR, None), (MOE, "nvfp4")], ids=["dense", "moe"])
def test_on_two_ranks(base, format, tmp_path):
    check_every_way_to_update(base, tmp_path, quantization=format, tensor_parallel_size=2)


def widened(base, target):
    """The model with heads and MLPs so wide that every format can split them over two ranks."""

    def repeat(weights):
        for name, tensor in weights.items():
            times = 8 if "experts" in name else 2
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                weights[name] = tensor.repeat(1, times)
            elif name.endswith(("_proj.weight", "q_norm.weight", "k_norm.weight")):
                weights[name] = torch.cat([tensor] * times)

    sizes = {"head_dim": 64, "intermediate_size": 256} | ({"moe_intermediate_size": 256} if base == MOE else {})
    return edited_copy(base, target, sizes, repeat)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("base", [SDAR, MOE], ids=["dense", "moe"])
def test_each_format_in_two_shards(base, format, tmp_path):
    old = widened(base, tmp_path / "old")
    new = trained(old, tmp_path / "new")

    def updated_and_fresh(shard):
        model, fresh = (model_of(folder, quantization=format, shard=shard) for folder in (old, new))
        plan_update(model.load_record, new).apply()
        return raw_logits(model, PROMPTS[1]), raw_logits(fresh, PROMPTS[1])

    assert all(updated.equal(fresh) for updated, fresh in in_two_shards(updated_and_fresh))


@pytest.mark.parametrize("format", [None, "int8", "fp8", "fp8_block"])
def test_one_matrix_of_a_fused_weight_and_one_expert(format, tmp_path):
    names = [K, "model.layers.0.mlp.experts.3.up_proj.weight", NORM]
    new, llm = trained(MOE, tmp_path / "new", names), engine(MOE, quantization=format)
    for name in names:
        llm.update_weights([(name, weights_of(new)[name])])
    assert_like_fresh(llm, new, quantization=format)


def test_matrices_that_share_a_scale_come_together(tmp_path):
    new, llm = trained(SDAR, tmp_path / "new", [Q, K, V]), engine(quantization="nvfp4")
    with pytest.raises(ModelError, match=f"{Q} must be given together with {K}, {V}"):
        llm.update_weights({Q: weights_of(new)[Q]})
    llm.update_weights({name: weights_of(new)[name] for name in (Q, K, V)})
    assert_like_fresh(llm, new, quantization="nvfp4")


@pytest.mark.parametrize("format", [None, "nvfp4"])
@pytest.mark.parametrize("names", [[TABLE], [HEAD], [TABLE, HEAD]])
def test_a_tied_head_follows_its_table_under_either_name(names, format, tmp_path):
    base = edited_copy(SDAR, tmp_path / "tied", {"tie_word_embeddings": True}, lambda weights: weights.pop(HEAD))
    new, llm = trained(base, tmp_path / "new", [TABLE]), engine(base, quantization=format)
    table = weights_of(new)[TABLE]
    with pytest.raises(ModelError, match=f"{HEAD} differs from {TABLE}"):
        llm.update_weights({TABLE: table, HEAD: table + 1})
    llm.update_weights(dict.fromkeys(names, table))
    assert_like_fresh(llm, new, quantization=format)


@pytest.mark.parametrize("format", [None, "int8"])
def test_a_head_with_values_of_its_own_is_not_tied_whatever_the_config_says(format, tmp_path):
    base = edited_copy(SDAR, tmp_path / "base", {"tie_word_embeddings": True})
    new, llm = trained(base, tmp_path / "new", [TABLE]), engine(base, quantization=format)
    llm.update_weights({TABLE: weights_of(new)[TABLE]})
    assert_like_fresh(llm, new, quantization=format)


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_experts_may_come_stacked_as_transformers_holds_them(format, tmp_path):
    new, llm = trained(MOE, tmp_path / "new"), engine(MOE, quantization=format)
    weights = weights_of(new)
    for module in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        gate, up, down = (
            torch.stack([weights.pop(f"{module}.{expert}.{name}_proj.weight") for expert in range(8)])
            for name in ("gate", "up", "down")
        )
        weights |= {f"{module}.gate_up_proj": torch.cat([gate, up], 1), f"{module}.down_proj": down}
    llm.update_weights(weights)
    assert_like_fresh(llm, new, quantization=format)


@pytest.mark.parametrize("format", ["int8", "fp8", "nvfp4"])
def test_a_quantized_checkpoint_takes_weights_in_its_format_or_unquantized(format, new, tmp_path):
    for name, source in {"old": SDAR, "new": new}.items():
        quantize_checkpoint(str(source), tmp_path / name, quantization=format)
    llm = engine(tmp_path / "old")
    before = answers(llm)
    llm.update_weights(tmp_path / "new")
    assert_like_fresh(llm, tmp_path / "new")
    llm.update_weights(weights_of(tmp_path / "old"))
    assert answers(llm) == before
    llm.update_weights(new)
    assert_like_fresh(llm, new, quantization=format)
    with pytest.raises(ModelError, match=f"is {format}, but it was loaded as torch.float32"):
        engine().update_weights(tmp_path / "new")


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_float32_values_are_not_rounded_to_the_type_of_the_first_checkpoint(stored, tmp_path):
    base = edited_copy(SDAR, tmp_path / "half", tensors=lambda w: w.update({n: t.to(stored) for n, t in w.items()}))
    new, llm = trained(base, tmp_path / "new", [K]), engine(base)
    answers(llm)  # which records tapes
    llm.update_weights({K: weights_of(new)[K]})
    assert_like_fresh(llm, new)


@pytest.mark.parametrize(("base", "option"), [("sdar", "adapter"), ("nemotron", "draft_adapter")])
def test_an_adapter_stays_even_if_its_folder_is_gone(base, option, tmp_path):
    adapter, new = make_adapter(tmp_path, DATA / base, ("o_proj",))[0], trained(DATA / base, tmp_path / "new")
    params = SamplingParams(mode="self_speculation").over(PARAMS) if base == "nemotron" else PARAMS
    llm, fresh = (engine(folder, quantization="int8", **{option: adapter}) for folder in (DATA / base, new))
    shutil.rmtree(adapter)
    llm.sleep(2)
    llm.wake_up()
    llm.update_weights(new)
    assert [o.outputs for o in llm.generate(PROMPTS, params)] == [o.outputs for o in fresh.generate(PROMPTS, params)]


def test_an_engine_may_start_on_dummy_weights(new):
    llm = engine(load_format="dummy")
    llm.update_weights(new)
    assert_like_fresh(llm, new)


def updated_logits(base, weights):
    model = model_of(base)
    plan_update(model.load_record, weights).apply()
    return raw_logits(model, PROMPTS[0])


@pytest.mark.slow
def test_masked_language_models_take_the_state_dict_of_transformers(masked_lms, tmp_path):  # noqa: F811
    for kind, (folder, model) in masked_lms.items():
        expected = raw_logits(model_of(folder), PROMPTS[0])
        assert updated_logits(trained(folder, tmp_path / kind), model.state_dict()).equal(expected), kind


@pytest.mark.slow
def test_diffusion_gemma_with_its_stacked_scalars_and_its_vision_tower(tmp_path):
    base = tiny.build(tmp_path / "base")
    new, model = trained(base, tmp_path / "new"), model_of(base)
    plan_update(model.load_record, new).apply()
    fresh = model_of(new)
    assert raw_logits(model, list(range(20))).equal(raw_logits(fresh, list(range(20))))
    image = fresh.vision.largest()
    assert model.vision.embed(image).equal(fresh.vision.embed(image))
    plan_update(model.load_record, dict([weights_of(new).popitem()])).apply()  # the others keep their new values
    assert model.vision.embed(image).equal(fresh.vision.embed(image))
    for each in (model, fresh):  # the record of the load has no second copy of the tower
        tower = {tensor.data_ptr() for tensor in each.vision._tower.state_dict().values()}
        assert tower == {kept.value.data_ptr() for kept in each.load_record.values if "vision_tower" in kept.name}


def test_a_family_may_compute_with_what_it_loads(tmp_path):
    own = sdar.FAMILIES[0]

    def build(folder, load):
        model = own.build(folder, load)
        gain = load.tensor(NORM, 64).add_(1) * model.layers[0].mlp_norm
        gain = gain + model.embed(torch.tensor([3], dtype=torch.int32, device=load.kernels.device))
        forward = model.forward
        model.forward = lambda *inputs: forward(*inputs) * gain
        return model

    register_family(Family("gains", ("Gains",), build, own.scheme))
    try:
        base = edited_copy(SDAR, tmp_path / "base", {"model_type": "gains", "architectures": ["Gains"]})
        names = [NORM, "model.layers.0.post_attention_layernorm.weight", TABLE]
        new, llm = trained(base, tmp_path / "new", names), engine(base)
        for name in names:
            llm.update_weights({name: weights_of(new)[name]})
        assert_like_fresh(llm, new)
    finally:
        REGISTERED.clear()


def test_an_update_keeps_addresses_and_tapes_and_empties_the_prefix_cache(new):
    llm = engine()
    for _ in range(4):
        (output,) = llm.generate(PROMPTS[0], PARAMS)
    assert output.num_cached_tokens and output.weight_version == "0"
    tapes, tensors = llm.engine.runner.tapes, tensors_in(llm.engine.model, (Kernels, LoadRecord))
    replays, addresses = tapes.replays, [tensor.data_ptr() for tensor in tensors]
    assert llm.update_weights(new) == "1"
    (output,) = llm.generate(PROMPTS[0], PARAMS)
    assert not output.num_cached_tokens and output.weight_version == "1" and tapes.replays > replays
    assert addresses == [tensor.data_ptr() for tensor in tensors_in(llm.engine.model, (Kernels, LoadRecord))]
    assert summary([output]) == answers(engine(new))[:1]
    assert llm.update_weights(new, "step-7") == llm.generate(PROMPTS[0], PARAMS)[0].weight_version == "step-7"


def test_an_iterator_may_reuse_its_buffer(new):
    def pairs():
        buffer = torch.empty(2**15)
        for name, tensor in weights_of(new).items():
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    llm = engine()
    llm.update_weights(pairs())
    assert_like_fresh(llm, new)


@pytest.mark.parametrize("as_folder", [False, True])
@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("model.layers.9.mlp.up_proj.weight", torch.ones(128, 64), "no tensor named model.layers.9.mlp.up_proj"),
        (HEAD, torch.ones(321, 64), rf"{HEAD} has shape \[321, 64\]"),
        (HEAD, torch.ones(320, 64).index_fill_(0, torch.tensor(319), torch.nan), f"{HEAD} holds NaN"),
        (NORM, torch.full((64,), torch.inf), f"{NORM} holds NaN or an infinity"),
        (HEAD, torch.ones(320, 64, dtype=torch.int64), f"{HEAD} is stored as I64"),
    ],
)
def test_a_bad_tensor_is_refused_by_name_and_the_old_weights_still_serve(name, tensor, cause, as_folder, new, tmp_path):
    llm, bad = engine(), edited_copy(new, tmp_path / "bad", tensors=lambda weights: weights.update({name: tensor}))
    before = answers(llm)
    with pytest.raises(ModelError, match=cause):
        llm.update_weights(bad if as_folder else weights_of(bad))
    llm.reset_prefix_cache()
    assert answers(llm) == before and llm.engine.weights.version == "0"


def test_bad_arguments_are_refused(new):
    llm, norm = engine(), torch.ones(64)
    for call, cause in [
        (lambda: llm.update_weights(""), "not a folder"),
        (lambda: llm.update_weights(new / "model.safetensors"), "not a folder"),
        (lambda: llm.update_weights(torch.nn.Linear(2, 2)), "got Linear"),
        (lambda: llm.update_weights(torch.nn.Linear(2, 2).parameters()), "one item is a Parameter"),
        (lambda: llm.update_weights([]), "holds no tensor"),
        (lambda: llm.update_weights([(NORM, norm), (NORM, norm)]), "given twice"),
        (lambda: llm.update_weights({NORM: norm.to("meta")}), "not a plain tensor"),
        (lambda: llm.update_weights({NORM: norm.double()}), "is torch.float64"),
        (lambda: llm.update_weights(new, 3), "weight_version must be a string"),
        (lambda: llm.sleep(3), "level must be 1 or 2"),
        (lambda: llm.wake_up("weights"), "tags must be a list"),
    ]:
        with pytest.raises((ParameterError, ModelError), match=cause):
            call()
    next(stream := llm.stream(PROMPTS, PARAMS))
    for call in (llm.sleep, lambda: llm.update_weights(new)):
        with pytest.raises(RuntimeError, match="finish or close the stream"):
            call()
    stream.close()
    assert_like_fresh(llm, SDAR)


def interrupt(*arguments):
    raise KeyboardInterrupt


def test_an_interrupted_update_serves_nothing_until_it_is_repeated(new, monkeypatch):
    llm = engine()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FloatPanels, "_write", interrupt)
        llm.update_weights(new)
    with pytest.raises(EngineSleepingError, match="unfinished update"):
        answers(llm)
    llm.update_weights(new)
    assert_like_fresh(llm, new)


def test_an_update_that_runs_out_of_memory_while_widening_serves_nothing_until_it_is_repeated(tmp_path, monkeypatch):
    base = edited_copy(SDAR, tmp_path / "half", tensors=lambda w: w.update({n: t.bfloat16() for n, t in w.items()}))
    new, llm, widen = trained(base, tmp_path / "new", [K]), engine(base), FloatPanels.to_float32

    def widen_and_fail(weight):
        widen(weight)
        raise MemoryError

    answers(llm)  # which records tapes
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(FloatPanels, "to_float32", widen_and_fail)
        llm.update_weights({K: weights_of(new)[K]})
    with pytest.raises(EngineSleepingError, match=f"{K} has no values"):
        answers(llm)
    llm.update_weights({K: weights_of(new)[K]})
    assert_like_fresh(llm, new)


def test_an_interrupted_update_must_be_repeated_for_its_norms_too(new, monkeypatch):
    llm, weights = engine(), weights_of(new)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.UntypedStorage, "copy_", interrupt)
        llm.update_weights(new)
    norm = weights.pop(NORM)
    llm.update_weights(weights)
    with pytest.raises(EngineSleepingError, match=f"{NORM} has no values"):
        answers(llm)
    llm.update_weights({NORM: norm})
    assert_like_fresh(llm, new)


def test_a_sleeping_engine_refuses_requests_until_it_is_whole_again(new):
    llm, weights = engine(), weights_of(new)
    llm.sleep(2)
    assert llm.is_sleeping()
    for call in (lambda: answers(llm), lambda: llm.score([1], [2]), lambda: llm.update_weights(new)):
        with pytest.raises(EngineSleepingError, match="call wake_up"):
            call()
    llm.wake_up(["kv_cache"])
    with pytest.raises(EngineSleepingError, match=r"asleep \(weights\)"):
        answers(llm)
    llm.wake_up()
    assert not llm.is_sleeping()
    last = weights.pop(V)
    llm.update_weights(weights)
    with pytest.raises(EngineSleepingError, match=f"{V} has no values"):
        answers(llm)
    llm.update_weights({V: last})
    assert_like_fresh(llm, new)


@pytest.mark.parametrize("end", ["sleep", "close"])
def test_nothing_keeps_the_weights_or_the_pages_alive(end, new):
    llm = engine()
    llm.update_weights(new)
    answers(llm)
    held = [[each.weight for each in llm.engine.model.load_record.weights], llm.engine.runner.caches]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors_in(held)]
    del held
    assert storages and all(storage() is not None for storage in storages)
    llm.sleep(2) if end == "sleep" else llm.close()
    assert all(storage() is None for storage in storages)
    llm.close()
    for call in (lambda: answers(llm), llm.wake_up, lambda: llm.update_weights(new)):
        with pytest.raises(EngineDeadError, match="closed"):
            call()


def test_graphs_outlast_an_update_and_are_recorded_again_once_a_sleeper_is_whole(new):
    llm = warmed(engine(max_num_seqs=2, max_num_batched_tokens=64))
    graphs = llm.engine.runner.graphs
    captures = graphs.captures
    llm.update_weights(SDAR)
    assert graphs.captures == captures
    llm.sleep(2)
    llm.wake_up()
    assert not graphs.captures
    llm.update_weights(new)
    assert graphs.captures == captures
    assert_like_fresh(llm, new)


@pytest.mark.parametrize("format", [None, "nvfp4"])
@pytest.mark.parametrize("backend", ["cpu", "reference", pytest.param("triton", marks=pytest.mark.slow)])
def test_weights_come_back_from_the_backup_that_level_1_makes_on_a_gpu(backend, format):
    if backend == "triton":
        pytest.importorskip("triton")
    model = model_of(MOE, ("cpu", "float32", backend), quantization=format)
    expected = raw_logits(model, PROMPTS[1])
    for _ in range(2):
        model.load_record.free(back_up=True)
        assert not tensors_in(model.load_record.weights)
        model.load_record.allocate()
    assert raw_logits(model, PROMPTS[1]).equal(expected)


def async_llm():
    return AsyncLLM(SDAR, device="cpu", backend="cpu", max_model_len=256, num_pages=64, sampler_mixins=[Puppet])


async def last(outputs):
    return [output async for output in outputs][-1]


async def started(llm, call):
    """Starts a call, and returns once it has reached the engine's inbox."""
    size, task = llm._thread._inbox.qsize(), asyncio.ensure_future(call)
    await asyncio.to_thread(until, lambda: llm._thread._inbox.qsize() > size)
    return task


def test_an_update_comes_after_the_running_requests_and_before_later_ones(new):
    async def main(llm, gate, fields):
        held = SamplingParams(extra_args=fields["extra_args"]).over(PARAMS)
        running = asyncio.ensure_future(last(llm.generate(PROMPTS[0], held)))
        await asyncio.to_thread(until, lambda: gate.arrivals)
        update = await started(llm, llm.update_weights(new))
        later = await started(llm, last(llm.generate(PROMPTS[0], PARAMS)))
        aborted = await started(llm, last(llm.generate(PROMPTS[0], PARAMS, "unwanted")))
        llm.abort("unwanted")
        gate.allow()
        return await asyncio.gather(running, update, later, aborted)

    with async_llm() as llm, gated() as (gate, fields):
        running, version, later, aborted = asyncio.run(main(llm, gate, fields))
    assert (running.weight_version, version, later.weight_version) == ("0", "1", "1")
    assert summary([running, later]) == [answers(engine(folder))[0] for folder in (SDAR, new)]
    assert aborted.outputs[0].finish_reason == "abort"


def test_a_request_between_two_waiting_changes_runs_between_them(new):
    async def main(llm, gate, fields):
        held = SamplingParams(extra_args=fields["extra_args"]).over(PARAMS)
        tasks = [asyncio.ensure_future(last(llm.generate(PROMPTS[0], held)))]
        await asyncio.to_thread(until, lambda: gate.arrivals)
        for change in (llm.update_weights(new), llm.update_weights(SDAR)):
            tasks += [await started(llm, change), await started(llm, last(llm.generate(PROMPTS[0], PARAMS)))]
        tasks += [await started(llm, change) for change in (llm.reset_prefix_cache(), llm.sleep())]
        gate.allow()
        return await asyncio.gather(*tasks)

    with async_llm() as llm, gated() as (gate, fields):
        results = asyncio.run(main(llm, gate, fields))
        assert [output.weight_version for output in results[:5:2]] == ["0", "1", "2"] and llm.engine.weights.is_sleeping


def test_no_update_comes_between_the_rounds_of_one_call(new):
    async def main(llm):
        loop, updates = asyncio.get_running_loop(), []

        def rounds():
            versions = []
            for _ in range(3):
                (output,) = yield [llm.engine.input_processor.prepare(PROMPTS[1], PARAMS)]
                versions.append(output.weight_version)
                if not updates:
                    updates.append(asyncio.run_coroutine_threadsafe(llm.update_weights(new), loop))
                    until(lambda: llm._thread._changes._next or updates[0].done())
            return versions

        return await llm.run_rounds(rounds()), await asyncio.wrap_future(updates[0])

    with async_llm() as llm:
        assert asyncio.run(main(llm)) == (["0", "0", "0"], "1")


def test_async_llm_sleeps_wakes_scores_and_outlives_a_refusal(new):
    async def main(llm):
        with pytest.raises(ModelError, match="nowhere"):
            await llm.update_weights({"nowhere": torch.ones(1)})
        await llm.sleep(2)
        assert await llm.is_sleeping()
        with pytest.raises(EngineSleepingError):
            await last(llm.generate(PROMPTS[0], PARAMS))
        await llm.wake_up()
        await llm.update_weights(weights_of(new).items())
        scores = await llm.score(PROMPTS[0], [[5, 6, 7], [8]], SamplingParams(seed=0), samples=4)
        llm.close()
        with pytest.raises(EngineDeadError):
            await llm.sleep()
        return scores

    with async_llm() as llm:
        scores = asyncio.run(main(llm))
    assert scores == engine(new).score(PROMPTS[0], [[5, 6, 7], [8]], SamplingParams(seed=0), samples=4)
