"""A LoRA adapter gives what a checkpoint with its update added gives, and one that does not fit is refused."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from tests.families.support import model_of, random_prompt, raw_logits
from tests.support import (
    DATA,
    assert_same_tokens,
    edited_copy,
    load_cases,
    run_cases,
    thread_shards,
    tiny_llm,
    token_ids,
)
from unmask import EngineConfig, ModelError, ParameterError, SamplingParams
from unmask.batch.output.manifest import model_digest
from unmask.decoders.plan import RowMode
from unmask.models.loading import checkpoint
from unmask.models.loading.adapter import find_adapter
from unmask.models.loading.build import find_model

DREAM, NEMOTRON, IDS = DATA / "dream", DATA / "nemotron", random_prompt(21)
Q0 = "base_model.model.model.layers.0.self_attn.q_proj"


def make(tmp_path, base=DREAM, targets=("q_proj", "v_proj", "o_proj"), rule=lambda module: (4, 1.5), **config):
    """An adapter's folder, and the base with the adapter added. `rule` gives a module's rank and scale."""
    generator, factors = torch.Generator().manual_seed(0), {}

    def add(weights):
        for module in [name.removesuffix(".weight") for name in weights]:
            if module.endswith(targets):
                (rank, scale), (rows, columns) = rule(module), weights[f"{module}.weight"].shape
                # Multiples of 1/32, so that a product is exact however it is summed.
                a, b = (
                    torch.randint(-4, 5, size, generator=generator) / 32 for size in ((rank, columns), (rows, rank))
                )
                factors.update(
                    {f"base_model.model.{module}.lora_{h}.weight": t for h, t in zip("AB", (a, b), strict=True)}
                )
                weights[f"{module}.weight"] = weights[f"{module}.weight"] + scale * (b @ a)

    merged = edited_copy(base, tmp_path / "merged", tensors=add)
    (folder := tmp_path / "adapter").mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    saved = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "target_modules": targets, "bias": "none", "use_dora": False}
    (folder / "adapter_config.json").write_text(json.dumps(saved | {"lora_dropout": 0.1} | config))
    return folder, merged


def close(logits, expected):
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def in_two_shards(run):
    with ThreadPoolExecutor(2) as ranks:
        return list(ranks.map(run, thread_shards()))


@pytest.mark.parametrize(
    ("family", "targets"),
    [("llada", ("q_proj", "attn_out", "ff_out")), ("llada2", ("query_key_value", "down_proj", "gate"))],
)
def test_merged_in_pieces_whole_in_shards_and_before_quantization(tmp_path, monkeypatch, family, targets):
    monkeypatch.setattr(checkpoint, "PIECE", 1)
    base, (folder, merged) = DATA / family, make(tmp_path, DATA / family, targets)
    adapter, expected = find_adapter(str(folder)), raw_logits(model_of(merged), IDS)
    assert not expected.allclose(raw_logits(model_of(base), IDS), atol=0.01)
    close(raw_logits(model_of(base, adapter=adapter), IDS), expected)
    for logits in in_two_shards(lambda shard: raw_logits(model_of(base, adapter=adapter, shard=shard), IDS)):
        close(logits, expected)
    quantized = raw_logits(model_of(merged, quantization="nvfp4"), IDS)
    close(raw_logits(model_of(base, adapter=adapter, quantization="nvfp4"), IDS), quantized)


def test_a_merge_that_overflows_is_not_quantized(tmp_path):
    folder, _ = make(tmp_path)
    file = folder / "adapter_model.safetensors"
    save_file({name: factor * 1e30 for name, factor in load_file(file).items()}, file)
    with pytest.raises(ModelError, match=r"_proj\.weight holds values that are not finite"):
        model_of(DREAM, adapter=find_adapter(str(folder)), quantization="nvfp4")


@pytest.mark.parametrize(
    ("config", "rule"),
    [
        ({"use_rslora": True}, lambda module: (4, 3)),
        (
            {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*": 12}},
            lambda module: (rank := 2 if "v_proj" in module else 4, (12 if ".1." in module else 6) / rank),
        ),
    ],
)
def test_pefts_other_scales(tmp_path, config, rule):
    folder, merged = make(tmp_path, rule=rule, **config)
    close(raw_logits(model_of(DREAM, adapter=find_adapter(str(folder))), IDS), raw_logits(model_of(merged), IDS))


def test_an_engine_takes_one_from_a_subfolder_on_the_hub(tmp_path, monkeypatch):
    folder, merged = make(tmp_path)
    repository, commit = tmp_path / "hub" / "models--owner--name", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit / "lora")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    llms, params = (
        (tiny_llm(DREAM, adapter="owner/name/lora", variant="plain"), tiny_llm(merged), tiny_llm(DREAM)),
        SamplingParams(max_tokens=12, commit="static"),
    )
    adapted, expected, plain = (token_ids(llm.generate(IDS, params)) for llm in llms)
    assert adapted == expected != plain
    with pytest.raises(ModelError, match="adapter 'owner/other' is not a folder, and could not be fetched"):
        tiny_llm(DREAM, adapter="owner/other")


@pytest.mark.parametrize(
    ("config", "damage", "cause"),
    [
        ({"peft_type": "IA3"}, None, "peft_type='IA3'"),
        ({"use_dora": True}, None, "use_dora=True"),
        ({"bias": "all"}, None, "bias='all'"),
        ({"modules_to_save": ["lm_head"]}, None, "modules_to_save"),
        ({"fan_in_fan_out": True}, None, "fan_in_fan_out"),
        ({"init_lora_weights": "pissa"}, None, "init_lora_weights='pissa'"),
        ({"rank_pattern": {"(": 2}}, None, "pattern .* is not valid"),
        ({"r": 8}, None, r"does not fit .* is \[4, 64\], and at rank 8"),
        ({}, lambda t: t.update({f"{Q0}.lora_B.weight": torch.ones(96, 4)}), r"is \[96, 4\], .* needs \[64, 4\]"),
        ({}, lambda t: [t.pop(name) for name in list(t) if ".2." in name], "it has no .*layers.2"),
        ({}, lambda t: t.update({f"{Q0}.lora_A.weight".replace("0", "7"): torch.ones(4, 64)}), "layers.7.* is not a"),
        ({}, dict.clear, "holds no tensor"),
    ],
)
def test_a_variant_or_a_misfit_is_refused_before_any_weight_is_read(tmp_path, monkeypatch, config, damage, cause):
    folder, _ = make(tmp_path, **config)
    if damage:
        damage(factors := {name: t.clone() for name, t in load_file(folder / "adapter_model.safetensors").items()})
        save_file(factors, folder / "adapter_model.safetensors")
    monkeypatch.setattr(checkpoint.StoredMatrix, "pieces", lambda *_: pytest.fail("a weight was read"))
    with pytest.raises(ModelError, match=cause):
        tiny_llm(DREAM, adapter=folder, variant="plain")


def test_a_quantized_base_and_a_folder_that_is_no_adapter_are_refused(tmp_path):
    with pytest.raises(ModelError, match="stored as nvfp4; give the unquantized model"):
        tiny_llm(
            DATA / "format_1" / "sdar", tokenizer=str(DATA / "sdar"), adapter=str(make(tmp_path, DATA / "sdar")[0])
        )
    with pytest.raises(ModelError, match=r"has no adapter_config\.json"):
        tiny_llm(DREAM, adapter=str(DREAM))


def test_a_batch_job_takes_a_retrained_adapter_for_another_model(tmp_path):
    folder, digests = make(tmp_path)[0], set()
    for content in ("before", "after"):
        (folder / "adapter_model.safetensors").write_text(content)
        digests.add(model_digest(find_model(EngineConfig(model=str(DREAM), adapter=str(folder)))))
    assert len(digests) == 2


def test_a_draft_adapter_changes_the_drafting_rows_alone(tmp_path):
    folder, merged = make(tmp_path, NEMOTRON, ("o_proj",))
    adapter, causal = find_adapter(str(folder)), torch.ones(21, 21, dtype=torch.bool).tril()
    model, plain = model_of(NEMOTRON, draft_adapter=adapter), raw_logits(model_of(NEMOTRON), IDS, causal)
    drafting, expected = [RowMode.DRAFT] * 21, raw_logits(model_of(merged), IDS, causal)
    close(raw_logits(model, IDS, causal, drafting), expected)
    assert raw_logits(model, IDS, causal, [RowMode.TOKEN] * 21).equal(plain)
    mixed = raw_logits(model, IDS, causal, [RowMode.TOKEN] * 13 + drafting[13:])
    assert mixed[:13].equal(plain[:13]) and not mixed[13].allclose(plain[13], atol=0.01)

    def sharded(shard):
        return raw_logits(model_of(NEMOTRON, draft_adapter=adapter, shard=shard), IDS, causal, drafting)

    close(in_two_shards(sharded)[0], expected)


@pytest.mark.slow
def test_self_speculation_on_two_ranks_drafts_otherwise_with_it_and_gives_the_same_tokens(tmp_path):
    folder, cases = make(tmp_path, NEMOTRON, ("o_proj",), lora_alpha=200)[0], load_cases("nemotron_self_speculation")
    with tiny_llm(NEMOTRON, draft_adapter=folder, tensor_parallel_size=2) as llm:
        outputs = run_cases(llm, cases)
    assert_same_tokens(cases, outputs)
    plain = run_cases(tiny_llm(NEMOTRON), cases)
    assert [output.outputs[0].accepted_drafts for output in outputs] != [
        output.outputs[0].accepted_drafts for output in plain
    ]


def test_drafting_reads_no_value_on_a_device(tmp_path):
    pytest.importorskip("triton")
    adapter = find_adapter(str(make(tmp_path, NEMOTRON, ("o_proj",))[0]))
    model = model_of(NEMOTRON, ("meta", "bfloat16", "triton"), draft_adapter=adapter)
    assert raw_logits(model, IDS, modes=[RowMode.DRAFT] * 21).shape == (21, 320)


def test_a_draft_adapter_is_never_merged_and_needs_a_model_that_drafts(tmp_path):
    folder = make(tmp_path, NEMOTRON, ("o_proj", "q_proj"))[0].rename(tmp_path / "linear_spec_lora")
    with pytest.raises(ModelError, match=r"q_proj.* all that a draft adapter can change"):
        model_of(NEMOTRON, draft_adapter=find_adapter(str(folder)))
    with pytest.raises(ParameterError, match="give it as draft_adapter"):
        tiny_llm(NEMOTRON, adapter=folder)
    with pytest.raises(ParameterError, match="does not draft"):
        tiny_llm(DREAM, draft_adapter=str(folder))
