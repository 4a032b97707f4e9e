"""A decoder can name a window of its own and reuse KV that no other request may take."""

import pytest

from tests.support import DATA, assert_same_tokens, drain, load_cases, tiny_llm
from unmask import SamplingParams
from unmask.decoders import bidirectional
from unmask.decoders.plan import Plan

CASES = [case for case in load_cases("llada") if case["params"].get("block_size")]


class TwoPassDecoder(bidirectional.BidirectionalDecoder):
    """Runs the whole sequence only for its KV, and then takes the step from the open block's rows alone.

    No token changes between the two, so it has to give the plain decoder's answer.
    """

    def plan_next(self):
        super().plan_next()
        whole, positions = Plan(self.tokens, self.layout, 0, 0, reusable=len(self.tokens)), self.open[0].positions
        window = {"window_start": positions[0], "window_end": positions[-1] + 1}
        self.plan = whole._replace(blocks=self.open[:1])
        self._second_pass = self.plan._replace(**window, if_preempted=whole)

    def advance(self, step, first):
        if self.plan is self._second_pass:
            super().advance(step, first)
        else:
            self.plan = self._second_pass


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("preempting", [False, True])
def test_a_window_sees_the_reused_kv_on_both_of_its_sides(monkeypatch, backend, preempting):
    monkeypatch.setattr(bidirectional, "BidirectionalDecoder", TwoPassDecoder)
    engine = tiny_llm(DATA / "llada", backend=backend, page_size=4).engine
    parents = [engine.input_processor.prepare(c["prompt_token_ids"], SamplingParams(**c["params"])) for c in CASES]
    for parent in parents:
        engine.add(parent)
    schedule, inner = engine.scheduler.schedule, []

    def watched():
        if preempting and engine.stats().forwards % 4 == 3 and engine.scheduler.running:
            engine.scheduler.preempt(next(reversed(engine.scheduler.running.values())))
        scheduled = schedule()
        inner.extend(rows for rows in scheduled if 0 < rows.start < rows.end < len(rows.request.plan.tokens))
        return scheduled

    engine.scheduler.schedule = watched
    finished = drain(engine)
    assert_same_tokens(CASES, [finished[parent.id] for parent in parents])
    assert inner and bool(engine.stats().preemptions) == preempting
    assert not engine.pool.index and not engine.stats().cached_prompt_tokens
