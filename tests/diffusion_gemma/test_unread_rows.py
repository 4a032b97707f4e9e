"""A prompt's rows skip the work that only the canvas needs, and no result changes by a bit."""

from tests.diffusion_gemma.tiny import CANVAS
from tests.engine.test_unread_rows import PLAIN, assert_same_with_every_row, results
from unmask.models.families.diffusion_gemma.text import SelfConditioning


def test_tokens_and_log_probabilities_are_the_same(monkeypatch, llm):
    settings = [PLAIN | {"max_tokens": CANVAS + 2, "steps": 3}] * 2
    counts = assert_same_with_every_row(monkeypatch, lambda: results(llm, settings, preempt_every=4))
    assert counts[0] == (2 * CANVAS, 67 + 76 + 2 * CANVAS)


def test_self_conditioning_gets_only_the_canvas(monkeypatch, llm):
    rows, call = [], SelfConditioning.__call__
    monkeypatch.setattr(SelfConditioning, "__call__", lambda self, x, y: rows.append(len(x)) or call(self, x, y))
    results(llm, [PLAIN | {"max_tokens": CANVAS, "steps": 2}])
    assert rows == [CANVAS, CANVAS]
