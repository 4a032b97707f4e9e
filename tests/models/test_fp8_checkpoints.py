"""Other tools' FP8 and int8 checkpoints give what their values give, and bad ones are refused by name."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from tests.diffusion_gemma import tiny
from tests.families.support import random_prompt, raw_logits
from tests.support import DATA, edited_copy, load_cases, run_cases, thread_shards, tiny_llm, token_ids
from unmask import EngineConfig, ModelError, ParameterError
from unmask.kernels.select import select_kernels
from unmask.models.loading.build import load_model
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Shard

UP, ATTENTION = "model.layers.0.mlp.up_proj", "model.layers.0.self_attn"
FP8 = torch.float8_e4m3fn


def compressed(strategy, format="float-quantized", **more):
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "strategy": strategy} | more
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


# The declaration; the rows and columns under a scale (0 is all); the scale's suffix; and its shape, given its grid's.
BLOCKS, DEEPSEEK = (128, 128), {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]}
SCHEMES = {
    "channel": (compressed("channel"), (1, 0), "weight_scale", lambda r, c: (r, 1)),
    "tensor": (compressed("tensor"), (0, 0), "weight_scale", lambda r, c: (1,)),
    "block": (compressed("block", block_structure=[128, 128]), BLOCKS, "weight_scale", lambda r, c: (r, c)),
    "int8": (compressed("channel", "int-quantized", type="int"), (1, 0), "weight_scale", lambda r, c: (r, 1)),
    "autofp8": ({"quant_method": "fp8"}, (0, 0), "weight_scale", lambda r, c: ()),
    "transformers": ({"quant_method": "fp8"}, (0, 0), "weight_scale_inv", lambda r, c: (1, 1)),
    "deepseek": (DEEPSEEK, BLOCKS, "weight_scale_inv", lambda r, c: (r, c)),
    "modelopt": (modelopt("FP8"), (0, 0), "weight_scale", lambda r, c: ()),
    "modelopt channel": (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), (1, 0), "weight_scale", lambda r, c: (r,)),
    "modelopt block": (modelopt("fp8_pb_wo"), BLOCKS, "weight_scale", lambda r, c: (r, 1, c, 1)),
}


LINEAR = ("_proj.weight", "query_key_value.weight", "dense.weight")


def pair(source, path, scheme, config=None, widths=None, after=lambda tensors: None, endings=LINEAR):
    """A checkpoint of random codes and scales, and one of their values. `widths` replaces sizes of projections."""
    declared, block, suffix, scale_shape = SCHEMES[scheme]
    packed, values = {}, {}
    torch.manual_seed(0)
    for name, tensor in load_file(source / "model.safetensors").items():
        if not name.endswith(endings):
            continue
        rows, columns = ((widths or {}).get(n, n) if ".mlp." in name else n for n in tensor.shape)
        height, width = block[0] or rows, block[1] or columns
        codes = torch.randint(-128, 128, (rows, columns)).to(torch.int8 if scheme == "int8" else FP8)
        scales = ((torch.rand(-(-rows // height), -(-columns // width)) + 0.3) / 512).bfloat16()
        values[name] = codes.float() * torch.kron(scales.float(), torch.ones(height, width))[:rows, :columns]
        module = name.removesuffix(".weight")
        packed |= {name: codes, f"{module}.{suffix}": scales.view(scale_shape(*scales.shape))}
        packed[f"{module}.input_scale"] = torch.tensor(3.0)

    def pack(tensors):
        tensors.update(packed)
        after(tensors)

    quantized = edited_copy(source, path / "packed", (config or {}) | {"quantization_config": declared}, pack)
    return quantized, edited_copy(source, path / "dense", config, lambda tensors: tensors.update(values))


def logits(folder, backend="reference", shard=None, **options):
    kernels = select_kernels("cpu", "float32", backend)
    model = load_model(ModelFolder.find(str(folder)), kernels, EngineConfig(max_model_len=64, **options), shard)
    return raw_logits(model, random_prompt(12))


def wide(path, scheme, width, family="sdar", **options):
    """With MLPs of several blocks."""
    key = "intermediate_size" if family == "sdar" else "moe_intermediate_size"
    before = json.loads((DATA / family / "config.json").read_text())[key]
    return pair(DATA / family, path, scheme, {key: width}, {before: width}, **options)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_gives_the_logits_of_its_values(tmp_path, scheme):
    packed, dense = wide(tmp_path, scheme, 304)  # the last block is short, both ways
    assert logits(packed).equal(logits(dense))
    torch.testing.assert_close(logits(packed, "cpu"), logits(dense), atol=1e-3, rtol=0)


@pytest.mark.parametrize("scheme", ["channel", "int8"])
def test_a_scheme_is_found_under_each_key_that_vllm_reads(tmp_path, scheme):
    (packed, dense), declared = pair(DATA / "sdar", tmp_path, scheme), SCHEMES[scheme][0]
    undeclared = edited_copy(packed, tmp_path / "undeclared", {"quantization_config": None})
    with pytest.raises(ModelError, match="no quantization_config declares its scheme"):
        tiny_llm(undeclared)
    for key, value in {"compression_config": declared, "text_config": {"quantization_config": declared}}.items():
        assert logits(edited_copy(undeclared, tmp_path / key, {key: value})).equal(logits(dense))


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_a_declaration_that_leaves_the_weights_alone(tmp_path, key):
    declared = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"num_bits": 8}}
    assert logits(edited_copy(DATA / "sdar", tmp_path / "model", {key: declared})).equal(logits(DATA / "sdar"))


@pytest.mark.parametrize("scheme", ["channel", "int8"])
def test_the_scheme_also_covers_a_vision_tower(tmp_path, scheme):
    def tower(folder):
        kernels = select_kernels("cpu", "float32", "reference")
        vision = load_model(ModelFolder.find(str(folder)), kernels, EngineConfig(max_model_len=64)).vision
        return vision.embed(vision.largest())

    source = tiny.build(tmp_path / "gemma")
    packed, dense = pair(source, tmp_path, scheme, endings=("_proj.linear.weight", "input_proj.weight"))
    assert tower(packed).equal(tower(dense)) and not tower(dense).equal(tower(source))


@pytest.mark.parametrize("scheme", ["channel", "deepseek", "int8"])
@pytest.mark.parametrize("family", ["sdar_moe", "llada2"])  # the second stores q, k and v as one
def test_experts_give_the_tokens_of_their_values(tmp_path, family, scheme):
    packed, dense = pair(DATA / family, tmp_path, scheme)
    ours, theirs = (run_cases(tiny_llm(folder), load_cases(family)[:2]) for folder in (packed, dense))
    assert token_ids(ours) == token_ids(theirs)


@pytest.mark.parametrize("scheme", ["channel", "tensor", "deepseek", "int8"])
@pytest.mark.parametrize("family", ["sdar", "sdar_moe"])
def test_two_shards_take_their_own_scales(tmp_path, family, scheme):
    def attention_as_it_was(tensors):  # it is narrower than two blocks
        for name in [name for name in tensors if ".self_attn." in name]:
            del tensors[name]
        tensors |= {n: t for n, t in load_file(DATA / family / "model.safetensors").items() if ".self_attn." in n}

    packed, _ = wide(tmp_path, scheme, 512, family, after=attention_as_it_was)
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(lambda shard: logits(packed, shard=shard), thread_shards()):
            torch.testing.assert_close(result, logits(packed), atol=1e-3, rtol=0)


def test_a_shard_cannot_cut_a_blocks_columns(tmp_path):
    with pytest.raises(ParameterError, match=r"cannot split the 128 columns of .*o_proj.weight in runs of 128"):
        logits(wide(tmp_path, "deepseek", 256)[0], shard=Shard(0, 2))


def test_experts_stacked_as_transformers_holds_them(tmp_path):
    def stack(tensors):
        for module in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
            for stacked, parts in {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.items():
                for ending in ("", "_scale_inv"):
                    experts = [[tensors.pop(f"{module}.{e}.{part}.weight{ending}") for part in parts] for e in range(8)]
                    tensors[f"{module}.{stacked}{ending}"] = torch.stack([torch.cat(each) for each in experts])
                tensors[f"{module}.{stacked}_activation_scale"] = torch.ones(8)
        for name in [name for name in tensors if name.endswith("input_scale")]:
            del tensors[name]

    packed, dense = wide(tmp_path, "deepseek", 256, "sdar_moe", after=stack)
    assert logits(packed).equal(logits(dense))


def test_scales_for_attention_are_reported_and_change_nothing(tmp_path, caplog):
    names = ["q_scale", "k_scale", "kv_scale", "prob_scale", "k_zero_point", "v_proj.v_scale", "k_proj.output_scale"]
    extra = {f"{ATTENTION}.{name}": torch.tensor(0.5) for name in names}
    packed, dense = pair(DATA / "sdar", tmp_path, "modelopt", after=lambda tensors: tensors.update(extra))
    assert logits(packed).equal(logits(dense)) and "no need of" in caplog.text


@pytest.mark.parametrize(
    ("scheme", "damage", "cause"),
    [
        ("channel", lambda t: t.pop(f"{UP}.weight_scale"), f"{UP}.weight_scale is missing"),
        ("int8", lambda t: t.pop(f"{UP}.weight_scale"), f"{UP}.weight_scale is missing"),
        ("deepseek", lambda t: t.pop(f"{UP}.weight_scale_inv"), f"{UP}.weight_scale_inv is missing"),
        ("channel", lambda t: t.update({f"{UP}.weight_scale": torch.ones(1)}), r"shape \[1\], .* \[128, 1\]"),
        ("block", lambda t: t.update({f"{UP}.weight_scale": torch.ones(128, 1)}), r"shape \[128, 1\], .* \[1, 1\]"),
        ("tensor", lambda t: t[f"{UP}.weight_scale"].fill_(torch.inf), f"{UP}.weight_scale holds NaN or an infinity"),
        ("tensor", lambda t: t[f"{UP}.weight_scale"].fill_(-1), "holds -1.0, which is not a usable scale"),
        ("tensor", lambda t: t[f"{UP}.weight"].view(torch.uint8)[3, 5].fill_(0x7F), f"{UP}.weight holds NaN"),
        ("tensor", lambda t: t.update({f"{UP}.weight": torch.ones(128, 64).to(torch.float8_e5m2)}), "as F8_E5M2"),
        ("autofp8", lambda t: t.update({f"{UP}.weight_scale_inv": torch.ones(1)}), "does not account for"),
        ("int8", lambda t: t.update({f"{UP}.weight_zero_point": torch.ones(128, 1)}), "does not account for"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(tmp_path, scheme, damage, cause):
    with pytest.raises(ModelError, match=cause):
        logits(pair(DATA / "sdar", tmp_path, scheme, after=damage)[0])


TWO_WAYS = {
    "a": compressed("channel")["config_groups"]["group_0"],
    "b": SCHEMES["block"][0]["config_groups"]["group_0"],
}


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        (DEEPSEEK | {"fmt": "e5m2"}, "fmt='e5m2'"),
        (DEEPSEEK | {"weight_block_size": [32, 32]}, "a scale for 32 columns"),
        (DEEPSEEK | {"weight_block_size": [0, 128]}, "two positive integers"),
        (DEEPSEEK | {"weight_block_size": 128}, "must be a list"),
        (compressed("attn_head"), "strategy 'attn_head'"),
        (compressed("channel", symmetric=False), "symmetric=False"),
        (compressed("channel", "mixed-precision"), "quantized as compressed-tensors mixed-precision"),
        (compressed("channel", "pack-quantized", type="int", num_bits=4), "as compressed-tensors pack-quantized"),
        (compressed("group", "pack-quantized", type="int", group_size=128), "int8 in groups"),
        (compressed("channel") | {"config_groups": TWO_WAYS}, "mixes strategies"),
        (compressed("channel") | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config in"),
        (modelopt("MIXED_PRECISION"), "quantized as modelopt MIXED_PRECISION"),
    ],
)
def test_an_unknown_scheme_is_refused_before_any_weight_is_opened(tmp_path, declared, cause):
    config = json.loads((DATA / "sdar" / "config.json").read_text()) | {"quantization_config": declared}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=cause):
        logits(tmp_path)
