"""`unmask serve` with the command lines and --config files of `vllm serve`."""

import pytest

import unmask
from tests.cli.support import serve_options
from unmask.cli.main import run


def test_a_vllm_line_means_what_our_own_flags_do(capsys):
    theirs = "org/name -tp 2 --trust-remote-code --max_model_len 8k --max-num-batched-tokens=2K --dtype half -pp 1"
    theirs += ' --no-enable-chunked-prefill --tool-call-parser hermes --allowed-origins ["http://a","http://b:1"]'
    ours = "--model org/name --tensor-parallel-size 2 --max-model-len 8000 --max-num-batched-tokens 2048"
    ours += " --dtype float16 --allowed-origins http://a --allowed-origins http://b:1"
    options = serve_options(*theirs.split())
    assert "ignoring --tool-call-parser" in capsys.readouterr().err
    assert options == serve_options(*ours.split())
    assert (options["model"], options["allowed_origins"]) == ("org/name", ("http://a", "http://b:1"))
    assert serve_options("--trust-remote-code", "m", "--api-key", "-a=b_c").items() >= {
        ("model", "m"),
        ("api_key", "-a=b_c"),
    }


@pytest.mark.parametrize(("length", "tokens"), [("32.3k", 32300), ("1M", 2**20), ("auto", None), ("-1", None)])
def test_a_length_may_have_a_unit(length, tokens):
    assert serve_options("--max-model-len", length)["max_model_len"] == tokens


def test_the_command_line_outranks_the_config_file(tmp_path):
    (file := tmp_path / "serve.yaml").write_text(
        "model: from/file\nport: 1234\nmax_model_len: 4K\ntrust-remote-code: true\nenable-prefix-caching: false\n"
        "revision:\nserved-model-name: [name]\nallowed-origins: ['*']\noverride-generation-config:\n  threshold: 0.5\n"
    )
    expected = {"model": "from/file", "port": 1234, "max_model_len": 4096, "enable_prefix_caching": False}
    expected |= {
        "served_model_name": "name",
        "allowed_origins": ("*",),
        "override_generation_config": {"threshold": 0.5},
    }
    assert serve_options("--config", file) == serve_options() | expected
    line = ["demo", "--port", 5, "--config", file, "--enable-prefix-caching", "--allowed-origins", "http://a"]
    changed = {"model": "demo", "port": 5, "enable_prefix_caching": True, "allowed_origins": ("http://a",)}
    assert serve_options(*line) == serve_options() | expected | changed


@pytest.mark.parametrize(
    ("line", "file", "cause"),
    [
        ("a b", "", "one model"),
        ("a --model b", "", "one model"),
        ("a --prot 1", "", "--port"),
        ("a --port", "", "--port needs a value"),
        ("-dp 2", "", "--data-parallel-size cannot be honoured: use --replicas"),
        ("--block-size 32", "", "use --page-size for KV pages"),
        ("--threshold 0.5", "", "use --override-generation-config"),
        ("--max-model-len 1.5K", "", "must be like 8192"),
        ("--allowed-origins http://a/", "", "origins such as"),
        ("--config absent.yaml", "", "--config cannot be read"),
        ("", "port: [", "--config cannot be read"),
        ("", "port: !!python/name:os.getcwd", "--config cannot be read"),
        ("", "- port", "lines such as"),
        ("", "api-key:", "the API key is blank"),
        ("--config=", "", "--config cannot be read"),
        ("", "prot: 1", "--prot"),
        ("", "api-key: [a, b]", "--api-key takes one value"),
    ],
)
def test_a_mistake_gets_one_line(line, file, cause, tmp_path, capsys):
    (config := tmp_path / "serve.yaml").write_text(file)
    assert serve_options("--config", config, *line.split()) is None
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message


def test_the_version_is_printed(capsys):
    assert run(["--version"]) == 0
    assert capsys.readouterr().out == f"unmask {unmask.__version__}\n"


def test_a_dotted_flag_is_refused_with_the_form_to_use(capsys):
    assert run(["serve", "--override-generation-config.threshold", "0.8"])
    assert "give --override-generation-config one JSON object" in capsys.readouterr().err
