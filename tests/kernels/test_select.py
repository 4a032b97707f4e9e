"""A GPU that PyTorch cannot use is an error, and never silently a CPU."""

import pytest
import torch

from unmask import LLM, ParameterError
from unmask.kernels import select


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev" / "nvidia0").touch()
    monkeypatch.setattr(select, "ROOT", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path / "dev" / "nvidia0"


@pytest.mark.parametrize("device", ["auto", "cuda", "cuda:0"])
def test_a_cpu_wheel_is_named(unusable_gpu, device):
    with pytest.raises(ParameterError, match=r"has an NVIDIA GPU.*no CUDA.*device='cpu'"):
        LLM("demo", device=device)


def test_an_old_driver_is_named(unusable_gpu, monkeypatch):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).\nMore advice")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", too_old)
    with pytest.raises(ParameterError, match=r"too old \(found version 12040\)\..* for CUDA 13"):
        select.select_kernels()


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"backend": "cpu"}])
def test_asking_for_the_cpu_is_no_error(unusable_gpu, options):
    assert select.select_kernels(**options).device.type == "cpu"


def test_hidden_gpus_and_no_gpu_give_the_cpu(unusable_gpu, monkeypatch):
    with monkeypatch.context() as hidden:
        hidden.setenv("CUDA_VISIBLE_DEVICES", "")
        assert select.select_kernels().device.type == "cpu"
    unusable_gpu.rename(unusable_gpu.with_name("nvidiactl"))
    assert select.select_kernels().device.type == "cpu"
