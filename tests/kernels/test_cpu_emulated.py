"""Builds whose instructions this CPU may lack, compiled over plain C stand-ins and put through the others' tests."""

import subprocess
from pathlib import Path

import pytest
import torch

from tests.kernels import test_cpu_attention, test_cpu_bfloat16, test_cpu_dots, test_cpu_matmul
from tests.kernels.cpu_support import CPU
from unmask.kernels.cpu import BY_DTYPE, backend, library

FLAGS = "-std=gnu11 -O0 -Dalways_inline=unused -w -Wno-psabi -fwrapv -shared -fPIC -mavx2 -mfma -mf16c"

pytestmark = pytest.mark.skipif("avx2" not in library.builds(), reason="the stand-ins are made of AVX2")


@pytest.fixture(scope="module", params=["avx_vnni", "avx512", "avx512_bf16"])
def make(request, tmp_path_factory):
    """Makes kernels of that build. avx512_bf16 has the integer products of avx512_vnni."""
    build, folder = request.param, tmp_path_factory.mktemp("emulated")
    # As one file and with nothing inlined, it compiles in about a second.
    source = "".join(f'#include "{path}"\n' for path in sorted(library.FOLDER.glob("csrc/*.c")))
    stand_ins = f"-DEMULATE_{build}", "-include", Path(__file__).with_name("cpu_emulate.h")
    command = ["cc", *FLAGS.split(), *stand_ins, "-xc", "-", "-lm", "-o", folder / "lib.so"]
    subprocess.run(command, input=source, text=True, check=True)
    emulated = library._open(folder / "lib.so")
    assert emulated.panel_width() == (32 if "512" in build else 16)

    def kernels(dtype=torch.float32, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(backend, "load", lambda _: emulated)
            return BY_DTYPE[dtype](CPU, dtype, build).configure(**options)

    return kernels


@pytest.mark.parametrize("storage", ["int8", "nvfp4"])
def test_integer_products(make, storage):
    kernels = make(quantize_activations=True)
    test_cpu_dots.test_products_are_within_the_rounding_of_8_bits(kernels, storage)
    test_cpu_dots.test_a_product_is_exactly_that_of_the_rounded_activations(kernels, storage)
    test_cpu_dots.test_an_outlier_costs_only_its_own_group_its_precision(kernels, storage)
    test_cpu_dots.test_a_row_does_not_depend_on_the_batch_and_keeps_its_nan(kernels, storage)
    test_cpu_dots.test_no_sum_overflows_at_the_extremes(kernels)


def test_bytes_and_narrow_caches(make):
    for storage in ("int8", "fp8"):
        test_cpu_matmul.test_every_byte_decodes_exactly(make(), storage)
    test_cpu_matmul.test_gated_linear_matches_the_reference(make(), "fp8_block", "silu")
    test_cpu_attention.test_an_fp8_cache_rounds_every_value_as_torch_does(make())
    test_cpu_bfloat16.test_bfloat16_attention(make(torch.bfloat16), 16)


def test_bfloat16_products(make):
    test_cpu_bfloat16.test_bfloat16_products(make(torch.bfloat16), torch.bfloat16, 301)
    test_cpu_bfloat16.test_bfloat16_tables_and_experts(make(torch.bfloat16))
