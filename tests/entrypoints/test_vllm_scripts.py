"""What scripts that were written for vLLM do."""

import asyncio
import pickle
import shutil
from dataclasses import asdict, replace

import numpy as np
import pandas
import pytest
import torch

from tests.support import DATA, SDAR, edited_copy, tiny_llm, token_ids
from unmask import LLM, AsyncLLM, EngineArgs, ModelError, ParameterError, SamplingParams, TextPrompt, TokensPrompt

TEXTS, ANSWERS = ["sort 7 3 9 1", "reverse planet"], ["1 3 7 9", "tenalp"]
TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
HOT = SamplingParams(temperature=2, max_tokens=8, ignore_eos=True)


def texts(outputs):
    return [output.outputs[0].text.strip() for output in outputs]


def test_prompts_come_in_any_ordered_collection(demo):
    ids = [output.prompt_token_ids for output in demo.generate(TEXTS)]
    for prompts in (
        pandas.Series(TEXTS, index=[9, 4]),
        np.array(TEXTS),
        iter(TEXTS),
        [TextPrompt(prompt=TEXTS[0]), TokensPrompt(prompt_token_ids=ids[1])],
        [{"prompt_token_ids": torch.tensor(ids[0])}, {"prompt": "a label", "prompt_token_ids": ids[1]}],
        pandas.Series(map(np.array, ids)),
    ):
        assert texts(demo.generate(prompts, lora_request=None)) == ANSWERS
    for prompt in ({"prompt": TEXTS[0]}, np.array(ids[0]), torch.tensor([ids[0]])):
        assert texts(demo.generate(prompt)) == ANSWERS[:1]
    turns = pandas.Series([np.array([{"role": "user", "content": text}]) for text in TEXTS])
    assert texts(demo.chat(turns, pandas.Series([SamplingParams(), None]))) == ANSWERS


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [
        ({"prompt": "a", "multi_modal_data": {}}, "content parts to chat"),
        ({"promt": "a"}, "keys are 'prompt' and"),
        ({"prompt": [1]}, "needs a string"),
        ({"prompt_token_ids": "a"}, "needs a string"),
        ({}, "needs a string"),
        (pandas.Series(["a", None]), "prompt 2 of 2"),
        (pandas.DataFrame({"prompt": TEXTS}), "a prompt is a string"),
        (set(TEXTS), "a prompt is a string"),
        (b"abc", "a prompt is a string"),
    ],
)
def test_what_is_no_prompt_is_refused(demo, prompts, cause):
    with pytest.raises(ParameterError, match=cause):
        demo.generate(prompts)


def test_a_script_changes_the_default_settings():
    options = {"device": "cpu", "dtype": "float", "trust_remote_code": True, "enable_prefix_caching": False, "seed": 3}
    llm = LLM(**options, override_generation_config={"top_k": 5})
    same = EngineArgs(
        device="cpu", dtype=torch.float32, enable_prefix_caching=False, seed=3, override_generation_config={"top_k": 5}
    )
    assert llm.engine.config == same == EngineArgs(**asdict(same))
    params = llm.get_default_sampling_params()
    assert params.top_k == 5 and texts(llm.generate(TEXTS, params)) == ANSWERS
    params.max_tokens, params.logprobs = 2, 0
    for name, value in (("top_p", 2), ("max_token", 1)):
        with pytest.raises(ParameterError, match=name):
            setattr(params, name, value)
    answer = llm.generate(TEXTS[1], params)[0].outputs[0]
    assert len(answer.token_ids) == 2 and llm.get_default_sampling_params().max_tokens is None
    assert answer.cumulative_logprob == sum(entry.logprob for (entry,) in map(dict.values, answer.logprobs)) < 0


def test_using_the_tokenizer_leaves_the_engines_prompts_whole(demo):
    whole = demo.generate(TEXTS[1])[0].prompt_token_ids
    assert demo.get_tokenizer().encode(TEXTS[1]) == whole
    assert len(demo.get_tokenizer().encode(TEXTS[1], truncation=True, max_length=2)) == 2
    assert demo.generate(TEXTS[1])[0].prompt_token_ids == whole


def test_the_tokenizer_and_the_template_can_come_from_elsewhere(tmp_path):
    bare = shutil.copytree(SDAR, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    (file := tmp_path / "chat.jinja").write_text(TEMPLATE, "utf-8-sig")
    llm, turn = tiny_llm(bare, tokenizer=SDAR, chat_template=file), [{"role": "user", "content": "hi"}]
    (output,) = llm.chat(turn, SamplingParams(max_tokens=8, seed=1))
    assert output.prompt == "[hi]" == llm.get_tokenizer().apply_chat_template(turn, tokenize=False)
    assert texts([output]) == texts(tiny_llm().chat(turn, SamplingParams(max_tokens=8, seed=1), chat_template=TEMPLATE))
    with pytest.raises(ModelError, match="bare has no tokenizer"):
        tiny_llm(tokenizer=bare)
    for template, cause in (
        (tmp_path / "absent.jinja", "nor a file"),
        (SDAR / "generation_config.json", "holds no Jinja"),
        ("{% if %}", "not valid Jinja"),
    ):
        with pytest.raises(ParameterError, match=cause):
            tiny_llm(chat_template=template)


def test_trust_remote_code_runs_no_code(tmp_path):
    classes = {"AutoConfig": "remote.Config", "AutoModel": "remote.Model", "AutoTokenizer": ["remote.Tok", None]}
    folder = edited_copy(DATA / "sdar", tmp_path / "model", {"auto_map": classes})
    (folder / "remote.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert tiny_llm(folder, trust_remote_code=True).generate("a", HOT)[0].finished
    assert not (tmp_path / "ran").exists()


def test_an_engines_seed_repeats_a_run_in_any_order_and_its_requests_differ():
    prompts = ["a", "a", "b", "a"]
    llm = tiny_llm(seed=5)
    first, later = token_ids(llm.generate(prompts, HOT)), token_ids(llm.generate(prompts, HOT))
    other = token_ids(tiny_llm(seed=6).generate(prompts, HOT))
    assert len(set(map(str, first + later + other))) == 12
    reordered = token_ids(tiny_llm(seed=5).generate(["b", "c", "a", "a", "a"], HOT))
    assert [reordered[i] for i in (2, 3, 0, 4)] == first
    own = SamplingParams(**HOT.given(), seed=1)
    assert token_ids(llm.generate(prompts, own)) == token_ids(tiny_llm().generate(prompts, own))

    async def at_once(online):
        async def last(prompt):
            return [output async for output in online.generate({"prompt": prompt}, HOT)][-1]

        return await asyncio.gather(*map(last, prompts))

    with AsyncLLM(**vars(llm.engine.config)) as online:
        assert token_ids(asyncio.run(at_once(online))) == first


def test_the_lists_of_the_settings_are_edited_in_place(demo):
    params = SamplingParams(temperature=0)
    assert params.stop == params.stop_token_ids == params.bad_words == [] and "7" not in params.stop
    stops = params.stop
    params.max_tokens = 16
    stops.append("7")
    assert texts(demo.generate(TEXTS[0], params)) == ["1 3"]
    params.stop += ["3"]
    assert params.stop == ["7", "3"] and texts(demo.generate(TEXTS[0], params)) == ["1"]
    params.stop.clear()
    params.stop_token_ids.extend(demo.prompts.encode("9", False))
    assert texts(demo.generate(TEXTS[0], params)) == ["1 3 7"]
    assert SamplingParams().stop == SamplingParams().stop_token_ids == []


@pytest.mark.parametrize(
    ("name", "start", "edit"),
    [
        ("stop", None, lambda stop: stop.append("")),
        ("stop", "a", lambda stop: stop.append(3)),
        ("stop_token_ids", None, lambda ids: ids.append("3")),
        ("bad_words", None, lambda words: words.append(" ")),
        ("allowed_token_ids", [5], lambda ids: ids.clear()),
        ("logit_bias", {}, lambda biases: biases.update({5: float("nan")})),
    ],
)
def test_an_edit_in_place_is_checked(demo, name, start, edit):
    params = SamplingParams(**{name: start})
    edit(getattr(params, name))
    with pytest.raises(ParameterError) as refusal:
        demo.generate(TEXTS[0], params)
    assert refusal.value.param == name


def test_an_edit_does_not_reach_a_request_that_has_started(demo):
    for params in (SamplingParams(), SamplingParams(stop=["x"])):
        stream = demo.stream(TEXTS[0], params)
        params.stop.append("3")
        assert texts([list(stream)[-1][1]]) == ANSWERS[:1]


def test_an_empty_list_turns_a_default_off_and_an_untouched_one_does_not():
    llm = LLM("demo", override_generation_config={"stop": ["7"]})
    untouched = SamplingParams()
    untouched.max_tokens = 16
    each = [untouched, untouched.clone(), pickle.loads(pickle.dumps(untouched)), replace(untouched, seed=0)]
    assert texts(llm.generate(TEXTS[:1] * 5, [*each, SamplingParams(stop=[])])) == ["1 3"] * 4 + ANSWERS[:1]


def test_outputs_hold_lists_that_a_script_may_edit(demo):
    (output,) = demo.generate(TEXTS[0], SamplingParams(logprobs=1))
    answer = output.outputs[0]
    assert {type(each) for each in (output.outputs, output.prompt_token_ids, answer.token_ids, answer.logprobs)} == {
        list
    }
    answer.token_ids.append(0)
    answer.text += "!"
    assert answer.token_ids[-1] == 0 and answer.text.endswith("9!")


def test_engine_arguments_take_assignments():
    arguments = EngineArgs(model="other")
    arguments.model, arguments.max_model_len, arguments.trust_remote_code = "demo", 64, True
    assert arguments == EngineArgs(model="demo", max_model_len=64)
    with pytest.raises(ParameterError, match="max_num_seqs"):
        arguments.max_num_seqs = 0
