"""Models by their Hub ids, against a local stand-in for the Hub."""

import json
import shutil

import pytest
from huggingface_hub import constants, errors

from tests.models.mock_hub import mock_hub
from tests.support import DATA, SDAR, assert_conforms, edited_copy, load_cases, run_cases, sharded_copy, tiny_llm
from unmask import ModelError
from unmask.models.loading.adapter import find_adapter
from unmask.models.loading.quantize import quantize_checkpoint

NAME = "owner/model"
CASES = load_cases("sdar")[:2]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub


def weights_of(hub):
    return sorted(file for file in hub.downloads if file.endswith((".safetensors", ".bin")))


def by_layer(tensor):
    """As SDAR-30B-A3B-Chat is published."""
    return f"layer-{tensor.split('.')[2]}-ep-0-of-1.safetensors" if ".layers." in tensor else "others.safetensors"


@pytest.mark.parametrize("file_of", [by_layer, lambda tensor: f"weights/part[{len(tensor) % 2}].safetensors"])
def test_the_shards_that_the_index_names_are_downloaded_and_no_others(hub, tmp_path, file_of):
    folder = hub.repositories[NAME] = sharded_copy(DATA / "sdar_moe", tmp_path / "model", file_of)
    (folder / "model-old.safetensors").write_text("stale")
    cases = load_cases("sdar_moe")[:2]
    assert_conforms(cases, run_cases(tiny_llm(NAME), cases))
    listed = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert weights_of(hub) == sorted(set(listed.values()))


def test_a_single_file_outranks_a_stale_index_whose_shards_are_not_downloaded(hub, tmp_path):
    old = edited_copy(SDAR, tmp_path / "old", tensors=lambda t: t["lm_head.weight"].neg_())
    hub.repositories[NAME] = sharded_copy(old, tmp_path / "model", by_layer)
    shutil.copy(SDAR / "model.safetensors", tmp_path / "model")
    assert_conforms(CASES, run_cases(tiny_llm(NAME), CASES))
    assert weights_of(hub) == ["model.safetensors"]


@pytest.mark.parametrize("sharded", [False, True])
def test_bars_are_shown_only_while_weights_download(hub, tmp_path, capsys, caplog, monkeypatch, sharded):
    hub.repositories[NAME] = sharded_copy(SDAR, tmp_path / "model", by_layer) if sharded else SDAR
    tiny_llm(NAME)
    assert "Fetching" in capsys.readouterr().err
    hub.downloads.clear()
    quantize_checkpoint(NAME, tmp_path / "quantized", quantization="int8")
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        tiny_llm(NAME)
    assert (capsys.readouterr().err, caplog.text, hub.downloads) == ("", "", [])


def test_an_adapter_in_a_subfolder_is_downloaded_once(hub, tmp_path, capsys):
    (folder := tmp_path / "model" / "lora").mkdir(parents=True)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    (folder / "adapter_model.safetensors").write_text("tensors")
    hub.repositories[NAME] = folder.parent
    assert (find_adapter(f"{NAME}/lora").path / "adapter_model.safetensors").read_text() == "tensors"
    capsys.readouterr()
    find_adapter(f"{NAME}/lora")
    assert (capsys.readouterr().err, weights_of(hub)) == ("", ["lora/adapter_model.safetensors"])


def test_a_shard_that_the_cache_lost_is_named_offline_and_fetched_online(hub, tmp_path, monkeypatch):
    hub.repositories[NAME] = sharded_copy(SDAR, tmp_path / "model", by_layer)
    (tiny_llm(NAME).engine.folder.path / "others.safetensors").resolve().unlink()
    cause = r"^others\.safetensors of owner/model could"
    if not hasattr(errors, "IncompleteSnapshotError"):  # an older client returns a snapshot that lacks the file
        cause = r"^owner/model has no others\.safetensors; download it again$"
    with monkeypatch.context() as patch, pytest.raises(ModelError, match=cause):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        tiny_llm(NAME)
    assert_conforms(CASES, run_cases(tiny_llm(NAME), CASES))


@pytest.mark.parametrize(
    ("load", "cause"),
    [
        (lambda: tiny_llm(NAME), "gated repo .* Access to model owner/model is restricted.* set HF_TOKEN"),
        (lambda: find_adapter(NAME), "adapter .* Access to model owner/model is restricted.* set HF_TOKEN"),
        (lambda: tiny_llm("owner/typo"), "Repository Not Found .* private or gated"),
        (lambda: tiny_llm(NAME, revision="v9"), "Invalid rev id: v9"),
    ],
)
def test_the_hubs_reason_is_given_in_one_line(hub, tmp_path, load, cause):
    hub.repositories[NAME] = edited_copy(SDAR, tmp_path / "model")
    (tmp_path / "model" / "adapter_config.json").write_text("{}")
    hub.gated.add(NAME)
    with pytest.raises(ModelError, match=cause) as refusal:
        load()
    assert "\n" not in str(refusal.value) and "Request ID" not in str(refusal.value)


def test_pickled_weights_are_not_downloaded(hub, tmp_path):
    folder = hub.repositories[NAME] = edited_copy(SDAR, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="nothing is unpickled"):
        tiny_llm(NAME)
    assert weights_of(hub) == []
