"""Ctrl-C and SIGTERM end a command that is starting, with no traceback, even as a container's process 1."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from signal import SIGINT, SIGTERM

import psutil
import pytest

from tests.models.mock_hub import mock_hub
from tests.server.mixins import PATIENCE, until
from tests.support import SDAR

pytestmark = pytest.mark.slow

UNSHARE = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
START = """
import os, signal, sys, time

class Stall:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                print("stalled", flush=True)
                while True:
                    time.sleep(0.01)
            except KeyboardInterrupt as error:  # as NumPy's extension does
                raise ImportError(name) from error

sys.meta_path.insert(0, Stall())
if {spared}:  # what the kernel does for process 1
    os.getpid, signal.raise_signal = lambda: 1, lambda number: None
from unmask.__main__ import main
main()
"""


@contextmanager
def started(arguments, module=None, role="ordinary", **environment):
    """Yields a function that signals the command and checks how it ends. The import of `module` never finishes."""
    if role == "process 1" and not (shutil.which("unshare") and subprocess.call([*UNSHARE, "true"]) == 0):
        pytest.skip("this system allows no PID namespace")
    command = [*UNSHARE * (role == "process 1"), sys.executable, "-c"]
    command += [START.format(module=module, spared=role == "spared"), *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | environment, text=True, **pipes) as process:

        def stop(number):
            (psutil.Process(process.pid).children()[0] if role == "process 1" else process).send_signal(number)
            errors = process.communicate(timeout=PATIENCE)[1]
            assert process.returncode == (-number if role == "ordinary" else 128 + number), errors
            assert "Traceback" not in errors

        try:
            assert module is None or process.stdout.readline() == "stalled\n"
            yield stop
        finally:
            process.kill()


@pytest.mark.parametrize("role", ["process 1", "spared"])
@pytest.mark.parametrize("number", [SIGINT, SIGTERM])
@pytest.mark.parametrize("module", ["unmask.engine", "uvicorn"])
def test_a_server_that_is_importing(module, number, role):
    with started(["serve", "--port", "0"], module, role) as stop:
        stop(number)


@pytest.mark.parametrize(
    ("command", "module"),
    [
        ("--help", "typer"),
        ("generate hello", "torch"),
        ("chat", "torch"),
        ("doctor", "torch"),
        ("batch --input in.jsonl --output out.jsonl", "unmask.batch"),
        ("playground --port 0", "unmask.playground"),
    ],
)
def test_ctrl_c_during_the_imports(command, module):
    with started(command.split(), module) as stop:
        stop(SIGINT)


@pytest.mark.parametrize(
    ("command", "number", "role"),
    [("serve --port 0", SIGTERM, "process 1"), ("serve --port 0", SIGINT, "spared"), ("chat", SIGINT, "ordinary")],
)
def test_a_command_that_is_downloading_weights(tmp_path, command, number, role):
    with mock_hub() as hub:
        hub.repositories["owner/model"], hub.stalled = SDAR, {"model.safetensors"}
        environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
        environment |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        with started([*command.split(), "--model", "owner/model"], role=role, **environment) as stop:
            until(lambda: "model.safetensors" in hub.downloads)
            stop(number)
