"""`unmask playground`, and what its server lets in."""

import socket

import pytest

pytest.importorskip("gradio", reason="the playground extra is not installed")

import httpx
import uvicorn

from tests.playground.support import PATIENCE, serving
from unmask.cli.main import run


def test_it_loads_each_model_with_the_engine_flags_and_listens_on_loopback(monkeypatch, capsys):
    addresses = []
    monkeypatch.setenv("GRADIO_SERVER_NAME", "elsewhere.invalid")  # Gradio's own choice of address has no effect
    monkeypatch.setattr(uvicorn.Server, "run", lambda _, sockets: addresses.extend(s.getsockname() for s in sockets))
    assert run(["playground", "--port", "0", "--num-pages", "40", "--model", "demo", "--model", "demo-reasoning"]) == 0
    ((host, port),) = addresses
    *loaded, last = capsys.readouterr().err.splitlines()[-3:]
    assert host == "127.0.0.1" and f"http://127.0.0.1:{port}" in last
    assert [line.split()[0] for line in loaded if "KV for 640 tokens" in line] == ["demo", "demo-reasoning"]


def test_a_mistake_gets_one_line(capsys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in (
            (["--port", str(taken.getsockname()[1])], "choose another --port"),
            (["--port", "0", "--model", str(tmp_path)], "config.json"),
        ):
            assert run(["playground", *arguments]) == 1
            assert cause in capsys.readouterr().err.splitlines()[-1]


def test_it_has_no_public_api_no_analytics_and_answers_only_to_its_own_name(url):
    with httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE) as client:
        config = client.get("/config").json()
        assert config["analytics_enabled"] is False
        assert {event["api_visibility"] for event in config["dependencies"]} == {"private"}
        assert client.get("/config", headers={"host": "elsewhere.invalid"}).status_code == 400


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"origin": "OWN", "sec-fetch-site": "same-origin"}, 200),
        ({"origin": "http://localhost:9000", "host": "localhost:9000"}, 200),  # through a forwarded port
        ({"origin": "http://elsewhere.invalid"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://elsewhere.invalid", "host": "elsewhere.invalid"}, 400),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"}, 403),
        ({"sec-fetch-site": "same-site", "sec-fetch-dest": "iframe"}, 403),
    ],
)
def test_only_its_own_page_is_answered(url, headers, status):
    headers = {name: value.replace("OWN", url) for name, value in headers.items()}
    with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=PATIENCE) as client:
        assert client.post("/gradio_api/upload", files={"files": ("a.txt", b"a")}).status_code == status
        assert client.head("/").status_code == status


def test_another_site_may_link_to_the_page_and_to_nothing_else(url):
    link = {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}
    with httpx.Client(base_url=url, headers=link, trust_env=False, timeout=PATIENCE) as client:
        assert [client.get(path).status_code for path in ("/", "/config")] == [200, 403]


def test_an_upload_larger_than_any_image_is_refused(url):
    files = {"files": ("large.png", bytes(20 * 2**20 + 1))}
    assert httpx.post(f"{url}/gradio_api/upload", files=files, trust_env=False, timeout=PATIENCE).status_code == 413


def test_it_ends_quietly_while_a_page_is_open(models, caplog):
    with httpx.Client(trust_env=False, timeout=PATIENCE) as client, serving(models) as site:
        heartbeat = client.send(client.build_request("GET", f"{site.url}/gradio_api/heartbeat/visitor"), stream=True)
        assert heartbeat.status_code == 200
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []
