"""A commit rule from outside the package is selected by name, from every front end."""

import json
import pickle
import runpy
from pathlib import Path

import cloudpickle
import pytest

from tests.server.support import serving
from tests.support import DATA, SDAR, tiny_llm, token_ids
from unmask import EngineConfig, ParameterError, SamplingParams
from unmask.cli.main import run
from unmask.config.registered import USER_RULES
from unmask.rules import commit_rule

EXAMPLE = Path(__file__).parents[2] / "examples" / "clear_lead.py"
FLAGS = ["--commit", "clear_lead", "--commit-rules", f"{EXAMPLE}:clear_lead"]
GREEDY = {"temperature": 0, "max_tokens": 12, "block_size": 4, "ignore_eos": True}


@pytest.fixture(autouse=True)
def no_rules_left():
    yield
    USER_RULES.clear()


@pytest.fixture
def clear_lead():
    return runpy.run_path(str(EXAMPLE))["clear_lead"]


@pytest.mark.parametrize("family", ["sdar", "llada"])
def test_a_rule_decides_the_order_of_its_own_requests_alone(family):
    @commit_rule()
    def backwards(batch, output):
        return batch.rank(batch.positions) < batch.quota

    asked = [SamplingParams(**GREEDY | {"max_tokens": 4}, commit=rule) for rule in ("backwards", "left_to_right")]
    outputs = tiny_llm(DATA / family).generate([[1, 2, 3, 4]] * 2, asked)
    assert [list(output.outputs[0].commit_steps) for output in outputs] == [[3, 2, 1, 0], [0, 1, 2, 3]]


def test_the_example_spans_from_one_token_a_step_to_a_whole_block(clear_lead):
    llm = tiny_llm()
    for threshold, same in ((1, {"rank_by": "margin"}), (0, {"steps": 1})):
        own = SamplingParams(**GREEDY, commit="clear_lead", threshold=threshold)
        first, second = llm.generate(["hi"] * 2, [own, SamplingParams(**GREEDY, commit="static", **same)])
        assert first.outputs == second.outputs


def test_what_is_unknown_or_unread_is_refused(clear_lead):
    with pytest.raises(ParameterError, match=r"^commit must be one of .*'static'.*'clear_lead'; got 'clear_led'"):
        SamplingParams(commit="clear_led")
    with pytest.raises(ParameterError, match=r"^rank_by cannot be honoured"):
        tiny_llm().generate("hi", SamplingParams(commit="clear_lead", rank_by="entropy"))
    with pytest.raises(ParameterError, match="under @commit_rule"):
        EngineConfig(commit_rules=[len])
    with pytest.raises(ValueError, match="'treshold', which is no setting"):
        commit_rule(reads=["treshold"])
    with pytest.raises(ValueError, match="built-in"):

        @commit_rule()
        def static(batch, output): ...


def test_a_rule_gets_extra_args_and_its_error_ends_only_its_request():
    @commit_rule()
    def first_few(batch, output):
        return batch.rank(-batch.positions) < batch.per_request(lambda params: params.extra_args["count"])

    asked = [SamplingParams(**GREEDY, commit="first_few", extra_args=given) for given in ({"count": 2}, {"typo": 2})]
    good, bad = tiny_llm().generate([[1, 2, 3, 4]] * 2, asked)
    assert good.metrics.denoising_steps == 6
    assert "a commit rule or a sampler mixin raised KeyError" in bad.outputs[0].error


def test_it_reaches_other_processes_with_a_config_or_by_itself(clear_lead):
    config, rule = cloudpickle.dumps(EngineConfig()), cloudpickle.dumps(clear_lead)  # for replicas; for Ray Data
    for arrive in (lambda: pickle.loads(config), lambda: EngineConfig(commit_rules=[pickle.loads(rule)])):
        USER_RULES.clear()
        arrive()
        assert tiny_llm("demo").generate("sort 2 1", SamplingParams(commit="clear_lead"))[0].outputs[0].text == "1 2"


def test_on_the_command_line(capsys):
    assert run(["generate", *FLAGS, "--threshold", "0.5", "sort 7 3 9 1"]) == 0
    assert capsys.readouterr().out == "1 3 7 9\n"


def test_over_http(clear_lead):
    with serving() as server:
        own = server.complete(commit="clear_lead", threshold=0, temperature=0, max_tokens=8)
        same = server.complete(commit="static", steps=1, temperature=0, max_tokens=8)
    assert own.choices[0].text == same.choices[0].text


def test_a_batch_job_is_not_resumed_with_other_rules(tmp_path, capsys):
    (rows := tmp_path / "in.jsonl").write_text('{"prompt": "sort 2 1", "commit": "clear_lead"}\n')
    job = ["batch", "--input", str(rows), "--output", str(tmp_path / "out.jsonl"), "--model", "demo"]
    assert run([*job, *FLAGS[2:]]) == run([*job, *FLAGS[2:]]) == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["text"] == "1 2"
    (other := tmp_path / "other.py").write_text(EXAMPLE.read_text().replace("clear_lead", "other"))
    assert run([*job, "--commit-rules", f"{other}:other"]) != 0
    assert '--commit-rules was ["clear_lead"] and is now ["other"]' in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
def test_on_two_ranks(clear_lead):
    params = SamplingParams(**GREEDY, commit="clear_lead", threshold=0.1)
    with tiny_llm(SDAR, tensor_parallel_size=2) as split:
        assert token_ids(split.generate("hi", params)) == token_ids(tiny_llm().generate("hi", params))


@pytest.mark.slow
def test_on_replicas(tmp_path):
    (rows := tmp_path / "in.jsonl").write_text('{"prompt": "sort 2 1"}\n')
    assert run(["batch", "--input", str(rows), "--output", str(tmp_path / "out.jsonl"), *FLAGS, "--replicas", "2"]) == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["text"] == "1 2"


def test_the_manuals_rule_is_the_example_and_prints_what_it_says(capsys):
    shown = (EXAMPLE.parents[1] / "docs" / "mixins.md").read_text().split("```python\n")[1].split("```")[0]
    assert EXAMPLE.read_text().split('"""\n\n', 1)[1] in shown
    exec(shown, {})
    assert capsys.readouterr().out == shown.rpartition("# ")[2]
