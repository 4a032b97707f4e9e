"""FP8 weights meet FP8 activations wherever the hardware multiplies them, unless the user or the checkpoint says no."""

import pytest

from tests.support import DATA, edited_copy
from unmask import EngineConfig
from unmask.batch.decoding import start_engine
from unmask.batch.output.manifest import Manifest
from unmask.engine.worker.start import kernels_for
from unmask.kernels.triton.tiles import Target
from unmask.models.loading.folder import ModelFolder

FLOAT8 = {"num_bits": 8, "type": "float", "strategy": "channel"}


def compressed(*inputs):
    groups = {f"group_{n}": {"weights": FLOAT8, "input_activations": each} for n, each in enumerate(inputs)}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


@pytest.fixture
def quantizes(monkeypatch):
    def decide(model="demo", capability=90, backend="triton", **options):
        monkeypatch.setattr("unmask.kernels.triton.backend.target_of", lambda _: Target(capability, 132))
        config = EngineConfig(model=model, backend=backend, **options)
        return kernels_for(config, ModelFolder.find(config.model)).quantize_activations

    return decide


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"quantization": "fp8"}, True),
        ({"quantization": "fp8_block", "capability": 89}, True),
        ({"quantization": "fp8", "quantize_activations": False}, False),
        ({"quantization": "fp8", "capability": 80}, False),
        ({"quantization": "fp8", "backend": "reference"}, False),
        ({"quantization": "int8"}, False),
        ({"quantization": "nvfp4", "capability": 100}, False),
        ({"quantization": "int8", "quantize_activations": True}, True),
        ({}, False),
    ],
)
def test_while_loading(quantizes, options, expected):
    assert quantizes(**options) is expected


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (compressed(FLOAT8 | {"strategy": "token", "dynamic": True}), True),
        (compressed(None), False),
        (compressed(FLOAT8, None), False),
        ({"quant_method": "fp8", "activation_scheme": "static"}, True),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, True),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, True),
        ({"quant_method": "modelopt", "quant_algo": "W8A16_FP8"}, False),
        ({"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"}, False),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, False),
    ],
)
def test_a_checkpoint_decides_for_itself(quantizes, tmp_path, declared, expected):
    folder = edited_copy(DATA / "sdar", tmp_path / "model", {"quantization_config": declared})
    assert quantizes(folder) is quantizes(folder, quantization="fp8") is expected


def test_a_resumed_job_keeps_the_arithmetic_that_it_began_with(monkeypatch):
    monkeypatch.setattr("unmask.kernels.reference.ReferenceKernels.multiplies_fp8", True)
    config = EngineConfig(quantization="fp8", backend="reference", num_pages=16)
    engine, decoding = start_engine(config, None)
    assert engine.kernels.quantize_activations
    monkeypatch.undo()
    began = {"input": "", "model_name": "demo", "settings": {"quantization": "fp8"}}
    assert start_engine(config, Manifest(**began, decoding=decoding))[0].kernels.quantize_activations
    monkeypatch.setattr("unmask.kernels.reference.ReferenceKernels.multiplies_fp8", True)
    assert not start_engine(config, Manifest(**began, version=2))[0].kernels.quantize_activations
