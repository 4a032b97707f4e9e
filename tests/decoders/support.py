"""Runs requests under the conditions that must not change their answers."""

from itertools import count

from tests.support import drain
from unmask import SamplingParams


def run(llm, requests, overlap=False, preempt_every=0):
    """The last output of each (prompt, settings). Before every so many forwards, the newer half is preempted."""
    engine, scheduler, calls = llm.engine, llm.engine.scheduler, count(1)
    schedule = scheduler.schedule

    def disturbed():
        if preempt_every and next(calls) % preempt_every == 0:
            for _ in range(len(scheduler.running) // 2 + bool(scheduler.running)):
                scheduler.preempt(next(reversed(scheduler.running.values())))
        return schedule()

    parents = [engine.input_processor.prepare(prompt, SamplingParams(**settings)) for prompt, settings in requests]
    engine.overlap, scheduler.schedule = overlap, disturbed
    try:
        for parent in parents:
            engine.add(parent)
        finished = drain(engine)
    finally:
        engine.overlap, scheduler.schedule = False, schedule
    assert not (scheduler.running or scheduler.waiting or engine.stats().held_pages)
    return [finished[parent.id] for parent in parents]


def requests_of(cases, **settings):
    return [(case["prompt_token_ids"], case["params"] | settings) for case in cases]


def answer(llm, prompt, **settings):
    return run(llm, [(prompt, settings)])[0].outputs[0]
