"""Each tab, in headless Chromium."""

import json
import re

import pytest
from PIL import Image

from tests.playground.support import MARKUP, PATIENCE, answer_question, exported, field, press, radio, send, tab, unfold
from unmask import LLM

pytestmark = pytest.mark.slow

pytest.importorskip("gradio", reason="the playground extra is not installed")
expect = pytest.importorskip("playwright.sync_api", reason="driving the page needs the playwright package").expect


def test_solve_shows_masks_then_thoughts_figures_and_an_export(page):
    solve = tab(page, "Solve", delay=0.1)
    page.evaluate("""() => new MutationObserver(() => {
        (window.masks ||= new Set()).add(document.querySelectorAll('.running .mask').length)
        window.sawMasks ||= !!document.querySelector('.running .thought.open .mask')
    }).observe(document.body, {subtree: true, childList: true, attributes: true})""")
    press(solve, "Solve")
    page.wait_for_function("window.sawMasks")
    expect(solve.locator(".thought .text")).to_have_text(["4*6=24", "24-9=15", re.compile("21$"), "21-8=13"])
    expect(solve.locator(".done .answer")).to_have_text(r"The answer is \boxed{13}")
    expect(solve.locator(".boxed")).to_have_text("13")
    expect(solve.locator(".phase")).to_have_text(
        [re.compile(f"{name}: .* tokens/s") for name in ("thinking", "answer")]
    )
    turn = exported(solve)
    assert (turn["version"], turn["boxed_answer"], turn["thoughts"][0]) == (2, "13", {"size": 6, "text": "4*6=24"})

    page.evaluate("window.masks.clear()")
    press(solve, "sort 7 3 9 1")
    expect(radio(solve, "demo")).to_be_checked()
    press(solve, "Solve")
    expect(solve.locator(".done .answer")).to_have_text("1 3 7 9")
    assert exported(solve)["forwards"] >= len("1 3 7 9")
    assert page.evaluate("window.masks.size") > 2

    unfold(solve, "Decoding settings")
    radio(solve, "static").click()  # the example's threshold gives way to it
    field(solve, "Prompt").fill("sort 2 1 ")
    press(solve, "Solve")
    expect(solve.locator(".done .answer")).to_have_text("1 2")

    field(solve, "temperature").fill("<i>warm</i>")
    press(solve, "Solve")
    expect(solve.get_by_role("alert")).to_contain_text(
        'temperature must be a finite number, at least 0; got "<i>warm</i>"'
    )


def test_chat_keeps_a_ledger_and_a_full_context_leaves_it_as_it_was(page):
    chat = tab(page, "Chat", delay=0)
    turns, message = chat.locator(".card.done:has(.answer)"), field(chat, "Message")

    send(chat, "7+5-3*2")
    for text, cause in (("1+" * 300, "the prompt has"), ("1+" * 245, "the answer ran into it")):
        message.fill(text)
        press(chat, "Send")
        expect(chat.get_by_role("alert")).to_contain_text(re.compile(f"context length is 512.*{cause}.*is as it was"))
        expect(message).to_have_value(text)
        expect(turns).to_have_count(1)
    send(chat, "2*3+4 ")
    expect(turns).to_have_count(2)
    said = [entry["content"] for entry in exported(turns.last)["messages"]]
    assert said == ["7+5-3*2", r"The answer is \boxed{6}", "2*3+4"]

    unfold(chat, "Conversation")
    field(chat, "keep_last").fill("1")
    expect(chat.locator(".ledger .carried")).to_have_count(2)
    notes = chat.locator(".ledger p").all_inner_texts()
    assert notes[0].startswith("7+5=12; ")
    send(chat, MARKUP)
    expect(turns).to_have_count(3)
    assert [entry["content"] for entry in exported(turns.last)["messages"]] == ["Notes: " + "; ".join(notes), MARKUP]
    expect(turns.last.locator(".question")).to_have_text(MARKUP)
    expect(chat.locator(".question *")).to_have_count(0)


def test_stop_clear_and_a_second_press_end_the_request_that_is_running(page, gate):
    def start(scope, verb):
        gate.is_shut = True
        press(scope, verb)
        expect(scope.locator(".running .answer")).to_have_count(1)

    def stop(scope, cards=1):
        press(scope, "Stop")
        expect(scope.get_by_text("stopped before the end").filter(visible=True)).to_have_count(cards)
        expect(scope.get_by_text("working").filter(visible=True)).to_have_count(0)
        assert gate.abandoned.acquire(timeout=PATIENCE)

    for name, verb, cards in (("Solve", "Solve", 1), ("Compare", "Run both", 2)):
        start(scope := tab(page, name, delay=0.05), verb)
        field(scope, "Prompt").fill("2+3")
        press(scope, verb)  # this replaces the run that is showing
        assert gate.abandoned.acquire(timeout=PATIENCE)
        expect(scope.locator(".running .question")).to_have_text(["2+3"] * cards)
        expect(scope.locator(".running .answer")).to_have_count(1)
        stop(scope, cards)
        gate.is_shut = False
        press(scope, verb)
        expect(scope.locator(".done .boxed")).to_have_text(["5"] * cards)

    decisions = tab(page, "Decisions")
    gate.is_shut = False
    press(decisions, "Decide")
    expect(decisions.locator(".check")).to_contain_text("not trained to decide")
    gate.is_shut = True
    press(decisions, "Decide")
    expect(decisions.get_by_text("working")).to_be_visible()
    expect(decisions.locator(".bar")).to_have_count(0)
    stop(decisions)

    chat = tab(page, "Chat", delay=0.05)
    message = field(chat, "Message")
    message.fill("4*6-9+2*3-8")
    start(chat, "Send")
    stop(chat)
    expect(message).to_have_value("4*6-9+2*3-8")
    message.fill("2+2")
    start(chat, "Send")
    expect(message).to_have_value("")
    message.press_sequentially("typed meanwhile")
    message.press("Enter")
    expect(chat.get_by_role("alert")).to_contain_text("Not sent")
    gate.is_shut = False
    expect(chat.locator(".ledger p")).to_have_text(["2+2=4"])
    expect(message).to_have_value("typed meanwhile")
    expect(chat.get_by_role("alert")).to_have_count(0)
    assert exported(chat)["messages"] == [{"role": "user", "content": "2+2"}]

    start(chat, "Send")
    answer_question(chat, "Clear the chat", agree=False)
    assert "2+2" in page.evaluate("playground.chat()")
    expect(chat.locator("article")).to_have_count(2)
    answer_question(chat, "Clear the chat", agree=True)
    assert gate.abandoned.acquire(timeout=PATIENCE)
    expect(chat.locator("article, .ledger p")).to_have_count(0)
    expect(chat.get_by_text("Send a message to begin")).to_be_visible()


def test_compare_runs_each_side_with_its_own_model_and_settings(page):
    expect(page.locator(".toy")).to_have_text([re.compile("^demo-reasoning is a toy"), re.compile("^demo is a toy")])
    compare = tab(page, "Compare", delay=0)
    left, right = compare.locator(".result").first, compare.locator(".result").last
    press(compare, "Run both")
    expect(compare.locator(".done .check")).to_have_text(["right", "right"])
    assert exported(left)["forwards"] < exported(right)["forwards"]

    press(compare, "reverse planet")
    expect(field(compare, "Prompt")).to_have_value("reverse planet")
    side = compare.locator(".side").last
    unfold(side, "Decoding settings")
    field(side, "threshold").fill("0.99")
    press(compare, "Run both")
    expect(compare.locator(".done .answer")).to_have_text(["tenalp", "tenalp"])
    assert (exported(left)["settings"]["threshold"], exported(right)["settings"]["threshold"]) == (0.9, 0.99)

    radio(side, "demo-reasoning").check()
    press(compare, "Run both")
    expect(compare.locator(".done .model")).to_have_text(["demo", "demo-reasoning"])
    expect(compare.locator(".done .check")).to_have_text(["right", re.compile("a task for demo")])


def test_decisions_draws_the_probabilities_and_takes_images(page, models, tmp_path):
    decisions = tab(page, "Decisions")
    press(decisions, "Decide")
    expect(decisions.locator(".bar .label")).to_have_text(["billing", "tech", "0: calm", "1: annoyed", "2: furious"])

    field(decisions, "Questions").fill('{"<b>q</b>": {"type": "essay"}}')
    press(decisions, "Decide")
    expect(decisions.get_by_role("alert")).to_contain_text('question "<b>q</b>": type must be')

    Image.new("RGB", (40, 30), "red").save(picture := tmp_path / "red.png")
    questions = {"red": {"type": "noul"}, "<b>q</b>": {"type": "choice", "criteria": {MARKUP: "", "other": ""}}}
    radio(decisions, "gemma").check()
    field(decisions, "State").fill("A picture.")
    field(decisions, "Questions").fill(json.dumps(questions))
    decisions.locator("input[type=file]").set_input_files(picture)
    expect(decisions.locator(".file-preview")).to_contain_text("red")
    press(decisions, "Decide")
    expect(decisions.locator(".bar .label")).to_have_text(["yes", "no", MARKUP, "other"])

    llm = LLM(**vars(models["gemma"].engine.config))
    answers = llm.decide(state="A picture.", questions=questions, images=[picture])["answers"]
    expected = [answers["red"]["noul"], 1 - answers["red"]["noul"], *answers["<b>q</b>"]["probabilities"].values()]
    drawn = decisions.locator(".track span").evaluate_all(
        "all => all.map(s => s.offsetWidth / s.parentNode.offsetWidth)"
    )
    assert drawn == pytest.approx(expected, abs=0.01)
    assert exported(decisions)["answers"]["red"]["noul"] == pytest.approx(expected[0], abs=1e-5)
