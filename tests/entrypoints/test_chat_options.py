"""A chat's own template and ending, and stops that stay in the text."""

import pytest
from transformers import AutoTokenizer

from tests.support import SDAR, tiny_llm
from unmask import ParameterError, SamplingParams

TURNS = [{"role": "user", "content": "one two"}, {"role": "assistant", "content": "three"}]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
ONE = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
def llm():
    return tiny_llm()


@pytest.mark.parametrize("template", [None, TEMPLATE])
@pytest.mark.parametrize(("opens", "continues"), [(True, False), (False, False), (False, True)])
def test_a_chat_is_rendered_as_transformers_renders_it(llm, template, opens, continues):
    options = {"chat_template": template, "add_generation_prompt": opens, "continue_final_message": continues}
    expected = AutoTokenizer.from_pretrained(SDAR).apply_chat_template(TURNS, tokenize=False, **options)
    assert llm.chat(messages=TURNS, sampling_params=ONE, **options)[0].prompt == expected
    assert llm.prompts.chat(TURNS, **options).text == expected
    assert expected.endswith("three") == continues


def test_a_calls_template_decides_its_turns_end_and_tools_and_leaves_the_model_its_own(llm):
    before = llm.chat(conversations=TURNS, sampling_params=ONE)[0].prompt
    assert llm.prompts.chat(TURNS).turn_end_ids
    assert not llm.prompts.chat(TURNS, chat_template=TEMPLATE.replace("{{ eos_token }}", "\n")).turn_end_ids
    assert llm.prompts.with_template(TEMPLATE + "{{ tools }}").shows_tools
    assert not llm.prompts.with_template(TEMPLATE).shows_tools
    assert llm.chat(TURNS, ONE)[0].prompt == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"continue_final_message": True}, "needs add_generation_prompt to be false"),
        ({"chat_template": "template.jinja"}, "the text of a Jinja template"),
        ({"chat_template": 5}, "the text of a Jinja template"),
        ({"chat_template": "{% for %}"}, "not valid Jinja at line 1"),
        ({"chat_template": "{{ 1 // 0 }}"}, "by zero"),
        ({"chat_template": "{{ messages.__class__.__name__ }}"}, "unsafe"),
        ({"chat_template": "{{ messages.append(1) }}"}, "unsafe"),
    ],
)
def test_a_bad_template_or_ending_is_refused(llm, options, cause):
    with pytest.raises(ParameterError, match=cause):
        llm.chat(TURNS, **options)


@pytest.mark.parametrize("report", ["final", "text"])
def test_a_stop_can_stay_in_the_text(demo, report):
    def text(**settings):
        params = SamplingParams(**settings, include_stop_str_in_output=True)
        texts = [output.outputs[0].text for _, output in demo.stream(["reverse planet"], params, report)]
        assert all(map(texts[-1].startswith, texts))
        return texts[-1]

    whole = demo.generate("reverse planet")[0].outputs[0]
    decode, cut = demo.prompts.tokenizer.decode, whole.text.index("na") + 2
    assert text() == whole.text
    assert text(stop="na") == whole.text[:cut] != whole.text
    assert text(stop_token_ids=whole.token_ids[3]) == decode(whole.token_ids[:4])
    assert text(skip_special_tokens=False) == decode(whole.token_ids, False)
