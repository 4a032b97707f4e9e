"""The Triton matmuls and norms equal the reference."""

import pytest
import torch

from tests.kernels.triton_pair import BF16, DTYPES, F16, F32, Pair
from unmask.kernels.formats.fp8 import BlockFP8Tensor, FP8Tensor
from unmask.kernels.formats.int8 import Int8Tensor
from unmask.kernels.formats.nvfp4 import NVFP4Tensor
from unmask.kernels.triton.experts import route
from unmask.kernels.triton.tables import LIBRARY


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_code_and_scale_decodes_exactly(device, dtype):
    pair = Pair(device, dtype, gpu_tiles=False)
    finite = torch.tensor([byte for byte in range(256) if byte & 0x7F != 0x7F], dtype=torch.uint8)
    nibbles = (torch.arange(64) + torch.arange(16)[:, None] + torch.arange(64) // 16).to(torch.uint8) % 16
    codes = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).repeat(len(finite), 1)
    scales = torch.stack([finite.roll(shift) for shift in range(4)], dim=1).repeat_interleave(16, dim=0)
    matrix = NVFP4Tensor(codes, scales, torch.ones(len(codes)))
    weight = pair.triton.new_weight(matrix.shape, "nvfp4")
    weight.write(0, matrix)
    assert weight.nbytes == matrix.nbytes + matrix.group_scales.nbytes  # Its scales take two bytes each.
    decoded = pair.triton.linear(pair.activations(torch.eye(64)), weight)
    assert torch.equal(decoded.float().cpu().T, matrix.dequantize())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("capability", [80, 90])  # which lay weights out differently
@pytest.mark.parametrize("format", ["int8", "fp8", "fp8_block"])
def test_every_byte_decodes_exactly(device, dtype, capability, format):
    pair = Pair(device, dtype, capability=capability)
    codes = (torch.arange(256)[:, None] + 37 * torch.arange(16)).to(torch.uint8)
    finite, scales = codes.masked_fill(codes & 0x7F == 0x7F, 0), 2.0 ** (torch.arange(256) % 3)
    matrix = {
        "int8": Int8Tensor(codes.view(torch.int8), scales),
        "fp8": FP8Tensor(finite, scales),
        "fp8_block": BlockFP8Tensor(finite, scales[:, None]),
    }[format]
    weight = pair.triton.new_weight(matrix.shape, format)
    weight.write(0, matrix)
    decoded = pair.triton.linear(pair.activations(torch.eye(16)), weight)
    assert torch.equal(decoded.float().cpu().T, matrix.dequantize())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "format", "rows", "features", "depth"),
    [
        (F32, "nvfp4", 1, 70, 16),
        (F32, "nvfp4", 290, 66, 80),  # more than one band of row tiles
        (F32, "nvfp4", 3, 20, 848),  # split three ways
        (F16, "nvfp4", 17, 130, 560),
        (F16, "nvfp4", 600, 150, 48),
        (BF16, "nvfp4", 50, 36, 144),
        (BF16, "nvfp4", 1, 24, 528),
        (F32, "int8", 3, 20, 849),
        (BF16, "int8", 20, 130, 70),
        (F32, "fp8", 40, 66, 200),
        (F32, "fp8_block", 3, 20, 840),  # a part that starts within a block, and a short last block
        (BF16, "fp8_block", 20, 130, 300),
    ],
)
def test_quantized_linear(device, dtype, format, rows, features, depth):
    pair = Pair(device, dtype)
    x, bias = pair.random(rows, depth), pair.random(features)
    ours, theirs = pair.weights((features, depth), format)
    actual = pair.triton.linear(pair.activations(x), ours, pair.vector(bias))
    pair.check(actual, pair.reference.linear(x, theirs, bias))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("format", "capability"), [("nvfp4", 90), ("nvfp4", 80), ("int8", 90), ("fp8", 80), ("fp8_block", 90)]
)
def test_a_weight_unpacked_for_pytorch(device, dtype, format, capability):
    pair = Pair(device, dtype, capability=capability)
    x, bias, (ours, theirs) = pair.random(5, 208), pair.random(134), pair.weights((134, 208), format)
    pair.force(LIBRARY)
    pair.check(pair.triton.linear(pair.activations(x), ours, pair.vector(bias)), pair.reference.linear(x, theirs, bias))
    pair.check(
        pair.triton.gated_linear(pair.activations(x), ours, "silu"), pair.reference.gated_linear(x, theirs, "silu")
    )


@pytest.mark.parametrize(("rows", "experts", "k"), [(1, 40, 3), (50, 5, 2), (1100, 3, 2)])
def test_routes_hold_each_choice_once_and_their_empty_tiles_come_last(device, rows, experts, k):
    pair = Pair(device)
    topk_ids = pair.random(rows, experts).topk(k).indices
    routes = route(pair.triton.launch, topk_ids.to(device), experts, 16)
    own = [(topk_ids.flatten() == expert).nonzero().flatten() for expert in range(experts)]
    expected = [(expert, part.tolist()) for expert in range(experts) for part in own[expert].split(16) if len(part)]
    tiles = zip(routes.experts.tolist(), routes.choices.tolist(), routes.counts.tolist(), strict=True)
    assert [(expert, choices[:count]) for expert, choices, count in tiles if count > 0] == expected
    assert (routes.counts[len(expected) :] <= 0).all()


@pytest.mark.parametrize("format", [None, "nvfp4"])
@pytest.mark.parametrize(
    ("dtype", "activation", "rows", "features", "depth"),
    [(F32, "silu", 5, 37, 48), (F32, "gelu", 2, 9, 512), (F32, "gelu_tanh", 20, 33, 16), (F16, "sigmoid", 70, 100, 96)],
)
def test_gated_linear(device, format, dtype, activation, rows, features, depth):
    pair = Pair(device, dtype)
    x = pair.random(rows, depth)
    ours, theirs = pair.weights((2 * features, depth), format)
    actual = pair.triton.gated_linear(pair.activations(x), ours, activation)
    pair.check(actual, pair.reference.gated_linear(x, theirs, activation))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("format", "depth"), [(None, 72), (None, 520), ("nvfp4", 32), ("int8", 72), ("fp8", 72)])
def test_logits_keep_float32_precision(device, dtype, format, depth):
    pair = Pair(device, dtype)
    x = pair.random(3, depth)
    ours, theirs = pair.weights((131, depth), format)
    out = torch.full((3, 131), torch.nan, device=device)
    pair.triton.logits(pair.activations(x), ours, out)
    torch.testing.assert_close(out.cpu(), pair.reference.linear(x, theirs), rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "format", "rows", "experts", "k", "gpu_tiles"),
    [
        (F32, "nvfp4", 1, 6, 2, True),
        (F32, None, 45, 5, 3, True),
        (F16, "nvfp4", 37, 7, 2, True),
        (BF16, "nvfp4", 9, 3, 1, True),
        (BF16, "int8", 9, 3, 2, True),
        (F16, "fp8", 9, 3, 2, True),
        (F32, "fp8_block", 9, 3, 2, True),
        (F16, None, 1100, 3, 2, False),  # more choices than the sort takes at a time
    ],
)
def test_experts(device, dtype, format, rows, experts, k, gpu_tiles):
    pair = Pair(device, dtype, gpu_tiles)
    x = pair.random(rows, 80)
    gate_up, down = pair.weights((experts, 96, 80), format), pair.weights((experts, 80, 48), format)
    scores = pair.random(rows, experts)
    scores[:, 1], scores[:, 2] = -9, scores[:, 2] + 2  # one idle expert and one crowded
    topk_weights, topk_ids = scores.softmax(dim=1).topk(k)
    actual = pair.triton.experts(
        pair.activations(x), gate_up[0], down[0], topk_ids.to(device), topk_weights.to(device), "gelu_tanh"
    )
    pair.check(actual, pair.reference.experts(x, gate_up[1], down[1], topk_ids, topk_weights, "gelu_tanh"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "features", "weighted"), [(19, 72, True), (2, 2816, True), (1, 64, False)])
def test_norms(device, dtype, rows, features, weighted):
    pair = Pair(device, dtype)
    x, residual = pair.random(rows, features, scale=300), pair.random(rows, features, scale=100)
    weight = pair.random(features) if weighted else None
    our_x, our_residual, our_weight = pair.activations(x), pair.activations(residual), pair.vector(weight)
    pair.check(pair.triton.rms_norm(our_x, our_weight, 1e4), pair.reference.rms_norm(x, weight, 1e4))
    actual = pair.triton.add_rms_norm(our_x, our_residual, our_weight, 1e-6)
    pair.check(actual, pair.reference.add_rms_norm(x, residual, weight, 1e-6))
    pair.check(our_residual, residual)


def test_no_rows_give_no_rows(device):
    pair = Pair(device)
    x, (weight, _) = pair.activations(torch.empty(0, 512)), pair.weights((32, 512), "nvfp4")
    assert pair.triton.linear(x, weight).shape == (0, 32)
    assert pair.triton.rms_norm(x, None, 1e-6).shape == (0, 512)
