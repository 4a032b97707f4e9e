"""The page by keyboard, for weak eyes and on a phone, as headless Chromium renders it."""

import pytest

from tests.playground.support import field, press, radio, send, slow_motion, tab, unfold

pytestmark = pytest.mark.slow

pytest.importorskip("gradio", reason="the playground extra is not installed")
expect = pytest.importorskip("playwright.sync_api", reason="driving the page needs the playwright package").expect

VERBS = {"Solve": "Solve", "Chat": "Send", "Compare": "Run both", "Decisions": "Decide"}
UNRINGED = ":focus:not(#any) { outline: none !important }"  # an id outranks the rules of the page

# The visible text whose contrast, by WCAG 2's formula, is below 4.5 to 1, and the controls whose edge is below 3 to 1.
# A canvas blends the translucent layers.
TOO_FAINT = """() => {
    document.getAnimations().filter((a) => a instanceof CSSTransition).forEach((a) => a.finish());
    const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const luminance = (layers) => {
        for (const [colour, opacity] of [["white", 1], ...layers]) {
            Object.assign(pen, {fillStyle: colour, globalAlpha: opacity}).fillRect(0, 0, 1, 1);
        }
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
            .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b;
    };
    const contrast = (element, ink) => {
        const styles = [];
        for (let up = element; up; up = up.parentElement) styles.unshift(getComputedStyle(up));
        let opacity = 1;
        const ground = styles.map((style) => [style.backgroundColor, (opacity *= style.opacity)]);
        const [dark, light] = [luminance(ground), luminance([...ground, [ink, opacity]])].sort((a, b) => a - b);
        return (light + 0.05) / (dark + 0.05);
    };
    return [...document.body.querySelectorAll("*")].flatMap((element) => {
        if (!element.checkVisibility({opacityProperty: true, visibilityProperty: true})) return [];
        const isBox = element.matches("textarea, [type=text], [type=number]"), faults = [];
        if (isBox || element.matches("[type=checkbox], [type=radio]")) {
            const ratio = contrast(element.parentElement, getComputedStyle(element).borderTopColor);
            if (ratio < 3) faults.push(`the edge of ${element.type}: ${ratio.toFixed(2)}`);
        }
        const text = isBox ? element.value || element.placeholder
            : [...element.childNodes].map((node) => (node instanceof Text ? node.data : "")).join("").trim();
        const ink = getComputedStyle(element, isBox && !element.value ? "::placeholder" : null).color;
        const ratio = text ? contrast(element, ink) : Infinity;
        return ratio < 4.5 ? [...faults, `${text}: ${ratio.toFixed(2)}`] : faults;
    });
}"""

# What has the focus, and whether it is on the screen, uncovered and ringed.
FOCUS = """() => {
    const element = document.activeElement, box = element.getBoundingClientRect(), style = getComputedStyle(element);
    const top = document.elementFromPoint(box.x + box.width / 2, Math.max(box.y, 0) + 4);
    const isSeen = element.contains(top) && style.outlineStyle === "solid" && parseFloat(style.outlineWidth) >= 2;
    return [element.innerText || element.type, isSeen];
}"""


def test_every_tab_works_by_keyboard_and_shows_the_focus(page):
    def tab_to(name):
        for _ in range(100):
            page.keyboard.press("Tab")
            focused, is_seen = page.evaluate(FOCUS)
            assert is_seen, focused
            if focused.startswith(name):
                return
        pytest.fail(f"Tab does not reach {name}")

    solve = page.locator("#solve")
    expect(slow_motion(solve)).to_be_visible()
    page.get_by_role("tab", name="Solve").click(trial=True)  # waits until the loading page has stopped moving
    tab_to("textarea")
    page.keyboard.press("ControlOrMeta+A")
    page.keyboard.type("sort 2 1")
    tab_to("radio")  # Gradio makes each one a stop of its own
    for control, key in (("radio", "Space"), ("checkbox", "Space"), ("Decoding", "Enter"), ("range", "Home")):
        tab_to(control)
        if control != "Decoding":  # the ring is painted, not clipped
            box = page.locator(":focus").bounding_box()
            clip = {"x": box["x"] - 6, "y": box["y"] - 6, "width": 30, "height": 30}
            assert page.screenshot(clip=clip) != page.screenshot(clip=clip, style=UNRINGED)
        page.keyboard.press(key)
        if control == "Decoding":
            expect(field(solve, "seed")).to_be_visible()
    expect(radio(solve, "demo")).to_be_checked()
    expect(slow_motion(solve)).to_have_value("0")
    field(solve, "Prompt").press("Enter")
    expect(solve.locator(".done header")).to_have_text("sort 2 1 demo, threshold 1")
    tab_to("Export JSON")

    for name in list(VERBS)[1:]:
        page.get_by_role("tab", name="Solve").focus()
        tab_to(name)
        page.keyboard.press("Enter")
        expect(page.locator(f"#{name.lower()} .stage")).to_be_visible()
        tab_to(VERBS[name])
        page.keyboard.press("Enter")
        expect(page.locator(f"#{name.lower()}").locator(".done, .refusal").first).to_be_visible()
        tab_to("Reset")


def test_on_a_phone_results_are_on_the_screen_and_all_text_has_contrast_in_both_themes(page, gate):
    def expect_readable():
        for theme in ("dark", "light"):
            page.emulate_media(color_scheme=theme)
            expect(page.locator("body.dark")).to_have_count(int(theme == "dark"))
            assert page.evaluate(TOO_FAINT) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.set_viewport_size({"width": 360, "height": 700})
    chat = tab(page, "Chat", delay=0)
    for text in ("7+5-3*2", "w" * 80, "4*6-9+2*3-8"):
        send(chat, text)
    expect(chat.locator(".done")).to_have_count(3)
    expect(chat.locator(".done .answer").last).to_be_in_viewport(ratio=0.9)
    expect(field(chat, "Message")).to_be_in_viewport(ratio=0.9)
    press(chat, "Send")
    expect(chat.get_by_role("alert")).to_be_in_viewport(ratio=0.9)
    unfold(chat, "Conversation")
    expect(field(chat, "keep_last")).to_be_visible()
    expect_readable()

    for name, delay, result in (("Compare", 0, ".answer"), ("Decisions", None, ".bar")):
        press(scope := tab(page, name, delay), VERBS[name])
        expect(scope.locator(".running, .hint")).to_have_count(0)
        expect(scope.locator(result).first).to_be_in_viewport(ratio=0.9)
        expect_readable()
    expect(page.locator("#compare .result h2")).to_have_text(["Side A", "Side B"])

    solve = tab(page, "Solve", delay=0.05)
    unfold(solve, "Decoding settings")
    field(solve, "max_tokens").fill("1")
    press(solve, "Solve")
    expect(solve.locator(".wrong")).to_be_in_viewport(ratio=0.9)
    expect_readable()
    field(solve, "max_tokens").fill("")
    gate.is_shut = True
    press(solve, "Solve")
    expect(solve.locator(".running .thought")).to_be_in_viewport(ratio=0.9)
    expect_readable()
    press(solve, "Stop")
    expect(solve.locator(".halted")).to_be_in_viewport(ratio=0.9)
    expect_readable()

    page.add_style_tag(content="h1 { color: #777 !important }")  # the best-known near miss on white
    assert page.evaluate(TOO_FAINT) == ["unmask: 4.48"]
