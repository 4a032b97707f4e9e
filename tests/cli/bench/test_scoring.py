"""`unmask bench` scores a data set's answers, and says how sure it is."""

import json

import pytest

from unmask import LLM, SamplingParams
from unmask.cli.bench.scoring import Scorer, interval


@pytest.mark.parametrize(
    ("scorer", "answer", "right", "wrong"),
    [
        (Scorer(), "6.0", ["6", " 6.0\n", r"so \boxed{6}"], ["60", "it is 6"]),
        (Scorer(), "cafe\u0301", ["caf\u00e9"], ["cafe"]),
        (Scorer("number"), "3 * 6 = 18\n#### 18", ["It is $18.", "18.00", "20-18", "1,18"], ["-18", "18 or 2", "no"]),
        (Scorer("number"), -1234.5, ["-1,234.50 m", "\N{MINUS SIGN}1234.5", "-$1234.5"], ["1234.5", "-234.5"]),
        (Scorer("number"), 1e-05, [".00001"], ["1", "-5"]),
        (Scorer(extract=r"Answer: (\w)|\((\w)\)"), "B", ["Answer: A. No, Answer: B", "(B)"], ["B", "(B) (C)"]),
        (Scorer("number", r"#### (.*)"), "2 and 3\n#### 5", ["#### 5.0\nin 2 steps"], ["5"]),
    ],
)
def test_each_way_to_score(scorer, answer, right, wrong):
    assert list(filter(scorer.check_for({"Answer": answer}), right + wrong)) == right


@pytest.mark.parametrize(("right", "count"), [(81, 263), (15, 148), (0, 20), (1, 1)])
def test_the_interval_has_every_accuracy_that_a_score_test_would_accept(right, count):
    grid = (n / 10**4 for n in range(10**4 + 1))
    accepted = [p for p in grid if (right - count * p) ** 2 <= 1.96**2 * count * p * (1 - p)]
    assert interval([1] * right + [0] * (count - right)) == pytest.approx((accepted[0], accepted[-1]), abs=2e-4)


def test_shards_and_a_template_are_scored_by_a_users_function_row_by_row(bench, tmp_path):
    words = ["planet", "moon", "rocket"]
    (tmp_path / "a.csv").write_text("id,word,n\nx,planet,many\ny,moon,few\n")
    (tmp_path / "b.csv").write_text("id,word,n\nz,rocket,none\n")
    (tmp_path / "mine.py").write_text("def score(text, row): return (text == row['word'][::-1]) / len(row['n'])")
    flags = ("--input", tmp_path / "*.csv", "--template", "reverse {{ word }}", "--chat", "--no-row-params")
    flags += ("--score", f"{tmp_path}/mine.py:score", "--sweep", "steps=1,4", "--answers", tmp_path / "answers.jsonl")
    status, report, printed = bench(*flags)
    lines = list(map(json.loads, (written := (tmp_path / "answers.jsonl").read_text()).splitlines()))
    assert status == 0 and [(line["run"], line["id"]) for line in lines] == [(n, id) for n in (1, 2) for id in "xyz"]
    chats = [[{"role": "user", "content": f"reverse {word}"}] for word in words]
    texts = [output.outputs[0].text for output in LLM("demo").chat(chats, SamplingParams(steps=4))]
    scores = [(text == word[::-1]) / n for text, word, n in zip(texts, words, (4, 3, 4), strict=True)]
    assert [(*line["texts"], line["score"]) for line in lines[3:]] == list(zip(texts, scores, strict=True))
    low, high = (result := report["results"][1])["accuracy_interval"]
    assert 0 < low < result["accuracy"] == sum(scores) / 3 < high and f"{low:.1%} to {high:.1%}" in printed.out
    assert bench(*flags)[0] == 1 and (tmp_path / "answers.jsonl").read_text() == written


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--score", "numbr"), "exact, number or FILE.py:FUNCTION"),
        (("--score", "number"), "on line 2, the answer 'b' has no number"),
        (("--extract", "("), "not a regular expression"),
        (("--score", "operator:truediv"), "--score raised TypeError"),
        (("--score", "builtins:slice"), "must return a number from 0 to 1"),
    ],
)
def test_a_score_that_cannot_work_is_named(bench, tmp_path, flags, message):
    (tmp_path / "a.csv").write_text("prompt,answer\na,b\n")
    status, report, printed = bench("--input", tmp_path / "a.csv", "--max-tokens", 1, *flags)
    assert (status, report) == (1, None) and message in printed.err
