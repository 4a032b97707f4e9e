"""Who may use the server. No test here listens beyond loopback: `serve_options` stops before the socket is made."""

import json
import re
from pathlib import Path

import pytest

from tests.cli.support import serve_options
from tests.server.support import serving
from unmask.server.config import KEY_VARIABLES, ServerConfig, why_foreign

BODY = json.dumps({"prompt": "hi", "max_tokens": 1})


@pytest.fixture
def options_with(monkeypatch):
    def options(line, variables):
        for name in KEY_VARIABLES:
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return serve_options(*line.split())

    return options


@pytest.mark.parametrize(
    ("line", "variables", "key"),
    [
        ("", {"VLLM_API_KEY": "theirs\n"}, "theirs"),
        ("--host 0.0.0.0", {"UNMASK_API_KEY": "ours", "VLLM_API_KEY": "theirs"}, "ours"),
        ("--api-key flag", {"UNMASK_API_KEY": "ours"}, "flag"),
        ("--host 0.0.0.0 --no-api-key", {}, None),
        *((f"--host {host}", {}, None) for host in ("127.0.0.2", "::1", "localhost")),
    ],
)
def test_the_key_comes_from_the_flag_or_a_variable(options_with, line, variables, key):
    assert options_with(line, variables)["api_key"] == key


@pytest.mark.parametrize(
    ("line", "variables", "cure"),
    [
        ("", {"UNMASK_API_KEY": ""}, "give UNMASK_API_KEY a value"),
        ("", {"UNMASK_API_KEY": "", "VLLM_API_KEY": "secret"}, "give UNMASK_API_KEY a value"),
        ("--replicas 2", {"VLLM_API_KEY": " "}, "give VLLM_API_KEY a value"),
        ("--no-api-key", {"VLLM_API_KEY": "secret"}, "VLLM_API_KEY gives a key"),
        *((f"--host {host}", {}, "--no-api-key") for host in ("0.0.0.0", "::", "0", "192.0.2.1", "llm.example")),
        ("--host 0.0.0.0 --replicas 2", {}, "set UNMASK_API_KEY"),
    ],
)
def test_a_server_that_would_be_open_by_mistake_does_not_start(options_with, capsys, line, variables, cure):
    assert options_with(line, variables) is None
    (message,) = capsys.readouterr().err.splitlines()
    assert cure in message and "secret" not in message


@pytest.mark.parametrize("wanted", [True, False])
def test_a_config_file_may_say_that_no_key_is_wanted(options_with, tmp_path, capsys, wanted):
    (file := tmp_path / "serve.yaml").write_text(f"host: 0.0.0.0\nno-api-key: {wanted}")
    assert bool(options_with(f"--config {file}", {})) == wanted
    assert ("needs an API key" in capsys.readouterr().err) != wanted


def test_the_docker_image_needs_a_key(options_with):
    dockerfile = (Path(__file__).parents[2] / "Dockerfile").read_text()
    line = " ".join(json.loads(re.search("^ENTRYPOINT (.*)", dockerfile, re.M)[1])[2:])
    assert options_with(line, {}) is None
    assert options_with(line, {"UNMASK_API_KEY": "key"})["api_key"] == "key"


def status_of(server, **headers):
    return server.http.post(
        "/v1/completions", content=BODY, headers={"content-type": "text/plain"} | headers
    ).status_code


def test_without_a_key_foreign_origins_and_hosts_are_refused():
    with serving(allowed_origins=["https://app.example"]) as server:
        for origin in ("https://other.example", "http://app.example", "http://localhost:3000", "null"):
            assert status_of(server, origin=origin) == 403, origin
        for host in ("other.example:8000", "localhost.other.example", "127.0.0.1.other.example", "192.0.2.1"):
            assert status_of(server, host=host) == 403, host
        refusal = server.http.get("/metrics", headers={"host": "other.example"})
        assert refusal.status_code == 403 and "--allowed-origins" in refusal.json()["error"]["message"]
        assert server.metric("unmask:forwards_total") == 0
        assert status_of(server, origin="https://app.example") == 200
        for host in ("LocalHost:8000", "127.0.0.1", "[::1]:8000", "[::1]", "0.0.0.0:8000", "app.example"):
            assert status_of(server, host=host) == 200, host


def test_with_a_key_a_gateway_may_pass_on_any_origin_and_host():
    with serving(api_key="key") as server:
        passed_on = {"origin": "https://other.example", "host": "gateway.example"}
        assert status_of(server, **passed_on) == 401
        assert status_of(server, **passed_on, authorization="Bearer key") == 200


def test_beyond_loopback_any_host_is_the_servers_own_but_a_page_is_still_foreign():
    config = ServerConfig(host="0.0.0.0")
    assert why_foreign(None, "llm.example:8000", config) is None
    assert "origin" in why_foreign("http://llm.example:8000", "llm.example:8000", config)
    assert why_foreign("https://other.example", "other.example", ServerConfig(allowed_origins=["*"])) is None
