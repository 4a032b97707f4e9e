"""The forms in which models write tool calls, and a reader that finds them in streamed text."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from unmask.engine.output.stops import overlap
from unmask.engine.output.thoughts import KNOWN_TAGS
from unmask.protocol.errors import Json
from unmask.protocol.tools import xml_calls

GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str  # empty if these are more of the last call's arguments
    arguments: str  # a JSON object, or under a grammar a piece of one

    def function(self) -> dict[str, str]:
        return {"name": self.name, "arguments": self.arguments} if self.name else {"arguments": self.arguments}


@dataclass(frozen=True, slots=True)
class ToolFormat:
    opening: str
    closing: str
    parse: Callable[[str], tuple[Any, Any]]  # the text between the markers -> name, arguments; or a ValueError
    string: str  # a pattern for a string in a call, or for the start of one that runs to the text's end
    inner_markers: tuple[str, ...] = ()
    # Under a grammar, a call is `opening`, `before_name`, the name, `after_name`, the arguments, and `ending`.
    before_name: str = ""
    after_name: str = ""
    ending: str = ""
    separator: str = "\n"  # between two calls
    xml: bool = False  # under a grammar the arguments are <parameter>s, and not a JSON object

    @property
    def markers(self) -> frozenset[str]:
        return frozenset((self.opening, self.closing, *self.inner_markers))

    def end(self, text: str, start: int) -> int:
        """Where the first closing marker outside a string is, or -1."""
        found = re.compile(f"{self.string}|(?P<closing>{re.escape(self.closing)})", re.DOTALL).finditer(text, start)
        return next((match.start() for match in found if match["closing"]), -1)

    def call(self, text: str) -> ToolCall | None:
        try:
            name, arguments = self.parse(text.strip())
            if isinstance(name, str) and name and isinstance(arguments, dict):
                call = ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
                (call.name + call.arguments).encode()  # no reply can hold the lone surrogate that an escape can spell
                return call
        except (ValueError, RecursionError):
            pass
        return None


def _parse_qwen(text: str) -> tuple[Any, Any]:
    """{"name": "f", "arguments": {"city": "Oslo"}}"""
    call = json.loads(text, strict=False)
    if not isinstance(call, dict):
        raise ValueError("a call is an object")
    arguments = call.get("arguments", {})
    return call.get("name"), json.loads(arguments) if isinstance(arguments, str) else arguments


def _parse_gemma(text: str) -> tuple[Any, Any]:
    """call:f{city:<|"|>Oslo<|"|>,days:2} is JSON with bare keys, and strings in which nothing is escaped."""
    if not (call := re.fullmatch(r"call:([^\s{]+)\s*(\{.*)", text, re.DOTALL)):
        raise ValueError("a call starts with its name")
    pieces = re.split(_GEMMA_STRING, call[2], flags=re.DOTALL)
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[::2] = (_BARE_KEY.sub(lambda key: json.dumps(key[1].strip()) + ":", piece) for piece in pieces[::2])
    return call[1], json.loads("".join(pieces))


_CALL_START = re.compile(r"\s*(\{|<function=|call:)")
_BARE_KEY = re.compile(r'(?<=[{,])([^{}\[\],:"]+):')
_ARGUMENTS = '", "arguments": '
_JSON_STRING = r'"(?:[^"\\]|\\.)*+"?'
# Gemma cannot escape its quote. One ends a string only where a value can end, and one where a value starts spoils it.
_QUOTE = re.escape(GEMMA_QUOTE)
_GEMMA_STRING = rf"{_QUOTE}((?:(?!(?<=[:,\[]){_QUOTE}).)*?)(?:{_QUOTE}(?=\s*(?:[,:}}\]]|\Z))|\Z)"
QWEN = ToolFormat(
    "<tool_call>", "</tool_call>", _parse_qwen, _JSON_STRING, (), '\n{"name": "', _ARGUMENTS, "}\n</tool_call>"
)
GEMMA = ToolFormat(
    "<|tool_call>", "<tool_call|>", _parse_gemma, _GEMMA_STRING, (GEMMA_QUOTE,), "call:", "", "<tool_call|>", ""
)
XML = ToolFormat(
    "<tool_call>",
    "</tool_call>",
    partial(xml_calls.parse_call, {}),
    xml_calls.PARAMETER,
    before_name="\n<function=",
    after_name=">\n",
    ending=f"{xml_calls.FUNCTION_END}\n</tool_call>",
    xml=True,
)
# For a forced call from a model that has no known format. It is only ever read under its grammar. Its first key is
# not "name", or a small model would copy the function's name into an argument called that.
PLAIN = ToolFormat('{"function": "', "", _parse_qwen, _JSON_STRING, after_name=_ARGUMENTS, ending="}")


def tool_format_of(chat_template: str, functions: Mapping[str, Json]) -> ToolFormat | None:
    """The form in which the template writes calls. `functions` are the schemas by which XML's values are read."""
    if GEMMA.opening in chat_template:
        return GEMMA
    if QWEN.opening not in chat_template or "<arg_key>" in chat_template:  # GLM has a form of its own in those tags
        return None
    return replace(XML, parse=partial(xml_calls.parse_call, functions)) if "<function=" in chat_template else QWEN


class ToolCallReader:
    """Splits text into content and calls. A call that is malformed or cut short stays in the content, as written."""

    def __init__(self, tool_format: ToolFormat) -> None:
        self._format = tool_format
        self._unread = ""
        self._blank = ""  # white space is content only if text follows it, or no call does
        self._has_text = False
        self._has_calls = False
        self._late_closer = TokenRemover([tags.closer for tags in KNOWN_TAGS])  # of a thought that a call has ended

    def feed(self, piece: str, last: bool) -> tuple[str, list[ToolCall]]:
        opening, closing = self._format.opening, self._format.closing
        text, content, calls = self._unread + piece, "", []
        while (start := text.find(opening)) >= 0 and (first := text.find(closing, start + len(opening))) >= 0:
            if not _CALL_START.match(text, after := start + len(opening)):  # the model only mentions the marker
                content, text = content + self._content(text[:after]), text[after:]
                continue
            end = self._format.end(text, after)
            if end < 0 and not last:  # the marker is in a string, which may yet be closed
                break
            content += self._content(text[:start])
            if end >= 0 and (call := self._format.call(text[after:end])):
                calls.append(call)
                self._has_calls = True
            else:
                end = first  # a stray quote must not take the calls that follow with it
                content += self._content(text[start : end + len(closing)])
            text = text[end + len(closing) :]
        return content + self._up_to_a_call(text, last), calls

    def _up_to_a_call(self, text: str, last: bool) -> str:
        """The content of a text that has no whole call. What may be the start of one is kept for the next piece."""
        start = text.find(self._format.opening)
        certain = len(text) if last else start if start >= 0 else len(text) - overlap(text, [self._format.opening])
        self._unread = text[certain:]
        return self._content(text[:certain], last) + (self._blank if last and not self._has_calls else "")

    def _content(self, text: str, last: bool = False) -> str:
        text = self._blank + (self._late_closer.feed(text, last) if self._has_calls else text)
        if self._has_calls and not self._has_text:
            text = text.lstrip()
        content = text.rstrip()
        self._blank = text[len(content) :]
        self._has_text |= bool(content)
        return content


class TokenRemover:
    """Drops tags from a text that arrives in pieces."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self._tokens = tokens
        self._pattern = re.compile("|".join(map(re.escape, tokens)))
        self._unread = ""

    def feed(self, piece: str, last: bool) -> str:
        *done, tail = self._pattern.split(self._unread + piece)
        certain = len(tail) - (0 if last else overlap(tail, self._tokens))
        self._unread = tail[certain:]
        return "".join(done) + tail[:certain]
