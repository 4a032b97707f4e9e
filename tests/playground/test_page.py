"""Each tab, in headless Chromium."""

import json
import re

import pytest
from PIL import Image

from unmask import LLM

pytest.importorskip("gradio", reason="the playground extra is not installed")
expect = pytest.importorskip("playwright.sync_api", reason="driving the page needs the playwright package").expect

MARKUP = "<img src=x><b>b</b> **m** $x$ ${7*7} {{value}} @children &lt;"


def tab(page, name, delay=None):
    page.get_by_role("tab", name=name).click()
    opened = page.locator(f"#{name.lower()}")
    if delay is not None:
        slow_motion(opened, delay)
    return opened


def slow_motion(scope, delay):
    scope.get_by_label("number input for Slow motion").fill(str(delay))


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def unfold(scope, title):
    scope.get_by_role("button", name=title).click()


def field(scope, name):
    return scope.get_by_label(re.compile(rf"^\s*{re.escape(name)}(?!\w)"))


def choose(scope, model):
    scope.get_by_label("Model", exact=True).click()
    scope.page.get_by_role("option", name=model, exact=True).click()
    expect(scope.get_by_label("Model", exact=True)).to_have_value(model)


def exported(card):
    with card.page.expect_download() as download:
        card.get_by_role("link", name="Export JSON").click()
    return json.loads(download.value.path().read_text())


def test_solve_shows_masks_then_thoughts_figures_and_an_export(page):
    solve = tab(page, "Solve", delay=0.25)
    page.evaluate("""() => new MutationObserver(() => {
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
    assert (turn["version"], turn["boxed_answer"], turn["thoughts"][0]) == (1, "13", {"size": 6, "text": "4*6=24"})

    unfold(solve, "Decoding settings")
    field(solve, "temperature").fill("<i>warm</i>")
    press(solve, "Solve")
    expect(solve.get_by_role("alert")).to_contain_text(
        "temperature must be a finite number, at least 0; got '<i>warm</i>'"
    )


def test_chat_keeps_a_ledger_and_a_full_context_leaves_it_as_it_was(page):
    chat = tab(page, "Chat", delay=0)
    turns, message = chat.locator(".card.done"), field(chat, "Message")

    def send(text, count):
        message.fill(text)
        press(chat, "Send")
        expect(turns).to_have_count(count)
        expect(message).to_have_value("")

    send("7+5-3*2", 1)
    for text, cause in (("1+" * 300, "the prompt has"), ("1+" * 245, "the answer ran into it")):
        message.fill(text)
        press(chat, "Send")
        expect(chat.get_by_role("alert")).to_contain_text(re.compile(f"context length is 512.*{cause}.*is as it was"))
        expect(message).to_have_value(text)
        expect(turns).to_have_count(1)
    send("2*3+4", 2)
    said = [entry["content"] for entry in exported(turns.last)["messages"]]
    assert said == ["7+5-3*2", r"The answer is \boxed{6}", "2*3+4"]

    unfold(chat, "Conversation")
    field(chat, "keep_last").fill("1")
    expect(chat.locator(".ledger .carried")).to_have_count(2)
    notes = chat.locator(".ledger p").all_inner_texts()
    assert notes[0].startswith("7+5=12; ")
    send(MARKUP, 3)
    assert [entry["content"] for entry in exported(turns.last)["messages"]] == ["Notes: " + "; ".join(notes), MARKUP]
    expect(turns.last.locator(".question")).to_have_text(MARKUP)
    expect(chat.locator(".question *")).to_have_count(0)

    press(chat, "Clear the chat")
    expect(turns).to_have_count(0)
    slow_motion(chat, 2)
    message.fill("4*6-9+2*3-8")
    press(chat, "Send")
    expect(chat.locator(".card.running")).to_be_visible()
    press(chat, "Stop")
    expect(chat.locator(".card.running")).to_have_count(0)
    slow_motion(chat, 0)
    send("2+2", 1)
    assert exported(turns.last)["messages"] == [{"role": "user", "content": "2+2"}]

    slow_motion(chat, 0.25)
    message.fill("7+5-3*2")
    press(chat, "Send")
    expect(chat.locator(".card.running")).to_be_visible()
    message.fill("typed meanwhile")
    expect(turns).to_have_count(2)
    expect(message).to_have_value("typed meanwhile")


def test_compare_runs_each_side_with_its_own_model_and_settings(page):
    compare = tab(page, "Compare", delay=0)
    left, right = compare.locator(".side").nth(0), compare.locator(".side").nth(1)
    press(compare, "Run both")
    expect(compare.locator(".done .model")).to_have_text(["demo-reasoning", "demo"])

    press(compare, "reverse planet")
    expect(field(compare, "Prompt")).to_have_value("reverse planet")
    unfold(right, "Decoding settings")
    field(right, "threshold").fill("1")
    press(compare, "Run both")
    expect(compare.locator(".done .answer")).to_have_text(["tenalp", "tenalp"])
    fast, slow = exported(left), exported(right)
    assert (fast["settings"]["threshold"], slow["settings"]["threshold"]) == (0.9, 1)
    assert fast["forwards"] < slow["forwards"]


def test_decisions_draws_the_probabilities_and_takes_images(page, models, tmp_path):
    decisions = tab(page, "Decisions")
    press(decisions, "Decide")
    expect(decisions.locator(".bar .label")).to_have_text(["billing", "tech", "0: calm", "1: annoyed", "2: furious"])

    field(decisions, "Questions").fill('{"<b>q</b>": {"type": "essay"}}')
    press(decisions, "Decide")
    expect(decisions.get_by_role("alert")).to_contain_text("question '<b>q</b>': type must be")

    Image.new("RGB", (40, 30), "red").save(picture := tmp_path / "red.png")
    questions = {"red": {"type": "noul"}, "<b>q</b>": {"type": "choice", "criteria": {MARKUP: "", "other": ""}}}
    choose(decisions, "gemma")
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
