"""The chat ledger and boxed answers."""

import io

import pytest

from unmask import CompletionOutput
from unmask.cli.main import run
from unmask.engine.inputs.prompts import PromptBuilder
from unmask.engine.output.records import Thought
from unmask.reasoning import Ledger, boxed_answer


def ledger_after(thoughts_per_turn, **options):
    ledger = Ledger(**options)
    for number, thoughts in enumerate(thoughts_per_turn):
        answer = CompletionOutput(0, f"a{number}", [], "stop", [], thoughts=[Thought(8, text) for text in thoughts])
        ledger.record(f"q{number}", answer)
    return ledger


@pytest.mark.parametrize(
    ("keep_last", "expected"),
    [
        (0, ["Be brief.", "q0", "a0", "q1", "a1", "q2", "a2", "q3", "a3", "next"]),
        (1, ["Be brief.\nNotes: 1+1=2; 2*3=6; two lines", "next"]),
        (2, ["Be brief.\nNotes: 1+1=2; 2*3=6; two lines", "next"]),
        (3, ["Be brief.\nNotes: 1+1=2; 2*3=6", "q3", "a3", "next"]),
        (6, ["Be brief.\nNotes: 1+1=2; 2*3=6", "q2", "a2", "q3", "a3", "next"]),
    ],
)
def test_older_turns_become_one_line_of_notes(keep_last, expected):
    turns = [["1+1=2", "2*3=6"], [], ["1+1=2", "", "2*3=6"], ["two\nlines"]]
    messages = ledger_after(turns, system="Be brief.", keep_last=keep_last).messages("next")
    assert [message["content"] for message in messages] == expected
    assert [message["role"] for message in messages[:2]] == ["system", "user"]


def test_there_is_no_system_message_without_text_or_notes():
    assert ledger_after([[]], keep_last=1).messages("next") == [{"role": "user", "content": "next"}]


def test_the_chat_command_keeps_notes_and_a_refused_turn_leaves_no_trace(monkeypatch, capsys):
    sent, chat = [], PromptBuilder.chat
    monkeypatch.setattr(PromptBuilder, "chat", lambda self, messages: sent.append(messages) or chat(self, messages))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"3*4+1\n1+2\n" + b"1+" * 400 + b"\n9-2*2\n")))
    assert run(["chat", "--model", "demo-reasoning", "--device", "cpu", "--keep-last", "3"]) == 1
    out, err = capsys.readouterr()
    answers = out.splitlines()
    assert list(map(boxed_answer, answers)) == ["13", "3", "5"] and "The conversation is as it was" in err
    assert [message["content"] for message in sent[-1]] == ["Notes: 3*4=12; 12+1=13", "1+2", answers[1], "9-2*2"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"so \boxed{42}.", "42"),
        (r"\boxed{1} no, \boxed { \frac{1}{2} }", r"\frac{1}{2}"),
        (r"} \boxed{\{1, 2\}} and \boxed{unfinished", r"\{1, 2\}"),
        ("no {box}", None),
    ],
)
def test_the_last_complete_box_is_the_answer(text, expected):
    assert boxed_answer(text) == expected
