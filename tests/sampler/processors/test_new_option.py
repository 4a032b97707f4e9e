"""A sampling option is its field and its processor. This adds one to a copy of the package, and nothing else."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import unmask

FIELD = """    only_token: int | None = option(None, "Write only this token.", low=0, stage="ban")\n"""
PROCESSOR = """
from unmask.sampler.processors.base import LogitsProcessor

class OnlyToken(LogitsProcessor):
    def start(self, request):
        return request.params.only_token

    def process(self, state, logits, positions):
        logits[:, state] += 1000
"""
USE = """
import pytest
from scripts.options_tables import table
from unmask import LLM, ParameterError, SamplingParams
from unmask.cli.main import run
from unmask.engine.inputs.seeds import Seeds
from unmask.protocol.parse import parse_request

llm = LLM("demo", device="cpu")
(token,) = llm.prompts.encode("7", add_special_tokens=False)
assert run(["generate", "--only-token", str(token), "--max-tokens", "3", "sort 2 1"]) == 0
call = parse_request("/v1/completions", {"prompt": "a", "only_token": token, "max_tokens": 4}, llm.inputs, "demo")
print(llm.generate("a", call.params)[0].outputs[0].text)
assert "| `only_token` | Write only this token. |" in table(SamplingParams)
assert len({Seeds(1).of([1], SamplingParams(only_token=value)) for value in (None, 1, 2)}) == 3
with pytest.raises(ParameterError, match="only_token must be an integer, at least 0"):
    SamplingParams(only_token=-1)
"""


@pytest.mark.slow
def test_the_flag_the_http_field_the_docs_row_the_seed_and_the_checks_follow(tmp_path):
    package = Path(unmask.__file__).parent
    for folder in (package, package.parent / "scripts"):
        shutil.copytree(folder, tmp_path / folder.name, ignore=shutil.ignore_patterns("__pycache__"))
    settings = tmp_path / "unmask" / "config" / "sampling.py"
    settings.write_text(settings.read_text().replace("    seed: int", FIELD + "    seed: int"))
    (tmp_path / "unmask" / "sampler" / "processors" / "only_token.py").write_text(PROCESSOR)
    done = subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["777", "7777"], done.stderr
