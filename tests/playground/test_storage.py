"""What the browser keeps, in headless Chromium."""

import json
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.playground.support import (
    MARKUP,
    answer_question,
    exported,
    field,
    press,
    radio,
    send,
    serving,
    slow_motion,
    tab,
    unfold,
    visiting,
)

pytestmark = pytest.mark.slow

pytest.importorskip("gradio", reason="the playground extra is not installed")
expect = pytest.importorskip("playwright.sync_api", reason="driving the page needs the playwright package").expect

SEED = 2**63 + 1  # JavaScript would round it


def test_the_chat_and_settings_outlast_a_reload_a_dropped_connection_and_a_restart(browser, models, gate):
    with ExitStack() as server, visiting(browser, (site := server.enter_context(serving(models))).url) as page:
        solve = tab(page, "Solve")
        press(solve, "upper planet")
        field(solve, "Use the chat template").uncheck()
        chat = tab(page, "Chat", delay=0.05)
        questions, message = chat.locator(".done .question"), field(chat, "Message")
        radio(chat, "demo").check()
        unfold(chat, "Decoding settings")
        field(chat, "seed").fill(str(SEED))
        radio(chat, "left_to_right").check()
        unfold(chat, "Conversation")
        field(chat, "System message").fill("Be brief.")
        field(chat, "keep_last").fill("5")
        send(chat, MARKUP)
        first = exported(chat)
        assert (first["model"], first["settings"]["seed"]) == ("demo", SEED)

        def expect_all_kept(unsent):
            expect(message).to_have_value(unsent)
            expect(questions).to_have_text([MARKUP])
            expect(radio(chat, "demo")).to_be_checked()
            expect(slow_motion(chat)).to_have_value("0.05")

        message.fill("unsent")
        page.reload()
        expect_all_kept("unsent")
        assert exported(chat) == first

        gate.is_shut = True
        message.fill("sort 2 1 3")
        press(chat, "Send")
        expect(chat.locator(".running .answer")).to_be_attached()
        with page.expect_event("load"):  # Gradio reloads the page once it reaches the server again
            site.drop_connections()
        gate.is_shut = False
        expect_all_kept("sort 2 1 3")

        server.close()
        press(chat, "Send")
        expect(page.get_by_text("Connection to the server was lost")).to_be_visible()
        expect(message).to_have_value("sort 2 1 3")
        message.fill("sort 2 1")
        with page.expect_event("load"):
            server.enter_context(serving({name: models[name] for name in ("gemma", "demo")}, site.port))
        expect_all_kept("sort 2 1")

        send(chat, "sort 2 1")
        expect(questions).to_have_count(2)
        second = exported(chat.locator(".done").last)
        assert [said["content"] for said in second["messages"]] == ["Be brief.", MARKUP, first["text"], "sort 2 1"]
        assert (second["settings"]["seed"], second["settings"]["commit"]) == (SEED, "left_to_right")
        unfold(chat, "Conversation")
        expect(field(chat, "keep_last")).to_have_value("5")
        tab(page, "Solve")
        expect(field(solve, "Prompt")).to_have_value("upper planet")
        expect(field(solve, "Use the chat template")).not_to_be_checked()
        expect(page.locator(".notice").filter(visible=True)).to_have_count(0)


def test_damaged_state_is_named_and_kept_and_the_rest_works(browser, url):
    export = json.loads((Path(__file__).parents[1] / "data/released/turn.json").read_text())
    turn = {"version": 1, "question": "7+5-3*2", "settings": {}, "reasoning": None, "thinks_in_blocks": True}
    whole = json.dumps({**turn, "export": export})
    unread = [whole[:200], MARKUP, "null", json.dumps({**turn, "export": export, "version": 2})]
    unused = {
        "solve-prompt": MARKUP,
        "solve-option-commit": '{"version": 1, "value": "a rule that is gone"}',
        "solve-templated": '{"version": 1, "value": "yes"}',
        "chat-system": '{"version": 2, "value": "later"}',
        "chat-keep_last": '{"version": 1, "value": "NaN"}',
        "chat-message": '{"version": 1, "value": "\\ud800"}',
        "<img src=x>": '{"version": 1, "value": ""}',
    }
    settings = {**unused, "chat-delay": '{"version": 1, "value": "-3"}'}
    settings["solve-model"] = '{"version": 1, "value": "a model that is not loaded"}'
    settings["compare-prompt"] = '{"version": 1, "value": "1+1"}'
    stored = {f"unmask-setting-{key}": text for key, text in settings.items()} | {"unmask-tab": "chat"}
    with visiting(browser, url, {**stored, "unmask-chat": "\n".join([*unread[:2], whole, *unread[2:]])}) as page:
        chat = page.locator("#chat")
        expect(chat.get_by_role("alert")).to_contain_text("leaves out 4 stored turns")
        expect(page.get_by_text("The page cannot use")).to_contain_text(
            "7 stored settings: <img src=x>, chat-keep_last"
        )
        expect(slow_motion(chat)).to_have_value("0")
        assert exported(page.locator("body"), "Download them") == unused
        assert exported(chat) == export

        send(chat, "2+2")
        expect(chat.locator(".ledger p")).to_have_count(2)
        assert exported(chat, "Download it") == unread

        before = page.evaluate("({...localStorage})")
        deleting = [(chat, "Reset this tab"), (chat, "Discard it"), (page.locator("body"), "Discard them")]
        for scope, button in deleting:
            answer_question(scope, button, agree=False)
        assert page.evaluate("({...localStorage})") == before
        for scope, button in deleting:
            answer_question(scope, button, agree=True)
        expect(slow_motion(chat)).to_have_value("0.2")
        expect(page.get_by_role("alert")).to_have_count(0)
        send(chat, "3+3")  # with the values that the reset gave

        page.reload()
        expect(chat.locator(".done .question")).to_have_text(["7+5-3*2", "2+2", "3+3"])
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(slow_motion(chat)).to_have_value("0.2")
        expect(field(tab(page, "Compare"), "Prompt")).to_have_value("1+1")


@contextmanager
def calls_finished(page):
    """Afterwards, waits for a whole second in which the page asks its server for nothing."""
    pending, begun = set(), []
    page.on("request", lambda request: (pending.add(request), begun.append(request)))
    for event in ("requestfinished", "requestfailed"):
        page.on(event, lambda request: pending.discard(request))
    yield
    for _ in range(30):
        begun.clear()
        page.wait_for_timeout(1000)
        if not (pending or begun):
            return


def test_a_page_from_before_a_restart_says_which_models_there_are_now(browser, models):
    with ExitStack() as server, visiting(browser, (site := server.enter_context(serving(models))).url) as page:
        with calls_finished(page):  # If the restart cut one, Gradio would reload the page itself.
            press(solve := tab(page, "Solve", delay=0), "sort 7 3 9 1")  # it chooses demo, and one token per step
            expect(radio(solve, "demo")).to_be_checked()
        server.close()
        server.enter_context(serving({"gemma": models["gemma"]}, site.port))
        press(solve, "Solve")
        expect(solve.get_by_role("alert")).to_contain_text("restarted without demo: reload this page to use gemma")

        page.reload()
        expect(field(solve, "One token per step")).to_be_checked()
        unfold(solve, "Decoding settings")
        field(solve, "max_tokens").fill("2")
        press(solve, "Solve")
        expect(solve.locator(".done")).to_contain_text("was not applied")
        expect(page.get_by_role("alert")).to_have_count(0)


def test_two_windows_share_a_chat_and_a_full_storage_is_reported(page, url):
    chat = tab(page, "Chat", delay=0)
    send(chat, "1+1")
    other = page.context.new_page()
    other.goto(url)
    expect(other.locator("#chat .done")).to_have_count(1)
    send(other.locator("#chat"), "2+2")
    expect(chat.locator(".done .question")).to_have_text(["1+1", "2+2"])
    other.close()

    page.evaluate("""() => {
        for (let size = 2 ** 23; size >= 1; size /= 2) try { localStorage.setItem(size, "x".repeat(size)) } catch {}
    }""")
    send(chat, "3+3")
    expect(page.get_by_text("storage is full")).to_be_visible()
    send(chat, "4+4")
    expect(chat.locator(".done .question")).to_have_text(["1+1", "2+2", "3+3", "4+4"])
