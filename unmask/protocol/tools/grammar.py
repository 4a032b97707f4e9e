"""Tool calls under a grammar: the grammar, in Lark, and a reader for the text that it allows."""

import json
import re
from collections.abc import Mapping
from typing import Literal

from unmask.errors import ParameterError
from unmask.protocol.errors import Json
from unmask.protocol.tools.formats import ToolCall, ToolCallReader, ToolFormat
from unmask.protocol.tools.xml_calls import XmlArguments, arguments_rules
from unmask.sampler.grammar.calls import note
from unmask.sampler.grammar.vocabulary import SPECIAL

# What the answer may hold beside calls: nothing, any text before them, or JSON of this schema in their place.
Otherwise = None | Literal["text"] | Json


def calls_grammar(
    form: ToolFormat, schemas: Mapping[str, Json], parallel: bool, otherwise: Otherwise, special: Mapping[int, str]
) -> str:
    """A grammar for calls to these functions. `special` has the tokens that a grammar must name by their ids."""
    ids = {spelling: token for token, spelling in special.items() if spelling in form.markers}

    def pieces(text: str) -> list[str]:
        return re.split(f"({'|'.join(map(re.escape, ids))})", text) if ids else [text]

    def literal(text: str) -> str:
        return " ".join(f"<[{ids[piece]}]>" if piece in ids else json.dumps(piece) for piece in pieces(text) if piece)

    def noted(rule: str, name: str) -> str:
        """Says which text leads to the rule, unless JSON in place of the calls could begin with that too."""
        if form.opening.startswith("{") and otherwise is not None:
            return rule
        head = pieces(form.opening + form.before_name + name + form.after_name)
        return note(b"".join(SPECIAL * (piece in ids) + piece.encode() for piece in head)) + rule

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
    for number, (name, schema) in enumerate(schemas.items()):
        rule = f"arguments_{number}"
        if not form.xml:
            rules[noted(rule, name)] = f"%json {json.dumps(schema, ensure_ascii=False, separators=(',', ':'))}"
            continue
        try:
            rules |= arguments_rules(rule, schema)
        except ValueError as error:
            raise ParameterError("tools", f"tools: the parameters of {name} are refused: {error}") from None
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def with_function_names(refusal: str, schemas: Mapping[str, Json]) -> str:
    """Words a refusal of `calls_grammar` for a caller, who knows the functions and not their rules."""
    return re.sub(r"the rule arguments_(\d+)\w*$", lambda rule: f"the function {[*schemas][int(rule[1])]}", refusal)


class ConstrainedCallReader(ToolCallReader):
    """Reads calls that a grammar enforced. They are well formed, so their arguments can stream as they come."""

    def __init__(self, form: ToolFormat, functions: Mapping[str, Json], text_first: bool) -> None:
        super().__init__(form)
        before, after = re.escape(form.opening + form.before_name), re.escape(form.after_name)
        first = "" if form.xml else r"\s*(?=\{)"
        self._head = re.compile(rf"{before}({'|'.join(map(re.escape, functions))}){after}{first}")
        self._functions = functions
        self._text_first = text_first
        self._is_answer = False  # it is JSON in place of calls
        self._arguments: XmlArguments | _JsonArguments | None = None  # of the last call

    def feed(self, piece: str, last: bool) -> tuple[str, list[ToolCall]]:
        text, opening = self._unread + piece, self._format.opening
        if not (self._text_first or self._has_calls or opening.startswith(text[: len(opening)])):
            self._is_answer, self._unread = True, ""
        if self._is_answer:
            return text, []
        content, calls = "", []
        if self._arguments and self._arguments.is_open:
            more, text = self._arguments.read(text)
            calls += [ToolCall("", more)] if more else []
        while not (self._arguments and self._arguments.is_open) and (head := self._head.search(text)):
            content += "" if self._has_calls else self._content(text[: head.start()])
            self._has_calls = True
            self._arguments = XmlArguments(self._functions[head[1]]) if self._format.xml else _JsonArguments()
            start, text = self._arguments.read(text[head.end() :])
            calls.append(ToolCall(head[1], start))
        if self._has_calls:
            self._unread = text
            return content, calls
        return self._up_to_a_call(text, last), calls


class _JsonArguments:
    """Finds the end of a JSON object that arrives in pieces."""

    def __init__(self) -> None:
        self.is_open = True
        self._depth = 0  # of braces
        self._quoted = self._escaped = False

    def read(self, text: str) -> tuple[str, str]:
        """As much of the text as belongs to the object, and the rest."""
        for end, character in enumerate(text, 1):
            if self._escaped or character == "\\":
                self._escaped = not self._escaped
            elif character == '"':
                self._quoted = not self._quoted
            elif not self._quoted and character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self.is_open = False
                    return text[:end], text[end:]
        return text, ""
