"""Gaps are filled to their marked lengths, and the given text comes back as it was."""

import re

import pytest

from tests.families.support import llm_of
from tests.support import DATA
from unmask import ParameterError, SamplingParams
from unmask.cli.main import run
from unmask.engine.inputs.infill import GappedText


def test_the_given_text_is_kept_to_the_character():
    pieces = ["  Cafe\u0301 \t", "\r\n<b>{x}</b>  ", " \N{SNOWMAN} \\1 "]
    params = SamplingParams(n=2, temperature=1, seed=0)
    (output,) = llm_of("llada").infill(f"{pieces[0]}<gap:2>{pieces[1]}<gap:3>{pieces[2]}", params)
    for answer in output.outputs:
        assert len(answer.token_ids) == 5
        assert answer.text == pieces[0] + answer.fills[0] + pieces[1] + answer.fills[1] + pieces[2]


def test_markers_are_spelled_in_three_ways_and_merge_when_they_touch():
    parsed = GappedText.parse("<gap>a<gap: 2 >[MASK]<gap>b [MASK]", "[MASK]")
    assert (parsed.pieces, parsed.lengths) == (["", "a", "b ", ""], [1, 4, 1])


def test_a_text_may_be_all_gap_and_fill_the_context():
    (output,) = llm_of("llada").infill("<gap:256>", SamplingParams(steps=1))
    assert len(output.outputs[0].token_ids) == 256


@pytest.mark.parametrize("family", ["sdar", "llada2", "a2d_bd3lm", "fast_dllm_v2"])
def test_a_model_that_cannot_see_past_a_gap_refuses(family):
    with pytest.raises(ParameterError, match="does not see past a gap"):
        llm_of(family).infill("a <gap> b")


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("no gap", {}, "has no gap"),
        ("a <gap:0>", {}, "'<gap:0>' needs a length"),
        ("a <gap:-1>", {}, "'<gap:-1>' needs a length"),
        ("a <gap:two>", {}, "'<gap:two>' needs a length"),
        ("a <gap:99999999999999>", {}, "maximum context length"),
        ("a <gap:256>", {}, "maximum context length"),
        ("<gap> a", {}, "a gap cannot be first"),
        ([[1, 2]], {}, "is a string"),
        ("a <gap>", {"max_tokens": 4}, "max_tokens cannot be honoured"),
        ("a <gap>", {"stop": ["."]}, "stop cannot be honoured"),
    ],
)
def test_bad_input_is_refused_with_its_cause(text, settings, message):
    with pytest.raises(ParameterError, match=re.escape(message)):
        llm_of("dream").infill(text, SamplingParams(**settings))


def test_the_command_line_prints_each_whole_text(capsys):
    texts = ["the <gap:2> sat", "on <gap> mat"]
    assert run(["generate", "--model", str(DATA / "llada"), "--num-pages", "8", "--infill", *texts]) == 0
    assert capsys.readouterr().out == "".join(f"{output.outputs[0].text}\n" for output in llm_of("llada").infill(texts))
