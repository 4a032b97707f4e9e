"""The NVFP4 format, against torchao."""

import pytest
import torch

from unmask.kernels.formats import nvfp4
from unmask.kernels.formats.nvfp4 import NVFP4Tensor


@pytest.fixture(scope="module")
def theirs():
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    torch.manual_seed(0)
    weight = torch.randn(128, 256) * torch.rand(128, 1)
    return weight, NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=weight.abs().max() / 2688)


def test_the_same_bytes_decode_to_the_same_values(theirs):
    _, packed = theirs
    ours = NVFP4Tensor(
        packed.qdata.view(torch.uint8), packed.scale.view(torch.uint8), packed.per_tensor_scale.repeat(128)
    )
    torch.testing.assert_close(ours.dequantize(), packed.dequantize(torch.float32), rtol=1e-6, atol=0)


def test_quantizing_agrees_in_all_but_a_few_bytes(theirs):
    weight, packed = theirs
    assert (nvfp4.quantize(weight).codes == packed.qdata.view(torch.uint8)).float().mean() > 0.999


def test_choosing_scales_by_error_hurts_no_group_and_takes_a_fifth_off_the_error(theirs):
    weight, packed = theirs
    results = nvfp4.quantize(weight, by_error=True).dequantize(), packed.dequantize(torch.float32)
    ours, nearest = ((values - weight).view(-1, 16).square().sum(1) for values in results)
    assert (ours <= nearest * 1.001).all() and ours.sum() < 0.8 * nearest.sum()


def test_ties_round_to_the_even_code_and_the_even_column_is_the_low_nibble():
    row = torch.tensor([[6, -0.5, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 0.26, 0.74, 4.9, 5.1, -2.5, -3.5, 0]]) * 448
    packed = nvfp4.quantize(row)
    assert (packed.dequantize() / 448).tolist() == [[6, -0.5, 0, 1, 1, 2, 2, 4, 4, 0.5, 0.5, 4, 6, -2, -4, 0]]
    assert packed.codes[0, 0] == 0x97


def test_zeros_stay_zeros():
    assert not nvfp4.quantize(torch.zeros(2, 32), by_error=True).dequantize().any()
