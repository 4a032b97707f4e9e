"""An answer depends only on its own request, and a grammar's time and memory are its own caller's to bear."""

import gc
import threading
import weakref
from types import SimpleNamespace

import pytest

from tests.sampler.grammar.support import FAMILIES, encode
from tests.sampler.grammar.test_properties import random_requests
from tests.support import SDAR, drain
from unmask import AsyncLLM, SamplingParams, StructuredOutputsParams
from unmask.sampler.grammar import compiler, matcher, trial, turns
from unmask.sampler.grammar.meter import Meter

WORDS = {"type": "string", "maxLength": 1000, "pattern": r"^\S+(\s+\S+){0,99}$"}


def results(outputs):
    return [(answer.token_ids, answer.finish_reason, answer.forwards) for each in outputs for answer in each.outputs]


@pytest.mark.parametrize("is_guided", [True, False])
def test_answers_are_the_same_however_often_their_lexer_fills_up(llm_of, monkeypatch, is_guided):
    """A free answer that stays valid makes no mask, and llguidance reports a full lexer only with a mask."""
    llm, lexers = llm_of("autoregressive"), []
    bias = {encode(llm, letter)[0]: 100.0 for letter in ("a " if is_guided else "ab")}
    form = {"json": WORDS} if is_guided else {"regex": "[ab]*a[ab]{14}"}
    params = SamplingParams(
        structured_outputs=form,
        n=16,
        max_tokens=60,
        temperature=5.0,
        seed=0,
        extra_args={"bias": bias},
    )
    expected = results(llm.generate([[1]], params))
    assert {reason for _, reason, _ in expected} <= {"stop", "length"}

    new_matcher = matcher.new_matcher
    monkeypatch.setattr(matcher, "LEXER_SIZES", (350, 400))
    monkeypatch.setattr(matcher, "new_matcher", lambda *args: lexers.append(args) or new_matcher(*args))
    llm.engine.input_processor.grammars._cache.clear()
    assert results(llm.generate([[1]], params)) == expected
    assert len(lexers) > 2
    llm.engine.input_processor.grammars._cache.clear()


def test_a_grammar_that_is_slow_to_compile_is_never_compiled_between_steps(llm_of, monkeypatch):
    engine, new_matcher, threads = llm_of("sdar").engine, matcher.new_matcher, []
    monkeypatch.setattr(matcher, "LEXER_SIZES", (400,))
    monkeypatch.setattr(compiler, "SMALL_SECONDS", 0)
    form = {"regex": "[g-p]*[g-k][g-p]{14}!"}
    params = SamplingParams(structured_outputs=form, n=16, max_tokens=40, temperature=50.0, seed=0)
    engine.add(engine.input_processor.prepare([1], params, "many"))
    monkeypatch.setattr(
        matcher, "new_matcher", lambda *args: threads.append(threading.get_ident()) or new_matcher(*args)
    )
    assert not any(answer.error for answer in drain(engine)["many"].outputs)
    assert len(threads) > 1 and threading.get_ident() not in threads


def test_an_async_llm_has_indexed_its_vocabulary_before_any_request_runs(monkeypatch):
    with AsyncLLM(SDAR, device="cpu", max_model_len=64) as llm:
        monkeypatch.delattr(compiler, "Vocabulary")
        assert llm.engine.input_processor.grammars.compile(StructuredOutputsParams(regex="a"))


def test_an_answer_that_no_lexer_can_hold_fails_alone(llm_of, monkeypatch):
    monkeypatch.setattr(matcher, "LEXER_SIZES", (100, 200))
    form = {"regex": "[ab]{150}[cd]{150}"}
    params = [SamplingParams(structured_outputs=form, max_tokens=length, seed=0) for length in (300, 160)]
    long, short = (output.outputs[0] for output in llm_of("sdar").generate([[1]] * 2, params))
    assert "its grammar is too large" in long.error
    assert (short.finish_reason, len(short.text)) == ("length", 160)


def test_an_ended_answer_keeps_no_full_lexer_alive(llm_of, monkeypatch):
    monkeypatch.setattr(matcher, "LEXER_SIZES", (100, 200))
    monkeypatch.setattr(compiler, "SMALL_SECONDS", 10)
    engine, form = llm_of("sdar").engine, StructuredOutputsParams(regex="[ef]{180}")
    first = weakref.ref(engine.input_processor.grammars.compile(form).lexer)
    params = [SamplingParams(structured_outputs=form, max_tokens=length, seed=0) for length in (4, 150)]
    kept = [engine.input_processor.prepare([1], own) for own in params]
    for parent in kept:
        engine.add(parent)
    drain(engine)
    assert first() is None


def test_a_call_that_takes_too_long_ends_its_answer(llm_of, monkeypatch):
    monkeypatch.setattr(matcher, "MAX_SECONDS", -1)
    params = [SamplingParams(structured_outputs=form, max_tokens=4) for form in ({"regex": "[a-z]+"}, None)]
    held, free = (output.outputs[0] for output in llm_of("sdar").generate([[1]] * 2, params))
    assert "its grammar is too costly" in held.error and not free.error


@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_that_sits_steps_out_is_the_same(llm_of, monkeypatch, family):
    llm, calls = llm_of(family), []
    prompts, params = random_requests(llm, family, 6, max_tokens=24)
    expected = results(llm.generate(prompts, params))

    def every_other(self, answers, is_alone):
        calls.append(None)
        return [constraint for _, constraint in answers[len(calls) % 3 :: 2]]

    monkeypatch.setattr(turns.Turns, "choose", every_other)
    monkeypatch.setattr(llm.engine, "overlap", True)
    llm.engine.reset_prefix_cache()
    for number, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
        llm.engine.add(llm.engine.input_processor.prepare(prompt, own, str(number)))
    finished = drain(llm.engine)
    assert results(finished[str(number)] for number in range(6)) == expected


def simulate(monkeypatch, costs, steps):
    """How often each caller's answers run, and how long each step takes, if their grammars take these seconds."""
    clock, chooser, ran, seconds = [0.0], turns.Turns(), dict.fromkeys(costs, 0), []
    monkeypatch.setattr(turns, "perf_counter", lambda: clock[0])
    answers = [
        (caller, SimpleNamespace(meter=Meter(cost, cost), step_seconds=0.0, cost=cost, caller=caller))
        for caller, own in costs.items()
        for cost in own
    ]
    for _ in range(steps):
        chosen = chooser.choose(answers, len(costs) == 1)
        for answer in chosen:
            answer.meter = Meter(answer.cost, answer.cost)
            ran[answer.caller] += 1
        seconds.append(0.001 + sum(answer.cost for answer in chosen))
        clock[0] += seconds[-1]
    return ran, seconds


@pytest.mark.parametrize("cost", [0.002, 0.01, 0.2])
def test_a_costly_caller_gets_a_share_of_the_time_however_many_answers_it_has(monkeypatch, cost):
    ran, seconds = simulate(monkeypatch, {"costly": [cost] * 128, "cheap": [1e-4]}, 2000)
    assert ran["cheap"] >= 1000 and ran["costly"] * cost >= 500 * turns.LEAST_SECONDS / 2
    assert max(sum(seconds[step : step + 16]) for step in range(1, 2000)) <= 16 * 1.1 * turns.LEAST_SECONDS + 2 * cost


def test_ordinary_grammars_never_wait(monkeypatch):
    assert simulate(monkeypatch, {caller: [1e-4] for caller in range(128)}, 20)[0] == dict.fromkeys(range(128), 20)
    assert simulate(monkeypatch, {"alone": [3e-4] * 256}, 20)[0] == {"alone": 20 * 256}


def test_the_cache_drops_its_oldest_grammars_to_stay_within_its_bytes(llm_of, monkeypatch):
    monkeypatch.setattr(compiler, "CACHE_BYTES", 2**25)
    grammars = llm_of("sdar").engine.input_processor.grammars
    forms = [StructuredOutputsParams(regex=f"[a-z]{{{count}}}") for count in range(1, 12)]
    compiled = [weakref.ref(grammars.compile(form)) for form in forms]
    gc.collect()
    assert grammars.cached_bytes() <= 2**25 and not compiled[0]() and compiled[-1]() is grammars.compile(forms[-1])


def test_one_process_tries_one_grammar_after_another(llm_of, monkeypatch):
    grammars, started, new_worker = llm_of("sdar").engine.input_processor.grammars, [], trial._new_worker
    monkeypatch.setattr(trial, "_new_worker", lambda: started.append(None) or new_worker())
    for number in range(20):
        grammars.compile(StructuredOutputsParams(json={"const": number, "description": "long " * 600}))
    assert len(started) <= 2
