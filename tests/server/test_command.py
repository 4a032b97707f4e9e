"""`unmask serve` as a process."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.sampler.grammar.support import models
from tests.server.mixins import PATIENCE, until
from tests.server.support import HELLO, MODEL, Remote, joined, overflowing, serving
from tests.support import SDAR, edited_copy, tiny_llm
from unmask import ParameterError, SamplingParams
from unmask.cli.main import run
from unmask.server.config import ServerConfig
from unmask.server.run import start_engine
from unmask.server.service import Service


def test_sigterm_under_load_finishes_every_accepted_request(offline, tmp_path):
    command = [sys.executable, "-m", "unmask", "serve", "--model", SDAR, "--served-model-name", MODEL, "--port", "0"]
    command += ["--device", "cpu", "--max-num-seqs", "4", "--sampler-mixins", "tests.server.mixins:Puppet"]
    log, go = tmp_path / "log", tmp_path / "go"
    with log.open("w") as stderr:
        environment = os.environ | {"UNMASK_API_KEY": "sesame"}
        process = subprocess.Popen(command, stderr=stderr, env=environment, cwd=Path(__file__).parents[2])
    try:
        until(lambda: "serving" in log.read_text() or process.poll() is not None)
        server = Remote(re.search(r"serving tiny on (http://127\.0\.0\.1:\d+)", log.read_text())[1], "sesame")
        assert server.http.get("/v1/models").status_code == 401
        each = [{"seed": seed, "max_tokens": 40} for seed in range(16)]
        held = {"extra_args": {"wait_for": str(go)}}
        with ThreadPoolExecutor() as pool:
            plain = pool.submit(server.complete, **each[0], **held)
            until(lambda: server.metric("vllm:num_requests_waiting"))
            streams = [server.complete(stream=True, **fields, **held) for fields in each[1:]]
            process.send_signal(signal.SIGTERM)
            until(lambda: server.http.get("/ready").status_code == 503)
            assert server.http.get("/health").status_code == 200
            with pytest.raises(openai.InternalServerError, match="shutting down"):
                server.complete()
            go.touch()
        texts = [plain.result().choices[0].text, *(joined(stream, lambda c: c.text)[0] for stream in streams)]
        outputs = offline.generate(["hello"] * len(each), [SamplingParams(**fields) for fields in each])
        assert texts == [output.outputs[0].text for output in outputs]
        assert process.wait(PATIENCE) == 0
        assert "Traceback" not in log.read_text()
        assert re.search(r"^\d{4}-\d\d-\d\d [\d:,]+ INFO unmask: serving tiny", log.read_text(), re.MULTILINE)
    finally:
        process.kill()


def test_a_mistake_gets_one_line(capsys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in (
            (["--port", str(taken.getsockname()[1])], "choose another --host or --port"),
            (["--port", "0", "--model", str(tmp_path)], "config.json"),
            (["--api-key", " "], "blank"),
            (["--request-timeout", "0"], "request_timeout"),
        ):
            assert run(["serve", *arguments]) == 1
            assert cause in capsys.readouterr().err.splitlines()[-1]


def test_weights_whose_forward_overflows_are_never_ready(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(Service, "start", lambda *_: pytest.fail("the server became ready"))
    assert run(["serve", str(overflowing(tmp_path / "model")), "--port", "0", "--num-pages", "64"]) == 1
    assert re.search("cannot answer a request .* not finite", capsys.readouterr().err.splitlines()[-1])


def test_unusual_models_answer_the_servers_first_request(tmp_path):
    ids_only = edited_copy(SDAR, tmp_path / "ids", {"model_type": "qwen3", "architectures": None})
    for file in ids_only.glob("tokenizer*"):
        file.unlink()
    llm_of = models(tmp_path)
    for offline in (llm_of("hybrid"), llm_of("diffusion_gemma"), llm_of("llada"), tiny_llm(ids_only, num_pages=16)):
        with asyncio.run(start_engine(offline.engine.config)) as llm:
            assert llm.stats().proposing_forwards and not llm.stats().running
    assert llm.engine.tokenizer is None


def test_a_template_that_fails_on_a_plain_question_is_refused_before_the_weights_are_read(capsys, caplog, tmp_path):
    folder = edited_copy(SDAR, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content + 1 }}")
    (folder / "model.safetensors").unlink()
    assert run(["serve", str(folder), "--port", "0"]) == 1
    assert "--chat-template" in capsys.readouterr().err.splitlines()[-1]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_template_that_only_needs_a_system_turn_is_served():
    template = "{{ messages[1].content if messages[0].role == 'system' else raise_exception('no system turn') }}"
    with serving(engine={"chat_template": template}) as server:
        assert server.chat([{"role": "system", "content": "a"}, *HELLO], max_tokens=1).choices


def test_a_blank_host_from_an_unset_variable_does_not_open_the_server_to_the_network():
    with pytest.raises(ParameterError, match="--host is blank"):
        ServerConfig(host="")


def test_a_missing_module_of_the_extra_is_named_before_the_server_is_imported(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    assert run(["serve", "--port", "0"]) == 1
    assert "[serve]" in capsys.readouterr().err
