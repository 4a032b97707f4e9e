"""With `quantize_activations`, a Triton product equals the reference's on inputs that PyTorch has rounded."""

from unittest import mock

import pytest
import torch
from triton.runtime import interpreter

from tests.kernels.triton_pair import BF16, F16, F32, Pair
from unmask import ParameterError
from unmask.kernels.formats import FORMATS, format_named, nvfp4
from unmask.kernels.formats.nvfp4 import NVFP4Tensor
from unmask.kernels.interface import BranchNorms
from unmask.kernels.reference import ReferenceKernels
from unmask.kernels.triton import TritonKernels, matmul
from unmask.kernels.triton.launch import Launcher
from unmask.kernels.triton.tiles import Target

every_format = pytest.mark.parametrize("format", FORMATS)


class Rounding(ReferenceKernels):
    """It rounds each row of an input as a matrix of one row is rounded when it loads."""

    def __init__(self, format):
        super().__init__(torch.device("cpu"), F32)
        self.format = format

    def _product(self, x, matrix, bias=None):
        return super()._product(torch.cat([self._rounded(row).dequantize() for row in x.split(1)]), matrix, bias)

    def _rounded(self, row):
        if self.format == "nvfp4":  # Loading searches for better scales, which would be too slow for inputs.
            return nvfp4.quantize(row)
        return format_named(self.format).of(row)


@pytest.fixture
def native(device, format, monkeypatch):
    """Makes pairs. The interpreter's `dot_scaled` reads every scale as MXFP4's, so it is taught NVFP4's."""

    def e4m3(scales, *_):
        return torch.from_numpy(scales.data & 0x7F).view(torch.float8_e4m3fn).float().numpy()

    def pair(dtype=F32, capability=100):
        pair = Pair(device, dtype, capability=capability, quantize_activations=True)
        pair.reference = Rounding(format)
        try:
            pair.triton.new_weight((16, 16), format)
        except ParameterError as error:
            pytest.skip(str(error))
        return pair

    if format == "nvfp4" and device.type == "cpu":
        monkeypatch.setattr(interpreter, "_dot_scaled_scale_to_f32", e4m3)
    return pair


def uneven(pair, rows, depth):
    """Rows, and stretches of a row, of unlike sizes, so that a scale in the wrong place shows."""
    return pair.random(rows, depth) * 2.0 ** (torch.arange(rows)[:, None] % 3 + torch.arange(depth) // 48 % 3)


def check(pair, actual, expected):
    """Tensor cores may sum FP8 products in fewer bits, and a GPU's division may move an input by one code."""
    if pair.device.type == "cpu" and pair.dtype == F32:
        return pair.check(actual, expected)
    torch.testing.assert_close(actual.float().cpu(), expected, rtol=0, atol=0.02 * float(expected.abs().max()))


@pytest.mark.slow
@every_format
@pytest.mark.parametrize(
    ("dtype", "rows", "features", "depth"),
    [(F32, 1, 70, 16), (F32, 3, 20, 848), (F32, 140, 130, 272), (F16, 17, 36, 144), (BF16, 5, 36, 304)],
)
def test_linear(native, format, dtype, rows, features, depth):
    pair = native(dtype)
    x, bias, (ours, theirs) = uneven(pair, rows, depth), pair.random(features), pair.weights((features, depth), format)
    actual = pair.triton.linear(pair.activations(x), ours, pair.vector(bias))
    check(pair, actual, pair.reference.linear(x, theirs, bias))


@every_format
def test_gated_linear_and_logits(native, format):
    pair = native()
    x, (ours, theirs), out = uneven(pair, 5, 288), pair.weights((150, 288), format), torch.empty(5, 150)
    actual = pair.triton.gated_linear(pair.activations(x), ours, "silu")
    check(pair, actual, pair.reference.gated_linear(x, theirs, "silu"))
    pair.triton.logits(pair.activations(x), ours, out := out.to(pair.device))
    check(pair, out, pair.reference.linear(x, theirs))


@pytest.mark.slow
@every_format
@pytest.mark.parametrize(
    ("dtype", "rows", "width", "inner"), [(F32, 5, 272, 144), (F32, 2, 1040, 16), (F16, 19, 48, 304)]
)
def test_a_norm_and_a_gate_quantize_the_rows_that_they_write(native, format, dtype, rows, width, inner, monkeypatch):
    monkeypatch.setattr(matmul, "quantize", None)  # No launch of its own is left to do it.
    pair = native(dtype)
    gate_up, down = pair.weights((2 * inner, width), format), pair.weights((40, inner), format)
    x, residual, weight = uneven(pair, rows, width), pair.random(rows, width), pair.random(width)
    inputs = pair.activations(x), pair.activations(residual), pair.vector(weight)
    normed = pair.triton.add_rms_norm_for(*inputs, 1e-6, gate_up[0])
    gated = pair.triton.gated_linear_for(normed, gate_up[0], "silu", down[0])
    expected = pair.reference.gated_linear(pair.reference.add_rms_norm(x, residual, weight, 1e-6), gate_up[1], "silu")
    if dtype == F32:  # Otherwise the sum's own rounding moves some codes.
        check(pair, pair.triton.linear(gated, down[0]), pair.reference.linear(expected, down[1]))
    assert (gated.dequantize().cpu() - expected).norm() < (0.2 if format == "nvfp4" else 0.05) * expected.norm()


@every_format
def test_gemmas_norms_quantize_only_the_rows_that_have_a_consumer(native, format):
    pair = native()
    (ours, theirs), (x, routed, residual) = pair.weights((24, 272), format), pair.random(3, 5, 272)
    vectors, scales = tuple(pair.random(4, 272)), pair.random(5)

    def run(kernels, weight, rows, vector):
        stream, norms = rows(residual.clone()), tuple(map(vector, vectors))
        first, plain = kernels.sandwich_norm(rows(x), stream, norms[0], norms[1:3], 1e-6, (weight, None))
        last = kernels.merge_branches(rows(x), rows(routed), stream, BranchNorms(*norms, 1e-6), vector(scales), weight)
        return first, last, [kernels.linear(first, weight), kernels.linear(last, weight), plain]

    *quantized, actual = run(pair.triton, ours, pair.activations, pair.vector)
    assert not any(map(torch.is_tensor, quantized))
    for results in zip(actual, run(pair.reference, theirs, torch.clone, torch.clone)[2], strict=True):
        check(pair, *results)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["fp8"])
@pytest.mark.parametrize(("dtype", "depth", "by_pytorch"), [(BF16, 80, True), (BF16, 72, False), (F16, 80, False)])
def test_an_h100_leaves_many_rows_to_pytorch_where_it_has_the_product(native, format, dtype, depth, by_pytorch):
    pair = native(dtype, capability=90)
    x, bias, (ours, theirs) = uneven(pair, 300, depth), pair.random(48), pair.weights((48, depth), format)
    with mock.patch.object(torch, "_scaled_mm", wraps=torch._scaled_mm) as library:
        check(
            pair,
            pair.triton.linear(pair.activations(x), ours, pair.vector(bias)),
            pair.reference.linear(x, theirs, bias),
        )
        check(
            pair,
            pair.triton.gated_linear(pair.activations(x), ours, "silu"),
            pair.reference.gated_linear(x, theirs, "silu"),
        )
    assert library.called == by_pytorch or torch.cuda.is_available()


@every_format
def test_experts(native, format):
    pair = native()
    x, gate_up, down = uneven(pair, 9, 272), pair.weights((3, 288, 272), format), pair.weights((3, 80, 144), format)
    topk_weights, topk_ids = pair.random(9, 3).softmax(dim=1).topk(2)
    routing = topk_ids.to(pair.device), topk_weights.to(pair.device)
    actual = pair.triton.experts(pair.activations(x), gate_up[0], down[0], *routing, "gelu_tanh")
    check(pair, actual, pair.reference.experts(x, gate_up[1], down[1], topk_ids, topk_weights, "gelu_tanh"))


@every_format
def test_a_row_is_unmoved_by_the_others_and_a_nan_stays_in_its_own(native, format):
    pair = native()
    x, (weight, _) = pair.random(4, 160), pair.weights((24, 160), format)
    wild = x.clone()
    wild[1], wild[2], wild[3, 150] = x[1] * 1e6, 0, torch.nan
    calm, mixed = (pair.triton.linear(pair.activations(rows), weight) for rows in (x, wild))
    assert torch.equal(mixed[0], calm[0]) and mixed[1].isfinite().all()
    assert not mixed[2].any() and not mixed[3].isfinite().any()


@pytest.mark.parametrize("format", ["nvfp4"])
def test_a_negative_scale_keeps_its_sign(native, format):
    pair = native()
    matrix = nvfp4.quantize(pair.random(8, 32))
    matrix = NVFP4Tensor(matrix.codes, matrix.group_scales | torch.tensor([0x80, 0]).byte(), matrix.row_scales)
    weight = pair.triton.new_weight(matrix.shape, format)
    weight.write(0, matrix)
    pair.check(pair.triton.linear(pair.activations(torch.eye(32)), weight), matrix.dequantize().T)


@pytest.mark.parametrize(("capability", "runs"), [(80, 1), (86, 1), (89, 3), (90, 3), (100, 4), (120, 4)])
def test_products_that_a_gpu_lacks_are_refused_by_name(capability, runs):
    names = "int8", "fp8", "fp8_block", "nvfp4"
    assert set(names) == set(FORMATS)
    kernels = TritonKernels(torch.device("meta"), BF16)
    kernels.launch = Launcher(kernels.device, Target(capability, 100))
    for number, name in enumerate(names):
        kernels.configure(kv_cache_dtype="fp8").new_weight((16, 16), name)
        kernels.configure(quantize_activations=True)
        if number < runs:
            kernels.new_weight((16, 16), name)
            continue
        with pytest.raises(ParameterError, match=f"quantize_activations with {name} .* has {capability / 10}"):
            kernels.new_weight((16, 16), name)
