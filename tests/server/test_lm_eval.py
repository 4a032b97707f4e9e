"""lm-eval's three kinds of request, on an engine in the process and through a server."""

import json
import os
import subprocess
import sys

import pytest

from tests.server.support import serving
from tests.support import DATA, SDAR, tiny_llm
from unmask import GenerationError, ParameterError, SamplingParams

pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance

from unmask.lm_eval import UnmaskLM

pytestmark = pytest.mark.slow

CONTEXT = 48


def asking(*arguments):
    return [Instance("loglikelihood", {}, each, number) for number, each in enumerate(arguments)]


@pytest.fixture(scope="module", params=["in process", "over HTTP"])
def model(request):
    if request.param == "in process":
        yield UnmaskLM(str(SDAR), samples=4, seed=1, device="cpu", max_model_len=CONTEXT)
        return
    with serving(api_key="secret", engine={"max_model_len": CONTEXT}) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNMASK_API_KEY", "secret")
        yield UnmaskLM(str(SDAR), f"{server.url}/v1", samples=4, seed=1)


def score(llm, prompt, continuation):
    return llm.score([prompt], [continuation], SamplingParams(seed=1), samples=4)[0]


def test_choices_get_the_engines_scores_and_a_long_prompt_loses_its_start(model):
    llm, long = tiny_llm(max_model_len=CONTEXT), "1 2 3 4 5 " * 10 + "6"
    results = model.loglikelihood(asking(("7 8", "9"), (long, "9"), ("7 8", "")))
    short, cut, nine = (llm.prompts.encode(text, False) for text in ("7 8", long, "9"))
    expected = [score(llm, short, nine), score(llm, cut[1 - CONTEXT :], nine), 0]
    assert [logprob for logprob, _ in results] == expected


def test_only_the_greedy_answer_is_greedy(model, offline):
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
    greedy = offline.generate([5, 6], params)[0].outputs[0].token_ids
    results = model._loglikelihood_tokens([(None, [5, 6], [*greedy[:2], 7]), (None, [5, 6], greedy)])
    assert [is_greedy for _, is_greedy in results] == [False, True]


def test_a_text_longer_than_the_context_has_each_token_scored_once(model):
    llm, text = tiny_llm(max_model_len=CONTEXT), "1 2 3 4 5 " * 6
    ids, width = llm.prompts.encode(text, False), CONTEXT - 1
    assert width < len(ids) < 2 * width
    first = score(llm, [model.prefix_token_id], ids[:width])
    assert model.loglikelihood_rolling(asking((text,), ("",))) == [
        first + score(llm, ids[-CONTEXT:width], ids[width:]),
        0,
    ]


def test_generation_takes_a_tasks_stops_and_the_engines_settings(model, offline):
    settings = {"commit": "static", "steps": 2}
    whole = offline.generate("hello", SamplingParams(temperature=0, max_tokens=16, **settings))[0].outputs[0].text
    stop = next(character for character in whole[2:] if character.isalpha())
    requests = [("hello", {"until": until, "max_gen_toks": 16, **settings}) for until in ([], [stop, ""])]
    assert model.generate_until(asking(*requests)) == [whole, whole.partition(stop)[0]]
    with pytest.raises((ParameterError, GenerationError), match="temperature"):
        model.generate_until(asking(("hello", {"temperature": -1, "do_sample": True, "max_gen_toks": 4})))


def test_a_server_with_another_tokenizer_is_refused(server):
    with pytest.raises(ParameterError, match="does not have the tokenizer"):
        UnmaskLM("demo", server.url)


def test_a_masked_lm_scores_a_choice_inside_its_special_tokens(hub_model):
    model = UnmaskLM(hub_model("FacebookAI/roberta-base"), device="cpu", num_pages=16)
    question = "The capital of France is"
    (paris, _), (fish, _) = model.loglikelihood(asking((question, " Paris."), (question, " fish.")))
    assert [paris] == model._model._llm.score(question, " Paris.") and paris > fish


def test_the_documented_command_runs_all_three_kinds_of_task(tmp_path):
    command = "-m unmask.lm_eval --model unmask --model_args pretrained=demo,samples=2 --limit 2 --include_path"
    tasks = ["unmask_choose", "unmask_read", "unmask_write"]
    arguments = [*command.split(), "deploy/lm_eval", "--tasks", ",".join(tasks), "--output_path", tmp_path]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, *arguments], check=True, cwd=DATA.parent.parent, env=os.environ | offline)
    (results,) = tmp_path.glob("*/results_*.json")
    assert sorted(json.loads(results.read_text())["results"]) == tasks
