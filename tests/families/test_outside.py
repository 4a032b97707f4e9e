"""The family in examples/ comes in by a call or by an entry point, and reaches other processes."""

import json
import pickle
import re
import runpy
from dataclasses import asdict

import cloudpickle
import pytest
import torch

from tests.decoders.dense import DenseLoop, Request, Traits
from tests.families.support import model_of, random_prompt
from tests.support import SDAR, edited_copy, tiny_llm
from unmask import EngineConfig, ModelError, ParameterError, SamplingParams, families
from unmask.config.registered import REGISTERED
from unmask.families import register_family

MULTIPLIERS = {"embedding_multiplier": 3, "residual_multiplier": 0.6, "attention_multiplier": 0.1, "logits_scaling": 2}
NAMES = {"model_type": "granite_diffusion", "architectures": ["GraniteForBlockDiffusion"]}
PROMPT, REQUEST = random_prompt(11), Request("threshold", threshold=0.4)


@pytest.fixture(autouse=True)
def nothing_stays_registered():
    yield
    REGISTERED.clear()


@pytest.fixture
def family(pytestconfig):
    """As a script would define it: in a module that no other process can import."""
    return runpy.run_path(pytestconfig.rootpath / "examples" / "granite_diffusion.py")["FAMILY"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """SDAR's weights as a Granite, and the tokens that a plain loop over transformers' Granite gives."""
    from safetensors.torch import load_file
    from transformers import GraniteConfig, GraniteForCausalLM

    def drop_head_norms(weights):
        for name in [name for name in weights if name.endswith(("q_norm.weight", "k_norm.weight"))]:
            del weights[name]

    folder = edited_copy(SDAR, tmp_path_factory.mktemp("outside") / "model", NAMES | MULTIPLIERS, drop_head_norms)
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "granite", "attn_implementation": "sdpa"}
    model = GraniteForCausalLM(GraniteConfig(**config)).eval()
    model.load_state_dict(load_file(folder / "model.safetensors"))

    @torch.inference_mode()
    def forward(ids, visible):
        return model(torch.tensor([ids]), attention_mask=visible[None, None], use_cache=False).logits[0]

    return folder, DenseLoop(forward, Traits(311, (310, 308)), PROMPT, REQUEST).tokens


def answer(folder, **options):
    with tiny_llm(folder, **options) as llm:
        return llm.generate(PROMPT, SamplingParams(**asdict(REQUEST)))[0].outputs[0].token_ids


def install(monkeypatch, site, value):
    """What pip leaves of a package with this entry point."""
    (info := site / "outside-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[unmask.families]\ngranite_diffusion = {value}\n")
    monkeypatch.syspath_prepend(site)


@pytest.mark.slow
def test_a_registered_family_runs_on_two_ranks(made, family):
    folder, expected = made
    with pytest.raises(ModelError, match="model_type 'granite_diffusion', which is not supported"):
        tiny_llm(folder)
    register_family(family)
    assert answer(folder, tensor_parallel_size=2) == expected


def test_a_config_takes_it_to_a_replica(made, family):
    register_family(family)
    sent = cloudpickle.dumps(config := EngineConfig(model=str(made[0])))  # as Ray sends it
    REGISTERED.clear()
    assert pickle.loads(sent) == config
    assert answer(made[0]) == made[1]


def test_an_entry_point_needs_no_call(made, monkeypatch, tmp_path, pytestconfig):
    install(monkeypatch, tmp_path, "granite_diffusion:FAMILY")
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "examples")
    assert answer(made[0]) == made[1]


@pytest.mark.parametrize(("value", "cause"), [("absent:FAMILY", "could not be loaded"), ("json:dumps", "must name a")])
def test_a_broken_entry_point_is_named_and_stops_no_other_model(made, monkeypatch, tmp_path, value, cause):
    install(monkeypatch, tmp_path, value)
    with pytest.raises(ModelError, match=f"{value}.* {cause}"):
        model_of(made[0])
    assert model_of(SDAR).vocab_size == 320


def test_only_a_family_can_be_registered():
    with pytest.raises(ParameterError, match="expected a Family"):
        register_family("granite_diffusion")


def test_the_reference_has_every_exported_name(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "families.md").read_text()
    assert set(families.__all__) <= set(re.findall(r"`(\w+)", page))
