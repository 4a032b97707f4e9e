"""A GPU's start compiles and checks its kernels once, and again when anything changes that the verdict rests on."""

import os
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from tests.support import SDAR, edited_copy
from unmask import EngineConfig, ParameterError
from unmask.engine.worker import first_start
from unmask.kernels.select import select_kernels
from unmask.kernels.triton.compiling import CompileError, _OnThisThread
from unmask.kernels.triton.tables import Entry, Tile
from unmask.models.loading.folder import ModelFolder

pytestmark = pytest.mark.slow


@pytest.fixture
def checks(monkeypatch, tmp_path):
    """Starts with these settings, and says whether the kernels were checked."""
    ran = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(first_start, "compile_ahead", lambda *_: ran.append("compile"))
    monkeypatch.setattr(first_start, "check_at_real_shapes", lambda *_: ran.append("check"))

    def start(folder=SDAR, backend=(), target=(), config=()):
        backend = dict(backend)
        kernels = select_kernels("meta", backend.pop("dtype", "bfloat16"), "triton").configure(**backend)
        kernels.launch = replace(kernels.launch, target=replace(kernels.launch.target, **dict(target)))
        config = EngineConfig(**{"quantization": "int8"} | dict(config))
        ran.clear()
        first_start.compile_and_check_once(ModelFolder.find(str(folder)), kernels, config)
        assert ran in ([], ["compile", "check"])
        return bool(ran)

    return start


def test_other_settings_are_checked_once_each(checks, tmp_path):
    def halved(weights):
        weights.update({name: tensor.to(torch.float16) for name, tensor in weights.items()})

    tuned = (Entry(("linear",), ("int8",), "half", (1, None), Tile(32, 64)),)
    settings = [
        {},
        *({"backend": each} for each in ({"dtype": "float16"}, {"quantize_activations": True})),
        {"backend": {"kv_cache_dtype": "fp8"}},
        *({"target": each} for each in ({"capability": 89}, {"processors": 114}, {"name": "other"}, {"tuned": tuned})),
        *({"config": each} for each in ({"quantization": "nvfp4"}, {"tensor_parallel_size": 2}, {"max_model_len": 64})),
        *({"config": {name: 8}} for name in ("page_size", "max_num_seqs", "max_num_batched_tokens")),
        {"folder": edited_copy(SDAR, tmp_path / "gelu", {"hidden_act": "gelu"})},
        {"backend": {"dtype": "float32"}},
        {"backend": {"dtype": "float32"}, "folder": edited_copy(SDAR, tmp_path / "half", tensors=halved)},
    ]
    assert [each for each in settings if not checks(**each)] == []
    assert [each for each in settings if checks(**each)] == []
    assert not checks(edited_copy(SDAR, tmp_path / "elsewhere"), config={"seed": 1, "gpu_memory_utilization": 0.5})


def test_other_software_is_checked_again(checks, monkeypatch, tmp_path):
    maps = tmp_path / "maps"
    monkeypatch.setattr(first_start, "MAPPED_FILES", maps)
    for address, driver, new in ((1, "570.86.15", True), (2, "570.86.15", False), (2, "580.65.06", True)):
        maps.write_text(f"7f{address}000-7f{address}fff r-xp 00000000 08:01 42    /usr/lib/libcuda.so.{driver}\n")
        assert checks() == new
    for name, value in (
        ("torch.__version__", "9.9.0"),
        ("triton.__version__", "9.9"),
        ("unmask.engine.worker.first_start.VERSION", 0),
        ("unmask.engine.worker.first_start.source_digest", lambda folder: "edited"),
    ):
        monkeypatch.setattr(name, value)
        assert checks(), name
    monkeypatch.setenv("TRITON_PTXAS_PATH", "/another/ptxas")
    assert checks() and not checks()


def test_a_failed_check_is_not_remembered(checks, monkeypatch):
    def fail(*_):
        raise ParameterError("backend", "wrong")

    with monkeypatch.context() as patch, pytest.raises(ParameterError):
        patch.setattr(first_start, "check_at_real_shapes", fail)
        checks()
    assert checks()


@pytest.mark.parametrize("damage", [b"", b"\xff{", b"true"])
def test_a_damaged_record_is_made_anew(checks, tmp_path, damage):
    checks()
    (record,) = (tmp_path / "cache").rglob("*.json")
    record.write_bytes(damage)
    assert checks() and not checks()


def test_without_a_cache_that_can_be_written_every_start_checks(checks, tmp_path):
    (tmp_path / "cache").write_text("A file stops even root from making the folder.")
    assert checks() and checks()


def test_a_model_that_needs_values_is_left_to_the_real_warm_up(monkeypatch, caplog):
    monkeypatch.setattr("triton.runtime.driver._active", type("Driver", (), {"get_current_target": str})())
    monkeypatch.setattr("unmask.models.transformer.Transformer.embed", lambda _, ids: ids.tolist())
    with caplog.at_level("INFO"):
        kernels = select_kernels("meta", "bfloat16", "triton")
        first_start.compile_ahead(ModelFolder.find(str(SDAR)), kernels, EngineConfig())
    assert "does not run without values" in caplog.text


def test_what_the_compiler_writes_to_descriptor_2_goes_to_the_file_only_if_it_fails(capfd, monkeypatch, tmp_path):
    def compile(fails):
        os.write(2, b"a dump\n")
        return 1 / 0 if fails else type("Binary", (), {"src": None, "metadata": None})

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("triton.runtime.driver._active", type("Driver", (), {"launcher_cls": lambda *_: None})())
    _OnThisThread("_kernel").submit(lambda: compile(False))
    assert capfd.readouterr().err == "a dump\n" and not list(tmp_path.iterdir())
    with pytest.raises(CompileError, match=r"kernel _kernel \(ZeroDivisionError") as raised:
        _OnThisThread("_kernel").submit(lambda: compile(True))
    os.write(2, b"afterwards\n")
    (log,) = tmp_path.iterdir()
    assert capfd.readouterr().err == "afterwards\n" and str(log) in str(raised.value)
    assert log.read_text().startswith("a dump\nTraceback")
