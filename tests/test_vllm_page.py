"""The table and the examples of "Coming from vLLM" are true."""

import inspect
import re
import shlex
from pathlib import Path

import pytest

from scripts.options_tables import FOREIGN
from tests.cli.support import serve_options
from unmask import LLM, EngineConfig, ParameterError, SamplingParams
from unmask.config.options import construct, flag_of, options_of
from unmask.engine.inputs.messages import for_template

PAGE = (Path(__file__).parents[1] / "docs" / "vllm.md").read_text()
TURN = [{"role": "user", "content": "sort 2 1"}]
WORKING = {
    of: [name.replace("-", "_") for name in re.findall("`(?:--)?(.*?)`", names)]
    for of, names in re.findall(r"^\| `(\w+)` \| (`.*) \|$", PAGE, re.M)
}


def marked(of, status):
    if status == "works":
        return set(WORKING[of])
    return {name for name, argument in FOREIGN[of].items() if argument.ignored == (status == "ignored")}


@pytest.mark.parametrize(("of", "cls"), [("LLM", EngineConfig), ("SamplingParams", SamplingParams)])
def test_the_python_arguments_do_as_marked(of, cls):
    assert marked(of, "works") <= {spec.name for spec in options_of(cls)}
    assert cls(**dict.fromkeys(marked(of, "ignored"), 7), **dict.fromkeys(marked(of, "refused"))) == cls()
    for name in marked(of, "refused"):
        with pytest.raises(ParameterError, match=f"^{name} cannot be honoured"):
            cls(**{name: 7})


def test_a_calls_arguments_do_as_marked():
    llm = LLM(device="cpu")
    assert marked("chat", "works") <= inspect.signature(llm.chat).parameters.keys()
    assert llm.chat(TURN, **dict.fromkeys(marked("chat", "refused")))[0].outputs[0].text == "1 2"
    with pytest.raises(ParameterError, match=r"^lora_request cannot be honoured: give LLM an `adapter`"):
        llm.chat(TURN, lora_request=7)


def test_the_flags_do_as_marked(tmp_path, capsys):
    def config(name):
        (file := tmp_path / "serve.yaml").write_text(f"{name}: 7")
        return "--config", file

    plain = serve_options()
    values = {"host": ["::1"], "allowed_origins": ["*"], "config": [config("port")[1]]}
    for name in marked("serve", "works"):
        value = [] if name.startswith(("enable", "trust")) else values.get(name, [7])
        assert serve_options(flag_of(name), *value) not in (None, plain), name
    ignored = [f"{flag_of(name)}=7" for of in ("LLM", "serve") for name in marked(of, "ignored")]
    ignored.remove("--served-model-name=7")  # the server's own
    assert serve_options(*ignored) == plain
    assert serve_options(*config("lora_modules")) is None
    assert "--lora-modules cannot be honoured: use --adapter" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cls", "name", "hint"),
    [
        (EngineConfig, "buffer_size", "max_open_blocks"),
        (SamplingParams, "buffer_size", "max_open_blocks"),
        (EngineConfig, "temperature", "override_generation_config"),
        (EngineConfig, "decode_context_parallel_size", "no option '[^;]*$"),
    ],
)
def test_a_name_that_only_looks_like_one_of_ours_is_not_sent_there(cls, name, hint):
    with pytest.raises(ParameterError, match=hint):
        construct(cls, {name: 2})


def test_the_examples_run(capsys):
    example = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
    exec(example, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*  # (.*)", example)
    options = serve_options(*shlex.split(re.search("^unmask serve (.*)", PAGE, re.M)[1]))
    llm = LLM(**{spec.name: options[spec.name] for spec in options_of(EngineConfig)})
    assert llm.engine.input_processor.resolve(None).threshold == 0.8


def test_settings_clone_and_answers_say_that_they_have_finished():
    params = SamplingParams(max_tokens=2)
    longer = params.clone()
    longer.max_tokens = 8
    llm = LLM("demo")
    answers = [output.outputs[0] for _, output in llm.stream("reverse planet", longer, "drafts")]
    assert params.max_tokens == 2 and [answer.finished() for answer in answers[-2:]] == [False, True]


def test_offline_chats_take_the_turns_that_the_server_does():
    prompts = LLM("demo").prompts
    openai = [{"role": "developer", "content": "a"}, *TURN, {"role": "assistant", "content": None, "refusal": "no"}]
    plain = [{"role": "system", "content": "a"}, *TURN, {"role": "assistant", "content": ""}]
    assert for_template(openai[0], None) == plain[0]
    assert prompts.chat(openai + TURN).token_ids == prompts.chat(plain + TURN).token_ids
