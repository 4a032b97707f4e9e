"""`unmask doctor` takes the engine's options, and tries the model with them."""

from tests.support import SDAR, edited_copy
from unmask.cli.main import run

DOCTOR = ["doctor", "--quick", "--device", "cpu"]


def test_it_runs_the_model_with_the_given_options(capsys):
    assert run([*DOCTOR, "--model", str(SDAR), "--num-pages", "3"]) == 0
    assert f"{SDAR} on cpu: cpu backend, float32, KV for 48 tokens" in capsys.readouterr().out


def test_a_model_that_loads_but_cannot_answer_fails(tmp_path, capsys):
    folder = edited_copy(SDAR, tmp_path / "m", tensors=lambda weights: weights["model.norm.weight"].fill_(3e38))
    assert run([*DOCTOR, "--model", str(folder)]) == 1
    assert "a request fails: the model's logits are not finite" in capsys.readouterr().err
