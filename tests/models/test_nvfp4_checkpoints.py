"""NVFP4 checkpoints in both layouts: loading them, and making them."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support import SDAR, edited_copy, load_cases, run_cases, tiny_llm, token_ids
from unmask import ModelError, ParameterError
from unmask.models.loading.quantize import quantize_checkpoint

CASES = load_cases("sdar")[:6]
VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
DECLARED = {
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "compressed-tensors": {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"},
}
UP = "model.layers.0.mlp.up_proj"


def random_nvfp4(layout):
    """Makes each projection random bytes or, with no layout, their values. Fused neighbours' scales differ 16x."""

    def replace(tensors):
        torch.manual_seed(0)
        for name in sorted(name for name in tensors if name.endswith("_proj.weight")):
            module, (rows, columns) = name.removesuffix(".weight"), tensors.pop(name).shape
            factor = 16 if module.endswith(("up_proj", "k_proj")) else 1
            codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
            groups = ((torch.rand(rows, columns // 16) + 1) * 64 / factor).to(torch.float8_e4m3fn)
            scale = torch.tensor(factor / 2048)
            values = VALUES[torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1).long()]
            stored = {
                None: {"weight": values * groups.float().repeat_interleave(16, dim=1) * scale},
                "modelopt": {
                    "weight": codes,
                    "weight_scale": groups,
                    "weight_scale_2": scale,
                    "input_scale": scale * 3,
                },
                "compressed-tensors": {
                    "weight_packed": codes,
                    "weight_scale": groups,
                    "weight_global_scale": 1 / scale[None],
                    "input_global_scale": scale[None] * 3,
                },
            }[layout]
            tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in stored.items()}

    return replace


def tokens(folder, cases=CASES, **options):
    return token_ids(run_cases(tiny_llm(folder, **options), cases))


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return edited_copy(SDAR, tmp_path_factory.mktemp("dense") / "model", tensors=random_nvfp4(None))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("layout", DECLARED)
def test_both_layouts_give_what_their_values_give(tmp_path, caplog, dense, layout, backend):
    folder = edited_copy(SDAR, tmp_path / "model", {"quantization_config": DECLARED[layout]}, random_nvfp4(layout))
    assert tokens(folder, backend=backend) == tokens(dense)
    assert "input_" in caplog.text  # the activation scales are reported


@pytest.mark.slow
def test_modelopt_declared_in_its_own_file_on_the_triton_backend(tmp_path, dense, device):
    pytest.importorskip("triton")
    folder = edited_copy(SDAR, tmp_path / "model", tensors=random_nvfp4("modelopt"))
    (folder / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "NVFP4", "group_size": 16}})
    )
    short = [case for case in load_cases("sdar") if case["name"] == "admit_all"]
    assert tokens(folder, short, backend="triton", device=device.type, dtype="float32") == tokens(
        dense, short, backend="reference"
    )


@pytest.mark.parametrize(("layout", "shard_bytes"), [("modelopt", 10**9), ("compressed-tensors", 50_000)])
def test_a_written_checkpoint_equals_quantizing_while_loading(tmp_path, layout, shard_bytes):
    size = quantize_checkpoint(str(SDAR), tmp_path / "out", layout, shard_bytes=shard_bytes)
    assert size < 0.4 * (SDAR / "model.safetensors").stat().st_size
    assert (tmp_path / "out" / "model.safetensors.index.json").exists() == (shard_bytes < size)
    assert tokens(tmp_path / "out") == tokens(SDAR, quantization="nvfp4") != tokens(SDAR)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_format_2_is_the_published_layout_and_close_to_the_original(tmp_path):
    quantize_checkpoint(str(SDAR), tmp_path)
    declared = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert declared.items() >= {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "unmask_format": 2}.items()
    stored, originals = load_file(tmp_path / "model.safetensors"), load_file(SDAR / "model.safetensors")
    original, gate = originals[f"{UP}.weight"], originals[f"{UP}.weight".replace("up_", "gate_")]
    codes, scale = stored[f"{UP}.weight"].long(), stored[f"{UP}.weight_scale_2"]
    values = VALUES[torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)]
    values *= stored[f"{UP}.weight_scale"].float().repeat_interleave(16, dim=1) * scale
    assert scale == torch.cat([gate, original]).abs().max() / 2688
    assert (values - original).norm() / original.norm() < 0.11


def test_quantize_never_overwrites_and_leaves_nothing_after_a_failure(tmp_path):
    broken = edited_copy(SDAR, tmp_path / "broken", tensors=lambda t: t[f"{UP}.weight"][0].fill_(torch.nan))
    with pytest.raises(ParameterError, match="already exists"):
        quantize_checkpoint(str(broken), broken)
    with pytest.raises(ModelError, match=f"{UP}.weight holds NaN or an infinity"):
        quantize_checkpoint(str(broken), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["broken"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda t: t.pop(f"{UP}.weight_scale_2"), f"{UP}.weight_scale_2 is missing"),
        (
            lambda t: t.update({f"{UP}.weight_scale": t[f"{UP}.weight_scale"][:, :2]}),
            rf"{UP}.weight_scale has shape \[128, 2\]",
        ),
        (lambda t: t.update({f"{UP}.weight_scale_2": torch.tensor(torch.nan)}), f"{UP}.weight_scale_2 holds NaN"),
        (lambda t: t.update({f"{UP}.weight_scale_2": torch.tensor(-1.0)}), "not a usable scale"),
        (lambda t: t.update({f"{UP}.pre_quant_scale": torch.ones(64)}), f"does not account for: {UP}.pre_quant_scale"),
    ],
)
def test_a_damaged_scale_stops_the_load(tmp_path, damage, cause):
    def tensors(weights):
        random_nvfp4("modelopt")(weights)
        damage(weights)

    with pytest.raises(ModelError, match=cause):
        tiny_llm(edited_copy(SDAR, tmp_path / "model", {"quantization_config": DECLARED["modelopt"]}, tensors))


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"quant_method": "awq", "bits": 4}, "quantized as awq"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "quantized as modelopt MXFP8"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "pack-quantized, which is not supported"),
        (DECLARED["modelopt"] | {"group_size": 32}, "groups of {32}"),
        (DECLARED["modelopt"] | {"unmask_format": 3}, "format 3; upgrade"),
    ],
)
def test_another_quantization_is_refused_by_name(tmp_path, declared, cause):
    with pytest.raises(ModelError) as caught:
        tiny_llm(edited_copy(SDAR, tmp_path / "model", {"quantization_config": declared}))
    assert cause in str(caught.value)
