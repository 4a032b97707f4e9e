"""`unmask generate`, `chat` and `quantize`, as a user types them."""

import io
import json
import os
import re
import select
import signal
import subprocess
import sys

import pytest

from tests.support import DATA
from unmask.cli.console import MASK, printable
from unmask.cli.main import run

FIGURES = r"\d+ tokens in [\d.]+ s: [\d,]+ tokens/s, [\d.]+ tokens per forward"


@pytest.fixture
def unmask(capsys, monkeypatch):
    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return run([str(argument) for argument in arguments]), *capsys.readouterr()

    return call


@pytest.mark.parametrize(
    "flags", [[], ["--chat"], ["--commit", "apd", "--no-enable-prefix-caching", "--page-size", "3"]]
)
def test_answers_go_to_standard_output_and_figures_to_standard_error(unmask, flags):
    status, out, err = unmask("generate", *flags, "sort 7 3 9 1", "reverse planet")
    assert (status, out) == (0, "1 3 7 9\ntenalp\n")
    assert re.fullmatch(f"demo on .* backend.*\n{FIGURES}\n", err)


@pytest.mark.parametrize(
    "text",
    [
        b"sort 7 3 9 1\nreverse planet",
        b"\xef\xbb\xbfsort 7 3 9 1\r\n\r\n \r\nreverse planet\r\n",
        b"sort 7 3 9 1\rreverse planet\r",
        b"sort 7 3 9 1 \nreverse planet\t\n",
    ],
)
def test_prompts_from_standard_input(unmask, text):
    assert unmask("generate", stdin=text)[:2] == (0, "1 3 7 9\ntenalp\n")


def test_json_output_has_every_answer_and_its_details(unmask):
    status, out, _ = unmask(
        "generate", "--json", "--n", 2, "--logprobs", 1, "--stop", "7", "--stop", "x", "sort 7 3 9 1"
    )
    answers = json.loads(out)["outputs"]
    assert status == 0 and [(a["text"], a["stop_reason"]) for a in answers] == [("1 3 ", "7")] * 2
    assert len(answers[0]["logprobs"]) == len(answers[0]["token_ids"])


def test_a_mixin_from_a_file(unmask, pytestconfig):
    mixin = f"{pytestconfig.rootpath}/examples/cap_per_step.py:CapPerStep"
    _, out, _ = unmask("generate", "--json", "--sampler-mixins", mixin, "--extra-args", '{"cap": 1}', "sort 7 3 9 1")
    steps = json.loads(out)["outputs"][0]["commit_steps"]
    assert len(set(steps)) == len(steps) >= 7


def test_chat_survives_a_turn_that_does_not_fit(unmask):
    turns = b"sort 7 3 9 1\n" + b"x" * 600 + b"\n\nreverse planet\n/clear\nupper moon\n/exit\nsort 2 1\n"
    status, out, err = unmask("chat", stdin=turns)
    assert (status, out) == (1, "1 3 7 9\ntenalp\nMOON\n")
    assert "maximum context length" in err and len(re.findall(FIGURES, err)) == 3


def test_quantize_and_run_the_result(unmask, tmp_path):
    assert unmask("quantize", "--output", tmp_path / "small", "--layout", "compressed-tensors")[0] == 0
    assert unmask("generate", "--model", tmp_path / "small", "sort 7 3 9 1")[:2] == (0, "1 3 7 9\n")
    assert len({file.stat().st_mode for file in (tmp_path / "small").iterdir()}) == 1


def test_quantize_records_the_variant_that_it_is_given(unmask, tmp_path):
    assert unmask("quantize", "--model", DATA / "a2d_bd3lm", "--variant", "mdlm", "--output", tmp_path)[0] == 0
    assert unmask("generate", "--model", tmp_path, "--infill", "a <gap> c")[0] == 0  # bd3lm cannot infill


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        (["generate"], b"\n", "no prompts"),
        (["generate"], "sort 1".encode("utf-16"), "not UTF-8"),
        (["generate"], "sort 1".encode("utf-16-le"), "is UTF-16"),
        (["generate", "--chat", "a", "x" * 600], b"", "prompt 2 of 2: This model's maximum context"),
        (["generate", ""], b"", "the prompt is empty"),
        (["generate", "a", "--top-p", "2"], b"", "top_p must be"),
        (["generate", "a", "--max-tokens", "many"], b"", "--max-tokens"),
        (["generate", "a", "--bogus"], b"", "No such option"),
        (["generate", "a", "--logprobs", "1"], b"", "only with --json"),
        (["generate", "a", "--return-trajectory"], b"", "only with --json"),
        (["chat", "--return-trajectory"], b"", "needs `unmask generate --json`"),
        (["generate", "a", "--model", "./no/such/folder"], b"", "is not a folder"),
        (["generate", "a", "--sampler-mixins", "nowhere:Mixin"], b"", "--sampler-mixins cannot be read"),
        (["generate", "a", "--sampler-mixins", "mine.py"], b"", "name the class or function too"),
        (["generate", "a", "--sampler-mixins", f"{__file__}:Absent"], b"", "does not define 'Absent'"),
        (["generate", "a", "--extra-args", "{"], b"", "--extra-args cannot be read"),
        (["chat", "--commit", "static", "--threshold", "0.5"], b"", "threshold cannot be honoured"),
        (["quantize", "--output", "."], b"", "already exists"),
        (["frobnicate"], b"", "No such command"),
    ],
)
def test_a_mistake_gets_one_line(unmask, arguments, stdin, cause):
    status, out, err = unmask(*arguments, stdin=stdin)
    (line,) = (line for line in err.splitlines() if not line.startswith("demo on"))
    assert status != 0 and not out and line.startswith("unmask: ") and cause in line


def test_a_models_escape_codes_do_not_reach_the_terminal():
    assert printable("a\x1b[2J\x9b\tb\r\n") == "a\ufffd[2J\ufffd\tb\n"


@pytest.mark.slow
def test_a_chat_in_a_terminal_shows_masks_edits_lines_and_survives_ctrl_c():
    pty = pytest.importorskip("pty")
    pytest.importorskip("readline")
    screen, terminal = pty.openpty()

    def read_until(pattern):
        shown = b""
        while not re.search(pattern, text := shown.decode(errors="ignore"), re.DOTALL):
            assert select.select([screen], [], [], 120)[0], text
            shown += os.read(screen, 65536)
        return text

    command = [sys.executable, "-m", "unmask", "chat", "--commit", "static", "--delay", "0.05"]
    command += ["--ignore-eos", "--max-tokens", "400", "--stop", " 7 9"]  # only the second answer ends by itself
    environment = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment) as process:
        os.close(terminal)
        try:
            read_until("> ")
            os.write(screen, b"upper moon\n")
            read_until(MASK)
            process.send_signal(signal.SIGINT)
            read_until("interrupted.*> ")
            os.write(screen, b"ort 7 3 9 1\x01s\n")  # Ctrl-A goes to the line's start
            shown = read_until(f"{FIGURES}.*> ")
            os.write(screen, b"\x04")
            assert process.wait(120) == 0
        finally:
            process.kill()
            os.close(screen)
    assert "1 3\r\n" in shown
    assert len({line.count(MASK) for line in re.split(r"[\r\n]", shown)}) > 4


@pytest.mark.slow
def test_a_file_that_a_plugin_leaves_open_is_written_at_the_exit(tmp_path):
    plugin, log = tmp_path / "plugin.py", tmp_path / "log.txt"
    plugin.write_text(
        f"from unmask.mixins import SamplerMixin\nlog = open({str(log)!r}, 'w')\nlog.write('loaded')\n"
        "class Plugin(SamplerMixin):\n    def unused(self): pass\n"
    )
    command = [sys.executable, "-m", "unmask", "generate", "--model", DATA / "llada", "hi", "--max-tokens", "1"]
    subprocess.run([*command, "--sampler-mixins", f"{plugin}:Plugin"], check=True)
    assert log.read_text() == "loaded"


@pytest.mark.slow
def test_answers_are_utf_8_in_any_locale():
    command = [sys.executable, "-m", "unmask", "generate", "--model", DATA / "llada", "--infill", "\u732b <gap>"]
    result = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert result.stdout.startswith("\u732b ".encode()), result.stderr


@pytest.mark.parametrize(
    ("command", "shown", "slow"),
    [([], "playground", {"torch", "rich.live", "pydantic"}), (["generate"], "--apd-aggressiveness", {"torch"})],
)
def test_help_imports_nothing_slow(command, shown, slow):
    code = "import sys; from unmask.cli.main import run; assert not run(sys.argv[1:]); print(*sys.modules)"
    *page, modules = subprocess.check_output([sys.executable, "-c", code, *command, "--help"], text=True).splitlines()
    assert shown in "".join(page) and slow.isdisjoint(modules.split())
