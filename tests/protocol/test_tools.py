"""Tool calls are found in text, however it is split."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unmask.protocol.tools.formats import GEMMA, QWEN, TokenRemover, ToolCallReader, tool_format_of

QUOTE = '<|"|>'
words = st.text('ab é{}[],:"\\\n<', max_size=6)
keys = st.text("abc_-. é", min_size=1, max_size=4).filter(lambda key: key == key.strip())
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)
calls = st.lists(st.tuples(st.sampled_from(["f", "ns.get-x"]), st.dictionaries(keys, values, max_size=3)), max_size=3)
cuts = st.lists(st.integers(0, 150), max_size=30)
quick = settings(max_examples=60, deadline=None, database=None, derandomize=True, suppress_health_check=["too_slow"])


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)


def written(tool_format, name, arguments):
    if tool_format is GEMMA:
        return f"<|tool_call>call:{name}{gemma_value(arguments)}<tool_call|>"
    return f"\n<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def pieces(text, cuts):
    edges = [0, *sorted(cuts)]
    return [(text[start:end], end is None) for start, end in zip(edges, [*edges[1:], None], strict=True)]


def read(tool_format, text, cuts=()):
    reader = ToolCallReader(tool_format)
    results = [reader.feed(*piece) for piece in pieces(text, cuts)]
    found = [(call.name, json.loads(call.arguments)) for _, calls in results for call in calls]
    return "".join(content for content, _ in results), found


@pytest.mark.parametrize("tool_format", [QWEN, GEMMA], ids=["qwen", "gemma"])
@quick
@given(words, calls, cuts)
def test_written_calls_are_read_back(tool_format, content, calls, cuts):
    text = content + "".join(written(tool_format, *call) for call in calls)
    assert read(tool_format, text, cuts) == (content.rstrip() if calls else content, calls)


@pytest.mark.parametrize("tool_format", [QWEN, GEMMA], ids=["qwen", "gemma"])
def test_a_string_may_hold_the_formats_own_markers(tool_format):
    markers = sorted(tool_format.markers)
    calls = [("f", {"text": f'say \\"{marker} twice', "all": ["".join(markers)]}) for marker in markers]
    text = "".join(written(tool_format, *call) for call in calls)
    assert read(tool_format, text) == read(tool_format, text, range(len(text))) == ("", calls)


@pytest.mark.parametrize(("tool_format", "quote"), [(QWEN, '"'), (GEMMA, QUOTE)], ids=["qwen", "gemma"])
def test_a_string_that_is_never_closed_costs_only_its_own_call(tool_format, quote):
    broken = written(tool_format, "f", {"a": "b"}).replace(f"b{quote}", "b")
    text = broken + written(tool_format, "g", {"a": "c"})
    assert read(tool_format, text) == read(tool_format, text, range(len(text))) == (broken, [("g", {"a": "c"})])


@quick
@given(
    st.lists(st.sampled_from(["<tool_call>", "</tool_call>", '{"name": "f"}', " ", '"', "<", written(QWEN, "g", {})]))
)
def test_any_text_reads_the_same_whole_and_character_by_character(parts):
    text = "".join(parts)
    assert read(QWEN, text, range(len(text))) == read(QWEN, text)


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        (QWEN, 'a <tool_call>{"name": "f", "argu'),
        (QWEN, '<tool_call>{"name": "f", "arguments": [1]}</tool_call> b '),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>'),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"x": "\\ud83d"}}</tool_call>'),
        (QWEN, "<tool_call>[]</tool_call><tool_"),
        (QWEN, f"<tool_call>{'[' * 10_000}</tool_call>"),
        (GEMMA, '<|tool_call>call:f{a:<|"|>open}<tool_call|>'),
        (GEMMA, "<|tool_call>f{}<tool_call|>"),
    ],
    ids=range(8),
)
def test_a_malformed_or_unfinished_call_stays_in_the_content(tool_format, text):
    assert read(tool_format, text) == (text, [])


def test_a_mention_of_the_marker_does_not_cost_the_call_after_it():
    text = 'Use <tool_call> "tags.' + written(QWEN, "g", {})
    assert read(QWEN, text) == read(QWEN, text, range(len(text))) == ('Use <tool_call> "tags.', [("g", {})])


def test_content_is_held_only_while_it_may_begin_a_call():
    reader = ToolCallReader(QWEN)
    assert [reader.feed(piece, False)[0] for piece in ("a", " <to", "p>")] == ["a", "", " <top>"]


def test_special_tokens_are_removed_across_pieces():
    text, remover = "a<pad><eos>b<pa", TokenRemover(["<pad>", "<eos>"])
    assert "".join(remover.feed(*piece) for piece in pieces(text, range(len(text)))) == "ab<pa"


def test_the_template_tells_the_format():
    templates = [
        "'<|tool_call>call:'",
        '<tool_call>\\n{"name"',
        "<tool_call>\\n<function=",
        "<tool_call><arg_key>",
        "{{ m }}",
    ]
    gemma, qwen, xml, *unknown = (tool_format_of(template, {}) for template in templates)
    assert (gemma, qwen, xml.xml, unknown) == (GEMMA, QWEN, True, [None, None])
