"""Tool calls under a grammar: the grammar, in Lark, and a reader for the text that it allows."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Literal

from unmask.protocol.errors import Json
from unmask.protocol.tools import ToolCall, ToolCallReader, ToolFormat

# What the answer may hold beside calls: nothing, any text before them, or JSON of this schema in their place.
Otherwise = None | Literal["text"] | Json


def calls_grammar(
    form: ToolFormat, schemas: Mapping[str, Json], parallel: bool, otherwise: Otherwise, special: Mapping[int, str]
) -> str:
    """`special` are the tokens that only their ids match."""
    ids = {spelling: token for token, spelling in special.items() if spelling in form.markers}

    def literal(text: str) -> str:
        pieces = re.split(f"({'|'.join(map(re.escape, ids))})", text) if ids else [text]
        return " ".join(f"<[{ids[piece]}]>" if piece in ids else json.dumps(piece) for piece in pieces if piece)

    opening, more = literal(form.opening), f" ({literal(form.separator + form.opening)} call)*" if parallel else ""
    rules = {"start": f"{opening} calls", "calls": f"call{more}"}
    if otherwise == "text":
        marked = f"/(?s:.*)/ {json.dumps(form.opening)}"
        rules["TEXT"] = f"/(?s:.*)/ & ~({marked} /(?s:.*)/)"
        if form.opening in ids:
            rules["start"] = f"TEXT? ({opening} calls)?"
        else:  # a lexeme is as long as it can be, so the text would take the marker's first characters
            rules |= {"start": "TEXT? | opened calls", "opened[lazy]": marked}
    elif otherwise is not None:
        rules |= {"start": f"{opening} calls | answer", "answer": f"%json {json.dumps(otherwise)}"}
    heads = (literal(form.before_name + name + form.after_name) for name in schemas)
    rules["call"] = f"({' | '.join(f'{head} arguments_{n}' for n, head in enumerate(heads))}) {literal(form.ending)}"
    for number, schema in enumerate(schemas.values()):
        rules[f"arguments_{number}"] = f"%json {json.dumps(schema, ensure_ascii=False, separators=(',', ':'))}"
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


class ConstrainedCallReader(ToolCallReader):
    """The calls are known to be well formed, so their arguments stream as they come, and may hold any marker."""

    def __init__(self, form: ToolFormat, names: Collection[str], text_first: bool) -> None:
        super().__init__(form)
        before, after = re.escape(form.opening + form.before_name), re.escape(form.after_name)
        self._head = re.compile(rf"{before}({'|'.join(map(re.escape, names))}){after}\s*(?=\{{)")
        self._text_first = text_first
        self._is_answer = False  # it is JSON in place of calls
        self._depth = 0  # of braces, inside a call's arguments
        self._quoted = self._escaped = False

    def feed(self, piece: str, last: bool) -> tuple[str, list[ToolCall]]:
        text, opening = self._unread + piece, self._format.opening
        if not (self._text_first or self._has_calls or opening.startswith(text[: len(opening)])):
            self._is_answer, self._unread = True, ""
        if self._is_answer:
            return text, []
        content, calls = "", []
        if self._depth and text:
            calls.append(ToolCall("", self._arguments(text)))
            text = text[len(calls[0].arguments) :]
        while head := self._head.search(text):
            content += "" if self._has_calls else self._content(text[: head.start()])
            self._has_calls = True
            calls.append(ToolCall(head[1], self._arguments(text[head.end() :])))
            text = text[head.end() + len(calls[-1].arguments) :]
        if self._has_calls:
            self._unread = text
            return content, calls
        return self._up_to_a_call(text, last), calls

    def _arguments(self, text: str) -> str:
        """As much of the text as belongs to the open JSON object."""
        for end, character in enumerate(text, 1):
            if self._escaped or character == "\\":
                self._escaped = not self._escaped
            elif character == '"':
                self._quoted = not self._quoted
            elif not self._quoted and character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return text[:end]
        return text
