"""A format of quantized weights that is defined here alone loads, runs, is written and loads again."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file

from tests.families.support import model_of, random_prompt, raw_logits
from tests.support import DATA, edited_copy, thread_shards
from unmask import ModelError, ParameterError
from unmask.cli.main import run
from unmask.kernels.formats import FORMATS
from unmask.kernels.formats.base import QuantizedTensor
from unmask.models.loading import layouts
from unmask.models.loading.checkpoint import CheckpointLayout

MODEL, IDS = DATA / "sdar_moe", random_prompt(12)


@dataclass(frozen=True)
class Sevenths(QuantizedTensor):
    name = "toy"
    steps: torch.Tensor

    def dequantize(self):
        return self.codes * self.steps[..., None]

    @classmethod
    def empty(cls, shape, device):
        return cls(torch.empty(shape, dtype=torch.int8, device=device), torch.empty(shape[:-1], device=device))

    @classmethod
    def quantize(cls, piece, row_largest, largest):
        steps = row_largest.float() / 7
        return cls((piece / steps[:, None]).round().to(torch.int8), steps)


class ToyLayout(CheckpointLayout):
    storage, unused = "toy", ("comment",)
    declaration = {"levels": 7}  # noqa: RUF012

    def open(self, checkpoint, module, shape):
        if not checkpoint.has(f"{module}.counts"):
            return None
        counts = checkpoint.take(f"{module}.counts", [shape], ["I8"])
        steps = checkpoint.take(f"{module}.steps", [shape[:1]])
        return lambda rows, columns: Sevenths(counts.piece(rows, columns), steps.read(slice(rows.start, rows.stop)))

    def tensors(self, matrix):
        return {"counts": matrix.codes, "steps": matrix.steps, "comment": torch.zeros(1)}


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setitem(FORMATS, "toy", Sevenths)
    monkeypatch.setitem(layouts.WRITTEN, "toy", {"toolbox": ToyLayout()})
    monkeypatch.setattr(layouts, "_layout", lambda _, settings: ToyLayout() if settings.get("levels") == 7 else None)


@pytest.fixture
def written(tmp_path):
    assert not run(["quantize", "--model", str(MODEL), "--output", str(tmp_path / "toy"), "--quantization", "toy"])
    return tmp_path / "toy"


def logits(folder, **options):
    return raw_logits(model_of(folder, ("cpu", "float32", "reference"), **options), IDS)


def test_quantizing_while_loading_or_ahead_gives_what_the_rounded_values_give(written, tmp_path):
    def rounded(weights):
        for name in (name for name in weights if name.endswith(("_proj.weight", "lm_head.weight"))):
            steps = weights[name].float().abs().amax(1, keepdim=True) / 7
            weights[name] = (weights[name] / steps).round() * steps

    expected = logits(edited_copy(MODEL, tmp_path / "dense", tensors=rounded))
    assert logits(MODEL, quantization="toy").equal(expected) and logits(written).equal(expected)
    assert not logits(MODEL).allclose(expected, atol=0.01)
    declared = json.loads((written / "config.json").read_text())["quantization_config"]
    assert declared.items() >= {"quant_method": "toolbox", "levels": 7}.items()
    assert load_file(written / "model.safetensors")["model.layers.0.self_attn.o_proj.counts"].dtype == torch.int8


def test_a_shard_rounds_its_columns_as_the_whole_matrix_does():
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(lambda shard: logits(MODEL, quantization="toy", shard=shard), thread_shards()):
            torch.testing.assert_close(result, logits(MODEL, quantization="toy"), atol=1e-3, rtol=0)


def test_dummy_weights_follow_the_declared_format(written):
    dummy = logits(written, load_format="dummy")
    assert dummy.equal(logits(MODEL, load_format="dummy", quantization="toy"))
    assert not dummy.equal(logits(MODEL, load_format="dummy"))


def test_what_cannot_load_is_refused_by_name(written, tmp_path):
    with pytest.raises(ParameterError, match=r"one of .*'nvfp4', 'toy'; got 'int3'"):
        logits(MODEL, quantization="int3")
    other = edited_copy(written, tmp_path / "other", {"quantization_config": {"quant_method": "toolbox", "levels": 3}})
    with pytest.raises(ModelError, match=r"quantized as toolbox, .* nvfp4 or toy"):
        logits(other)
