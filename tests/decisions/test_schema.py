"""A faulty decision request is refused, by the name of its question where it has one."""

import pytest

from tests.decisions.support import QUESTIONS, REQUEST, choices
from tests.support import tiny_llm
from unmask import ContextLengthError, ParameterError
from unmask.decisions import DecisionRequest, decide
from unmask.decisions.decide import answer_for

NOUL = QUESTIONS["refund"]


@pytest.mark.parametrize(
    ("key", "question", "cause"),
    [
        *[(key, NOUL, "no colon or newline") for key in ("", " ", "a:b", "a\nb", "a\n", 3)],
        ("q", "yes?", "must be an object"),
        ("q", {"type": "box"}, "type must be"),
        ("q", {"type": ["noul"]}, "type must be"),
        ("q", {"instructions": "?"}, "type must be"),
        *[("q", {"type": kind}, f"{kind} is not offered") for kind in ("span", "spans")],
        *[("q", NOUL | {name: "x"}, f"{name} is not offered") for name in ("depends_on", "ask_if")],
        ("q", NOUL | {"criterion": {}}, "no field 'criterion'"),
        ("q", NOUL | {"criteria": {"maybe": "x"}}, "only describe 'true' and 'false'"),
        ("q", {"type": "choice", "criteria": ["a", "b"]}, "must map names"),
        ("q", {"type": "choice", "criteria": {"a": None}}, "from 2 to 26 alternatives, and has 1"),
        ("q", {"type": "score", "criteria": ["a"] * 27}, "from 2 to 26 alternatives, and has 27"),
        *[("q", {"type": "choice", "criteria": {name: "", "b": ""}}, "each name must be text") for name in ("", 1)],
        ("q", {"type": "choice"}, "must map names"),
        ("q", NOUL | {1: "x"}, "no field 1"),
        ("q", {"type": "score", "criteria": "ab"}, "must list the levels"),
        ("q", {"type": "score", "criteria": [float("nan"), 1]}, "must be text or JSON"),
        ("q", NOUL | {"instructions": {1, 2}}, "must be text or JSON"),
        ("q", {"type": "choice", "criteria": {"\ud83d": None, "b": None}}, "not valid Unicode"),
        ("q" * 130, NOUL, "does not fit"),
    ],
)
def test_a_faulty_question(llm, key, question, cause):
    with pytest.raises(ParameterError, match=cause) as caught:
        llm.decide("s", {"fine": NOUL, key: question})
    assert caught.value.param == f"questions.{key}" and repr(str(key)) in str(caught.value)
    assert not llm.engine.has_work


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("state", value) for value in (None, "", " \n", {1, 2})],
        *[("questions", value) for value in (None, {}, [NOUL], choices(65))],
        *[
            ("images", value)
            for value in ("data:,", ["data:,"] * 9, ["data:image/png;base64,AAAA"], ["/etc/hostname"], [3])
        ],
        ("thinking", "on"),
        ("seed", 1.5),
        ("preset", "best"),
        ("temperature", 0),
    ],
)
def test_a_faulty_field(llm, name, value):
    with pytest.raises(ParameterError) as caught:
        next(decide(llm.inputs, DecisionRequest.parse(REQUEST | {name: value})))
    assert caught.value.param == name


def test_what_a_model_cannot_do():
    llm = tiny_llm(max_model_len=400)
    for fields, cause in [
        (
            {"questions": choices(12, "a") | {"q": NOUL} | choices(3, "b") | {"r": NOUL}},
            r"question 'q': its labels \(yes, no\) do not fit one slot",
        ),
        ({"thinking": "always"}, "does not think that way"),
        ({"images": ["data:,"]}, "takes only text"),
    ]:
        with pytest.raises(ParameterError, match=cause):
            llm.decide(**{"state": "s", "questions": choices(1)} | fields)
    with pytest.raises(ContextLengthError):
        llm.decide("#" * 300, choices(1))


def test_automatic_thinking_on_a_model_that_cannot_think_is_a_plain_read():
    auto, off = tiny_llm(max_model_len=400).decide_many(
        [{"state": "s", "questions": choices(1), "thinking": mode} for mode in ("auto", "off")]
    )
    assert auto["answers"] == off["answers"] and not auto["diagnostics"]["adaptive_think"]


def test_the_largest_schema_is_refused_after_little_tokenizing(monkeypatch):
    llm, lengths = tiny_llm(), []
    encode = llm.engine.tokenizer.encode
    monkeypatch.setattr(
        llm.engine.tokenizer, "encode", lambda text, *a, **k: lengths.append(len(text)) or encode(text, *a, **k)
    )
    with pytest.raises(ContextLengthError) as caught:
        llm.decide("s", {f"{n:0256}": {"type": "score", "criteria": list(range(26))} for n in range(64)})
    assert caught.value.param == "state" and sum(lengths) < 30 * 64 * 256


def test_more_than_nine_levels_take_letters():
    (question,) = DecisionRequest.parse(
        {"state": 0, "questions": {"q": {"type": "score", "criteria": list(range(10))}}}
    ).questions
    assert "".join(alternative.label for alternative in question.alternatives) == "ABCDEFGHIJ"


@pytest.mark.parametrize(
    ("raw", "moved"), [(0.2, 0.2), (0.21, 0.199), (0.49, 0.199), (0.5, 0.801), (0.79, 0.801), (0.8, 0.8)]
)
def test_the_preset_moves_a_yes_away_from_the_middle(raw, moved):
    (question,) = DecisionRequest.parse({"state": "s", "questions": {"q": NOUL}}).questions
    assert answer_for(question, [raw, 1 - raw], calibrated=True) == {"type": "noul", "noul": moved}
