"""The border between Python and C: loading, guards, reused memory and threads."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from tests.kernels.cpu_support import BEST, CPU, REFERENCE, ints, normal, weight_pair
from unmask.kernels.cpu import CpuKernels, library, unavailable
from unmask.kernels.formats.nvfp4 import quantize
from unmask.kernels.interface import AttentionBatch, HeadTransform, SamplingMetadata

X = normal(2, 32)
WEIGHT, FOREIGN = weight_pair(BEST, (20, 32), torch.bfloat16)
STACKS = [weight_pair(BEST, shape, torch.float32)[0] for shape in [(3, 16, 32), (3, 32, 8)]]
HEADS = X.view(2, 2, 16)
BATCH = AttentionBatch(ints([0, 1]), ints([0, 1]), ints([1, 2]), ints([0, 1]), ints([0, 2]), ints([0]), ints([0]))


def step(transform=None, heads=HEADS, **changes):
    cache, batch = BEST.new_kv_cache(1, 4, 2, 16), replace(BATCH, **changes)
    return BEST.attend(BEST.store_kv(heads, HEADS, HEADS, transform or HeadTransform(), cache, batch), cache, batch, 1)


def test_the_built_library_is_available():
    assert unavailable() is None
    assert step().isfinite().all()


def test_the_widest_build_that_torch_finds_instructions_for_is_chosen():
    wanted = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "portable")
    assert wanted in library.builds() and BEST.build == library.builds()[-1]
    assert ("avx512_vnni" in library.builds()) == (wanted == "avx512" and torch.cpu._is_vnni_supported())


@pytest.mark.skipif("avx512" not in BEST.build, reason="only the AVX-512 builds have a layout of their own")
def test_what_another_build_laid_out_is_refused():
    narrow = CpuKernels(CPU, torch.float32, "avx2")
    with pytest.raises(ValueError, match="avx2 build"):
        narrow.linear(X, WEIGHT)
    with pytest.raises(ValueError, match="a cache of"):
        BEST.attend(HEADS, narrow.new_kv_cache(1, 4, 2, 16), BATCH, 1)


@pytest.mark.parametrize(
    ("name", "value", "reason"), [("FOLDER", library.FOLDER / "none", "not built"), ("ABI", -1, "another version")]
)
def test_a_missing_or_stale_library_says_so(monkeypatch, name, value, reason):
    monkeypatch.setattr(library, name, value)
    library.load.cache_clear()
    assert reason in unavailable()


@pytest.mark.parametrize(
    "call",
    [
        lambda: CpuKernels(CPU, torch.bfloat16),
        lambda: BEST.new_weight((4, 24), "nvfp4"),
        lambda: BEST.new_kv_cache(1, 16, 1, 528),
        lambda: WEIGHT.write(19, X),
        lambda: WEIGHT.write(0, X, expert=1),
        lambda: WEIGHT.write(0, X[:, :16]),
        lambda: WEIGHT.write(0, quantize(X)),
        lambda: BEST.new_weight((2, 32), "int8").write(0, quantize(X)),
        lambda: BEST.linear(X.double(), WEIGHT),
        lambda: BEST.linear(X.to("meta"), WEIGHT),
        lambda: BEST.linear(X[:, :16], WEIGHT),
        lambda: BEST.linear(X, WEIGHT, normal(19)),
        lambda: BEST.linear(X, FOREIGN),
        lambda: BEST.linear(X, STACKS[0]),
        lambda: BEST.logits(X, WEIGHT, torch.empty(20, 2).T),
        lambda: BEST.embed(torch.tensor([1]), WEIGHT),
        lambda: BEST.embed(ints([1]), BEST.new_weight((4, 16), "nvfp4")),
        lambda: BEST.experts(X, *STACKS[::-1], torch.zeros(2, 1).long(), torch.ones(2, 1), "silu"),
        lambda: BEST.add_rms_norm(X, X[:1], None, 1e-6),
        lambda: BEST.attend(HEADS, REFERENCE.new_kv_cache(1, 2, 2, 16), BATCH, 1),
        lambda: BEST.reduce_vocab(X, SamplingMetadata(torch.ones(1), torch.zeros(2))),
        lambda: step(HeadTransform(normal(2, 18))),
        lambda: step(heads=normal(2, 16, 2).transpose(1, 2)),
        lambda: step(hi=torch.tensor([1, 2])),
    ],
)
def test_a_wrong_type_shape_or_layout_is_refused(call):
    with pytest.raises(ValueError):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: BEST.embed(ints([20]), WEIGHT),
        lambda: BEST.embed(ints([-1]), WEIGHT),
        lambda: BEST.experts(X, *STACKS, torch.tensor([[0], [3]]), torch.ones(2, 1), "silu"),
        lambda: step(HeadTransform(normal(1, 16))),
        lambda: step(slots=ints([0, 4])),
        lambda: step(hi=ints([1, 5])),
        lambda: step(pages=ints([1])),
        lambda: step(row_starts=ints([0, 3])),
    ],
)
def test_an_index_out_of_range_is_refused(call):
    with pytest.raises(IndexError):
        call()


def test_a_large_result_is_reused_only_after_its_last_view_is_gone():
    kernels, x = CpuKernels(CPU, torch.float32), normal(300, 300)
    view = kernels.rms_norm(x, None, 1e-6)[0].detach()
    address, before = view.data_ptr(), view.clone()
    other = kernels.rms_norm(-x, None, 1e-6)
    assert other.data_ptr() != address and torch.equal(view, before)
    del view
    assert kernels.rms_norm(x, None, 1e-6).data_ptr() == address


def test_two_threads_can_compute_at_once():
    weight, _ = weight_pair(BEST, (1024, 256), "nvfp4")
    inputs = [normal(70, 256, seed=seed) for seed in range(20)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda x: BEST.gated_linear(x, weight, "silu"), inputs))
    for x, result in zip(inputs, results, strict=True):
        assert torch.equal(result, BEST.gated_linear(x, weight, "silu"))
