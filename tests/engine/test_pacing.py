"""Many streams are reported in rounds. The clock is the tests' own."""

from collections import defaultdict

import pytest

from tests.support import tiny_llm
from unmask import SamplingParams
from unmask.engine import pacing

PROMPTS = [[5, 6, 7, 8], [9, 10, 11, 12], [13, 14, 15, 16]]
SETTINGS = {"max_tokens": 32, "block_size": 4, "commit": "static", "steps": 1, "ignore_eos": True, "seed": 0}
EVERY_STEP = list(range(4, 33, 4))


def streamed(monkeypatch, prompts, seconds_per_step, seconds_per_stream, report="text", **settings):
    """For each prompt, the length of its answer in each output. The last output must be the unstreamed one."""
    llm, params = tiny_llm(), SamplingParams(**SETTINGS, **settings)
    llm.engine.pacer.seconds_per_stream = seconds_per_stream
    monkeypatch.setattr(pacing, "monotonic", lambda: llm.engine.stats().forwards * seconds_per_step)
    answers = defaultdict(list)
    for number, output in llm.stream(prompts, params, report):
        answers[number].append(output.outputs[0])
    assert [each[-1] for each in answers.values()] == [output.outputs[0] for output in llm.generate(prompts, params)]
    return [[len(answer.token_ids) for answer in each] for each in answers.values()]


def test_only_the_first_tokens_and_the_end_are_reported_between_rounds(monkeypatch):
    assert streamed(monkeypatch, PROMPTS, 1 / 64, 3 / 128) == [[4, 12, 24, 32]] * 3


def test_rounds_are_at_most_a_quarter_of_a_second_apart(monkeypatch):
    assert streamed(monkeypatch, PROMPTS, 1 / 8, 100) == [[4, 8, 16, 24, 32]] * 3


@pytest.mark.parametrize(
    ("prompts", "settings"), [(PROMPTS[:1], {}), (PROMPTS, {"report": "drafts"}), (PROMPTS, {"stop": ["never said"]})]
)
def test_a_lone_stream_drafts_and_answers_with_stop_strings_never_wait(monkeypatch, prompts, settings):
    assert streamed(monkeypatch, prompts, 0, 100, **settings) == [EVERY_STEP] * len(prompts)


def test_an_abort_returns_the_tokens_that_were_held(monkeypatch):
    engine = tiny_llm().engine
    engine.pacer.seconds_per_stream = 100
    monkeypatch.setattr(pacing, "monotonic", lambda: 0)
    for name, prompt in zip("abc", PROMPTS, strict=True):
        engine.add(engine.input_processor.prepare(prompt, SamplingParams(**SETTINGS), name, "text"))
    assert [len(engine.step()) for _ in range(3)] == [3, 0, 0]
    assert len(engine.abort("a").outputs[0].token_ids) == 12
    monkeypatch.setattr(pacing, "monotonic", lambda: 1)
    assert [output.request_id for output in engine.step()] == ["b", "c"]
