"""The routes that change the engine: who may call them, and which files they can name."""

import json
import logging
import re

import pytest
import torch

from tests.engine.test_new_weights import HEAD, trained
from tests.server.support import HELLO, serving
from tests.support import SDAR, edited_copy, tiny_llm
from unmask import ParameterError, SamplingParams
from unmask.cli.main import run

KEY = "s3cret"
UPDATE = "/update_weights_from_disk"
ASK = {"prompt": list(range(40)), "max_tokens": 12, "temperature": 0.0, "ignore_eos": True}
CHANGES = [UPDATE, "/sleep", "/wake_up", "/reset_prefix_cache"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "weights"
    trained(SDAR, folder / "step-1")
    trained(SDAR, folder.with_name("weights-elsewhere"))
    return folder


@pytest.fixture
def admin(root):
    with serving(api_key=KEY, enable_admin_routes=True, weights_dir=str(root)) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server.http


def complete(http, **fields):
    return http.post("/v1/completions", json=ASK | fields)


def text_on(folder):
    params = SamplingParams(max_tokens=12, temperature=0.0, ignore_eos=True)
    return tiny_llm(folder).generate(ASK["prompt"], params)[0].outputs[0].text


def test_they_exist_only_under_the_flag_and_need_the_key(server, admin):
    assert {server.http.post(path).status_code for path in CHANGES} == {404}
    assert "weight_version" not in complete(server.http).json()
    assert {admin.post(path, headers={"Authorization": "Bearer other"}).status_code for path in CHANGES} == {401}
    assert admin.get("/is_sleeping").json() == {"is_sleeping": False}
    with pytest.raises(ParameterError, match="needs an API key"), serving(enable_admin_routes=True):
        pass


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--enable-admin-routes", "--replicas", "2"], "cannot go with --replicas"),
        (["--weights-dir", "."], "needs --enable-admin-routes"),
        (["--enable-admin-routes", "--weights-dir", ""], "is not a folder"),
    ],
)
def test_flags_that_cannot_work_are_refused_at_the_start(flags, cause, capsys):
    assert run(["serve", "demo", "--port", "0", "--api-key", KEY, *flags]) == 1
    assert cause in capsys.readouterr().err


def test_a_round_of_training(admin, root):
    before = complete(admin).json()
    assert (before["weight_version"], before["choices"][0]["text"]) == ("0", text_on(SDAR))
    assert admin.post("/sleep?level=2").json() == admin.get("/is_sleeping").json() == {"is_sleeping": True}
    for reply in (complete(admin), complete(admin, stream=True), admin.get("/ready")):
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "sleeping")
    assert admin.get("/health").status_code == admin.get("/v1/models").status_code == 200
    assert admin.post("/wake_up?tags=weights").json() == {"is_sleeping": True}
    assert admin.post(UPDATE, json={"model_path": "step-1", "weight_version": "s1"}).json()["success"]
    assert admin.post("/wake_up").json() == {"is_sleeping": False}
    after = complete(admin).json()
    assert after["choices"][0]["text"] == text_on(root / "step-1") != text_on(SDAR)
    assert after["weight_version"] == admin.get("/get_weight_version").json()["weight_version"] == "s1"
    assert admin.post(UPDATE, json={"model_path": str(root / "step-1")}).json()["weight_version"] == "2"
    for path, fields in {"/v1/chat/completions": {"messages": HELLO}, "/v1/responses": {"input": "hi"}}.items():
        assert '"weight_version":"2"' in admin.post(path, json=fields | {"stream": True}).text


def test_the_prefix_cache_can_be_emptied(admin):
    def cached():
        return complete(admin).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert not cached() and cached()
    assert admin.post("/reset_prefix_cache").status_code == 200 and not cached()


def test_nothing_outside_the_folder_can_be_named_and_a_refusal_changes_nothing(admin, root):
    outside = root.with_name("weights-elsewhere")
    (root / "link").symlink_to(outside)
    (root / "loop").symlink_to(root / "loop")
    for name in ("file-link", "index", "pickle"):
        (root / name).mkdir()
    (root / "file-link" / "model.safetensors").symlink_to(outside / "model.safetensors")
    index = {"weight_map": {HEAD: "../../weights-elsewhere/model.safetensors"}}
    (root / "index" / "model.safetensors.index.json").write_text(json.dumps(index))
    torch.save({HEAD: torch.ones(320, 64)}, root / "pickle" / "pytorch_model.bin")
    edited_copy(root / "step-1", root / "nan", tensors=lambda weights: weights[HEAD].fill_(torch.nan))
    causes = dict.fromkeys([str(outside), "../weights-elsewhere", "link", "loop", "gone", "a\0"], "inside --weights")
    causes |= dict.fromkeys(["file-link", "index"], "outside --weights-dir")
    for path, cause in (causes | {"pickle": "must be safetensors", "nan": f"{HEAD} holds NaN", "a" * 999: ""}).items():
        reply = admin.post(UPDATE, json={"model_path": path})
        assert reply.status_code == 400 and cause in reply.json()["error"]["message"], path
    for path, body in [
        (UPDATE, {}),
        (UPDATE, {"model_path": "step-1", "abort_all_requests": True}),
        ("/sleep?level=3", {}),
        ("/sleep?mode=abort", {}),
        ("/sleep", {"level": 2}),
        ("/wake_up?tags=cache", {}),
        ("/wake_up?tag=weights", {}),
    ]:
        assert admin.post(path, json=body).status_code == 400, path
    assert complete(admin).json()["choices"][0]["text"] == text_on(SDAR)


@pytest.mark.parametrize("stream", [False, True])
def test_a_requests_line_has_its_duration_and_tokens(stream, caplog):
    caplog.set_level(logging.INFO, "unmask.server")
    with serving(log_requests=True) as server:
        complete(server.http, n=2, stream=stream, temperature=1.0)
    assert re.search(r"/v1/completions 200 \d+\.\d{3} s, 40 prompt tokens, 24 completion tokens\n", caplog.text)
