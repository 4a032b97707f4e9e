"""The CPU backend's weights and their products."""

import pytest
import torch

from tests.kernels.cpu_support import (
    ACTIVATIONS,
    FLOATS,
    QUANTIZED,
    REFERENCE,
    STORAGES,
    assert_close,
    assert_rows_are_independent,
    every_build,
    ints,
    normal,
    routing,
    stored_as,
    weight_pair,
)
from unmask.kernels.formats.fp8 import FP8Tensor
from unmask.kernels.formats.int8 import Int8Tensor
from unmask.kernels.formats.nvfp4 import NVFP4Tensor

pytestmark = every_build


def shapes(storage):
    aligned = [(1, 16), (37, 48), (64, 256), (99, 592)]
    return aligned if storage == "nvfp4" else [*aligned, (5, 1), (50, 263)]


@pytest.mark.parametrize("storage", STORAGES)
def test_linear_and_logits_match_the_reference(kernels, storage):
    for outputs, inputs in shapes(storage):
        ours, theirs = weight_pair(kernels, (outputs, inputs), storage)
        for rows in (0, 1, 2, 5, 16, 203):
            x, bias, out = normal(rows, inputs), normal(outputs), torch.empty(rows, outputs)
            assert_close(kernels.linear(x, ours, bias), REFERENCE.linear(x, theirs, bias))
            kernels.logits(x, ours, out)
            assert_close(out, REFERENCE.linear(x, theirs))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_linear_matches_the_reference(kernels, storage, activation):
    for width in (3, 24, 48, 61):
        ours, theirs = weight_pair(kernels, (2 * width, 80), storage)
        x = normal(19, 80)
        assert_close(kernels.gated_linear(x, ours, activation), REFERENCE.gated_linear(x, theirs, activation))


@pytest.mark.parametrize("storage", FLOATS)
def test_a_table_embeds_exactly_and_mixes_like_the_reference(kernels, storage):
    for vocabulary, width in [(1, 3), (517, 70), (256, 64), (45, 137)]:
        ours, theirs = weight_pair(kernels, (vocabulary, width), storage)
        ids = ints(range(vocabulary)).flip(0)
        assert torch.equal(kernels.embed(ids, ours), REFERENCE.embed(ids, theirs))
        for rows in (0, 1, 9, 197):
            probabilities = (3 * normal(rows, vocabulary)).softmax(dim=-1)
            assert_close(kernels.mix_rows(probabilities, ours), REFERENCE.mix_rows(probabilities, theirs), 1e-6)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(("rows", "experts", "k"), [(0, 3, 2), (1, 9, 2), (37, 9, 4), (202, 2, 2)])
def test_experts_match_the_reference(kernels, storage, rows, experts, k):
    width, inner = (80, 48) if storage == "nvfp4" else (75, 21)
    gate_up = weight_pair(kernels, (experts, 2 * inner, width), storage)
    down = weight_pair(kernels, (experts, width, inner), storage)
    x, routes = normal(rows, width), routing(rows, experts, k)
    expected = REFERENCE.experts(x, gate_up[1], down[1], *routes, "gelu_tanh")
    assert_close(kernels.experts(x, gate_up[0], down[0], *routes, "gelu_tanh"), expected)


def test_every_nvfp4_code_and_scale_decodes_exactly(kernels):
    codes = ints([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]).to(torch.uint8).repeat(256, 1)
    matrix = NVFP4Tensor(codes, torch.arange(256).to(torch.uint8)[:, None], torch.full((256,), 0.25))
    weight = kernels.new_weight((256, 16), "nvfp4")
    weight.write(0, matrix)
    assert_close(kernels.linear(torch.eye(16), weight).T, matrix.dequantize(), 0)


@pytest.mark.parametrize("storage", ["int8", "fp8"])
def test_every_byte_decodes_exactly(kernels, storage):
    codes, scales = torch.arange(256).to(torch.uint8).view(16, 16), torch.full((16,), 0.25)
    numbers = codes.masked_fill(codes & 0x7F == 0x7F, 0)
    matrix = FP8Tensor(numbers, scales) if storage == "fp8" else Int8Tensor(codes.view(torch.int8), scales)
    weight = kernels.new_weight((16, 16), storage)
    weight.write(0, matrix)
    assert_close(kernels.linear(torch.eye(16), weight).T, matrix.dequantize(), 0)


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float16])
def test_every_16_bit_float_widens_exactly(kernels, storage):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(storage).view(-1, 16)
    table = kernels.new_weight(values.shape, storage)
    table.write(0, values)
    assert_close(kernels.embed(ints(range(len(values))), table), values.float(), 0)


@pytest.mark.parametrize("storage", STORAGES)
def test_pieces_may_come_at_any_offset_in_any_order_and_in_a_narrower_type(kernels, storage):
    dense = normal(4112, 150).bfloat16().T  # not contiguous, and longer than one conversion
    matrix = stored_as(storage, dense) if storage in QUANTIZED else dense
    whole, pieced = (kernels.new_weight(dense.shape, storage) for _ in range(2))
    whole.write(0, matrix if storage in QUANTIZED else dense.to(storage).contiguous())
    for start, end in [(21, 149), (0, 5), (149, 150), (5, 21)]:
        pieced.write(start, matrix[start:end])
    x = normal(3, 4112)
    assert torch.equal(kernels.linear(x, pieced), kernels.linear(x, whole))
    assert_close(kernels.linear(x, whole), x @ (matrix.dequantize() if storage in QUANTIZED else dense.float()).T, 1e-3)


@pytest.mark.parametrize(
    ("storage", "bits"), [(torch.float32, 32), (torch.bfloat16, 16), ("nvfp4", 4.5), ("int8", 8), ("fp8_block", 8.25)]
)
def test_a_weight_takes_the_room_that_it_had_in_the_checkpoint(kernels, storage, bits):
    assert kernels.new_weight((3, 64, 4096), storage).nbytes == pytest.approx(3 * 64 * 4096 * bits / 8, rel=0.01)


@pytest.mark.parametrize("storage", STORAGES)
def test_a_product_does_not_depend_on_the_batch(kernels, storage):
    x, bias, (weight, _) = normal(199, 560), normal(70), weight_pair(kernels, (70, 560), storage)
    assert_rows_are_independent(lambda rows: kernels.linear(x[rows], weight, bias), len(x))
    assert_rows_are_independent(lambda rows: kernels.gated_linear(x[rows], weight, "silu"), len(x))


@pytest.mark.parametrize("storage", FLOATS)
def test_a_mix_does_not_depend_on_the_batch(kernels, storage):
    probabilities, (table, _) = normal(199, 601).softmax(dim=-1), weight_pair(kernels, (601, 70), storage)
    assert_rows_are_independent(lambda rows: kernels.mix_rows(probabilities[rows], table), len(probabilities))


@pytest.mark.parametrize("storage", STORAGES)
def test_experts_do_not_depend_on_the_batch_and_keep_a_nan_to_its_row(kernels, storage):
    gate_up, down = (weight_pair(kernels, shape, storage)[0] for shape in [(5, 96, 272), (5, 272, 48)])
    x, (topk_ids, topk_weights) = normal(40, 272), routing(40, 5, 3)

    def run(rows):
        return kernels.experts(x[rows], gate_up, down, topk_ids[rows], topk_weights[rows], "gelu")

    assert_rows_are_independent(run, len(x))
    expected = run(slice(None))
    x[7, 3] = expected[7] = torch.nan
    assert_close(run(slice(None)), expected, 0)
