"""Before any weight is read, the start refuses kernels that are wrong at the model's shapes, and too little memory."""

import re
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from tests.diffusion_gemma import tiny
from tests.families.conftest import masked_lms  # noqa: F401 - a fixture
from tests.support import DATA, SDAR, tiny_llm
from unmask import EngineConfig, ModelError, ParameterError
from unmask.cli.bench.shapes import SHAPES, model_folder
from unmask.engine.worker import memory_check
from unmask.engine.worker.kernel_check import check_at_real_shapes
from unmask.kernels.check import check_kernels, require_sound_at_vocabulary
from unmask.kernels.reference import ReferenceKernels
from unmask.kernels.select import select_kernels
from unmask.models.loading import build, checkpoint
from unmask.models.loading.folder import ModelFolder

CONFIG = EngineConfig(max_num_batched_tokens=150, max_num_seqs=5, page_size=4)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("gemma"))


@pytest.fixture
def unreadable(monkeypatch):
    monkeypatch.setattr(checkpoint.StoredMatrix, "pieces", lambda *_: pytest.fail("a weight was read"))


def check(folder, kernels, **options):
    check_at_real_shapes(ModelFolder.find(str(folder)), kernels, replace(CONFIG, **options))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sdar_moe", "llada2_2", "nemotron", "dream", "modernbert", "gemma"])
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (("float32", "cpu"), {"tensor_parallel_size": 2}),
        (("bfloat16", "reference"), {"quantization": "nvfp4"}),
        (("bfloat16", "reference", True, "fp8"), {"quantization": "int8"}),
    ],
)
def test_sound_kernels_pass(masked_lms, gemma, unreadable, family, settings, options):  # noqa: F811
    own = {"gemma": gemma, "modernbert": masked_lms["modernbert"][0]}
    state = torch.get_rng_state()
    kernels = select_kernels("cpu", *settings[:2]).configure(*settings[2:])
    check(own.get(family, DATA / family), kernels, **options)
    assert torch.equal(state, torch.get_rng_state())


# Each is wrong only at a shape that the tiny DiffusionGemma has, or only at some counts of rows or requests.
FAULTS = {
    "linear": lambda f, x, *a: f(x, *a) * (1 + (len(x) == 150)),
    "gated_linear": lambda f, x, *a: f(x, *a) * (1 + (len(x) == 1)),
    "attend": lambda f, q, cache, batch, scale, window: f(q, cache, batch, scale, window * (len(batch.row_starts) < 7)),
    "store_kv": lambda f, q, k, v, transform, *a: f(q, k, v, replace(transform, rotary=None), *a),
    "select_experts": lambda f, x, *a: f(x.roll(len(x) > 64, 0), *a),
    "merge_branches": lambda f, dense, routed, residual, *a: f(dense, routed, residual.clone(), *a),
    "logits": lambda f, x, head, out: f(x, head, out) if head.shape[0] != tiny.VOCABULARY else None,
    "mix_rows": lambda f, *a: 1 / 0,
    "reduce_vocab": lambda f, logits, *a, **k: f(logits * (1 + (logits.shape[1] == tiny.VOCABULARY)), *a, **k),
}


@pytest.mark.parametrize("kernel", FAULTS)
def test_a_kernel_that_is_wrong_at_the_models_shapes_is_named(gemma, kernel):
    sound = getattr(ReferenceKernels(torch.device("cpu"), torch.float32), kernel)
    kind = type("Broken", (ReferenceKernels,), {kernel: lambda _, *a, **k: FAULTS[kernel](sound, *a, **k)})
    with pytest.raises(ParameterError, match=f"{kernel} failed its check"):
        check(gemma, kind(torch.device("cpu"), torch.float32))


class LosesKVWithoutQueries(ReferenceKernels):
    def store_kv(self, q, k, v, *rest):
        return super().store_kv(q, k, v, *rest) if q.shape[1] else q


@pytest.mark.slow
def test_the_last_layers_own_way_of_storing_kv_is_checked():
    kernels = LosesKVWithoutQueries(torch.device("cpu"), torch.float32)
    with pytest.raises(ParameterError, match="attend failed its check"):
        check(DATA / "sdar", kernels)
    assert {finding.kernel for finding in check_kernels(kernels) if finding.fault} == {"attend"}


@pytest.mark.parametrize("floored", [False, True])
@pytest.mark.parametrize("cap", [0.0, 30.0])
def test_each_variant_of_the_sampling_kernel_is_checked(cap, floored):
    class Broken(ReferenceKernels):
        def reduce_vocab(self, logits, sampling, keep):
            wrong = (sampling.soft_cap, sampling.floor is not None) == (cap, floored)
            return super().reduce_vocab(logits, sampling, keep) + wrong

    with pytest.raises(ParameterError, match="reduce_vocab failed"):
        require_sound_at_vocabulary(Broken(torch.device("cpu"), torch.float32), 100, 30.0)


@pytest.mark.parametrize(
    "fault",
    [
        None,
        lambda sampled: sampled.stats[:, 0].add_(1),
        lambda sampled: sampled.stats[-1, 2:].zero_(),
        lambda sampled: sampled.probabilities.mul_(2),
        lambda sampled: sampled.stats[-1].zero_(),  # one row with another token, but no near tie
        lambda sampled: (sampled.stats[-1, 0].add_(1), sampled.probabilities[-1].zero_()),
    ],
)
def test_sampling_without_logits_is_checked_at_the_models_own_width(gemma, fault):
    class Backend(ReferenceKernels):
        name = "triton"

        def sample_hidden(self, x, head, scratch, *arguments):
            sampled = super().sample_hidden(x, head, scratch.clone(), *arguments)
            if fault and len(x) == 64:
                fault(sampled)
            return sampled

    with pytest.raises(ParameterError, match="sample_hidden failed") if fault else nullcontext():
        check(gemma, Backend(torch.device("cpu"), torch.float32))


def test_a_faulty_triton_kernel_stops_the_start_before_the_weights_load(device, unreadable, monkeypatch, tmp_path):
    from unmask.kernels.triton import TritonKernels

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # where no passed check is remembered
    attend = TritonKernels.attend
    monkeypatch.setattr(TritonKernels, "attend", lambda *arguments: -attend(*arguments))
    with pytest.raises(ParameterError, match="triton backend's attend failed"):
        tiny_llm(backend="triton", device=device.type)


def refusal_on_a_gpu(tmp_path, monkeypatch, shape, gigabytes, **options):
    """None if the model fits."""
    monkeypatch.setattr(memory_check, "free_memory", lambda device, share: gigabytes * 1e9 * share)
    monkeypatch.setattr(build, "open_source", lambda *_: checkpoint.DummyCheckpoint(torch.bfloat16, checkpoint.CPU))
    config = EngineConfig(load_format="dummy", **options)
    kernels = ReferenceKernels(torch.device("cuda", 0), torch.bfloat16)
    try:
        memory_check.require_room(ModelFolder.find(str(model_folder(SHAPES[shape], tmp_path))), kernels, config)
    except (ModelError, ParameterError) as error:
        return str(error)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gigabytes", "options", "cures"),
    [
        (26, {"gpu_memory_utilization": 0.7}, {"gpu_memory_utilization", "quantization", "tensor_parallel_size"}),
        (26, {"max_num_batched_tokens": 10**5}, {"max_num_batched_tokens"}),
        (20.5, {}, {"quantization", "tensor_parallel_size"}),  # fewer rows would fit only the low estimate
        (40, {"num_pages": 10**6}, {"num_pages"}),
        (2, {}, set()),
    ],
)
def test_too_little_memory_is_refused_with_options_that_fit(tmp_path, monkeypatch, gigabytes, options, cures):
    message = refusal_on_a_gpu(tmp_path, monkeypatch, "sdar-8b", gigabytes, **options)
    offered = dict(re.findall(r"with (\w+)=([\w.']+)", message))
    assert set(offered) == cures
    assert options or "16.4 GB for its weights" in message  # 8.2 billion parameters
    for name, value in offered.items():
        assert not refusal_on_a_gpu(tmp_path, monkeypatch, "sdar-8b", gigabytes, **options | {name: eval(value)})


def test_a_pool_that_cannot_fit_is_refused_before_the_weights_load(unreadable):
    with pytest.raises(ParameterError, match=r"num_pages=1000000000000 needs.*would fit with num_pages=\d+"):
        tiny_llm(SDAR, num_pages=10**12)
