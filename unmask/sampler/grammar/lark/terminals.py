"""Reads each terminal of a Lark grammar into a tree over characters."""

import json
import re
import sys
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from unmask.sampler.grammar.gbnf.syntax import Character, Choice, Node, Repeat, Sequence, gaps
from unmask.sampler.grammar.graph import reachable
from unmask.sampler.grammar.lark.regexes import character_of, read_regex
from unmask.sampler.grammar.lark.syntax import IGNORED, Lark, read_choice
from unmask.sampler.grammar.limits import byte_matcher, schema_matcher
from unmask.sampler.grammar.schema import enforceable

MAX_COUNT = 100  # A terminal with a higher count is not followed exactly.

END = "the end"  # the terminal that follows `start`
JSON_SPACE = "JSON's white space"  # llguidance skips it between two `%json`, as it does what is ignored

# Code points past Unicode stand for what is not text: the end of the answer, all of a JSON object or array after its
# first bracket, a byte that is not UTF-8, which only `~` matches, and then each token by its id.
END_CODE, JSON_CODE, INVALID_CODE, TOKEN_CODE = range(sys.maxunicode + 1, sys.maxunicode + 5)
LAST_CODE = 2**32
ANY_TEXT = Character(((0, sys.maxunicode),))

_INT, _DECIMAL = "[0-9]+", r"([0-9]+\.[0-9]*|\.[0-9]+)"
_EXPONENT = f"[eE][+-]?{_INT}"
_FLOAT = f"({_DECIMAL}({_EXPONENT})?|{_INT}{_EXPONENT})"
_COMMON = {"INT": _INT, "DECIMAL": _DECIMAL, "_EXP": _EXPONENT, "FLOAT": _FLOAT, "NUMBER": f"({_INT}|{_FLOAT})"}
_COMMON |= {f"SIGNED_{name}": f"[+-]?{_COMMON[name]}" for name in ("INT", "FLOAT", "NUMBER")}
_COMMON |= {"DIGIT": "[0-9]", "HEXDIGIT": "[0-9A-Fa-f]", "LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]"}
_COMMON |= {"LETTER": "[A-Za-z]", "WORD": "[A-Za-z]+", "CNAME": "[A-Za-z_][A-Za-z0-9_]*"}
_COMMON |= {"WS": r"[ \t\f\r\n]+", "WS_INLINE": r"[ \t]+", "CR": r"\r", "LF": r"\n", "NEWLINE": r"(\r?\n)+"}
_COMMON |= {"SH_COMMENT": "#.*", "CPP_COMMENT": r"\/\/.*", "SQL_COMMENT": "--.*"}
_COMMON |= {"C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/", "ESCAPED_STRING": r'"(\\.|[^"\\])*"'}


@dataclass(frozen=True, slots=True, eq=False)
class Terminal:
    name: str
    tree: Node
    is_exact: bool = True  # Otherwise the tree matches more than the terminal does.
    is_literal: bool = False
    is_lazy: bool = False  # It ends at its first match, and so does any other that is being read.
    max_tokens: int = 0  # after which it is cut off, if not 0
    stop: str | None = None  # the terminal that it ends with, if that was given by `stop=`
    is_json: bool = False
    is_token: bool = False
    takes_text: bool = False  # It names tokens that are text, which no other terminal then gets.

    @property
    def is_skipped(self) -> bool:
        return self.name in (IGNORED, JSON_SPACE)


class Terminals:
    def __init__(self, lark: Lark, special: Mapping[int, str]) -> None:
        self._lark, self._special = lark, special
        self._definitions = lark.terminals | {name: [f"/{_COMMON[own]}/"] for name, own in lark.imports.items()}
        self._definitions[JSON_SPACE] = [r"/[ \t\n\r]+/"]
        self._tree = cache(self._read_tree)

    def read(self, name: str) -> Terminal:
        if name == END:
            return Terminal(name, _code(END_CODE), is_literal=True)
        if name.startswith("%json"):
            return Terminal(name, _json_tree(), is_exact=False, is_json=True)
        if name.startswith("<"):
            return self._token(name)
        max_tokens, is_lazy = self._lark.max_tokens.get(name, 0), name in self._lark.lazy
        is_literal = name[0] == '"' and not name.endswith("i")
        stop = self._lark.stops.get(name)
        return Terminal(name, self._tree(name), not max_tokens, is_literal, is_lazy, max_tokens, stop)

    def beginning(self, terminal: Terminal) -> tuple[int, bool]:
        """The bytes that can begin a terminal of text, as bits, and whether it can be empty. llguidance is asked."""
        if terminal.is_json:
            schema = json.loads(terminal.name.removeprefix("%json"))
            kind = schema.get("type") if isinstance(schema, dict) else None
            if kind in ("object", "array"):  # This spares a second compilation.
                return 1 << ord("{" if kind == "object" else "["), False
            matcher = schema_matcher(enforceable(schema, True, set()))
        else:
            used = reachable([terminal.name], lambda name: self._definitions.get(name, ()))
            names = {name: f"T{number}" for number, name in enumerate(used) if name in self._definitions}
            lines = [["start:", terminal.name], *([f"{names[name]}:", *self._definitions[name]] for name in names)]
            matcher = byte_matcher("\n".join(" ".join(names.get(token, token) for token in line) for line in lines))
        can_be_empty = matcher.is_accepting()
        return int.from_bytes(matcher.compute_bitmask(), "little") >> 1 & 2**256 - 1, can_be_empty

    def _token(self, name: str) -> Terminal:
        if not name.startswith("<["):
            spans = [(token, token) for token, own in self._special.items() if own == name]
        else:
            listed = (span.strip("-").split("-") for span in re.findall(r"[\d-]+", name))
            spans = sorted((int(span[0]), int(span[-1])) for span in listed)
        takes_text = name[2] in "*^" or not all(n in self._special for a, b in spans for n in range(a, b + 1))
        if name[2] in "*^":
            spans = gaps(spans, LAST_CODE - TOKEN_CODE)
        tree: Node = Character(tuple((TOKEN_CODE + first, TOKEN_CODE + last) for first, last in spans if first <= last))
        tree = Choice((tree, ANY_TEXT)) if takes_text else tree
        return Terminal(name, tree, is_lazy=True, is_token=True, takes_text=takes_text)

    def _read_tree(self, token: str) -> Node:
        if token in self._definitions:
            pieces = self._definitions[token]
            return read_choice(deque(each if each[0] in "()[]|&~*+?{" else self._tree(each) for each in pieces))
        if token.startswith("%regex"):  # substrings of the texts that it lists
            (texts,) = json.loads(token.removeprefix("%regex")).values()
            return _some_of(Choice(tuple(map(_character, dict.fromkeys("".join(texts))))), is_finite=True)
        try:
            return _written_tree(token)
        except ValueError:  # classes that are nested three deep
            return _some_of(ANY_TEXT, is_finite=False)


def _written_tree(token: str) -> Node:
    """The tree of a regex, a string or a range."""
    if token.startswith("/"):
        pattern, flags = token[1:].rsplit("/", 1)
        return read_regex(pattern, flags, character_of)
    if not (string := re.fullmatch(r'"((?:[^"\\]|\\.)*)"(i?)', token)):
        return character_of(token)
    text = json.loads('"' + re.sub(r"\\(x)|\\.", lambda it: r"\u00" if it[1] else it[0], string[1]) + '"')
    if string[2]:
        return Sequence(tuple(_in_any_case(character) for character in text))
    return Sequence(tuple(map(_character, text)))


def _in_any_case(character: str) -> Character:
    return character_of(f"/(?i){character}/") if character.lower() != character.upper() else _character(character)


@cache
def _json_tree() -> Node:
    """Any JSON value. Those that the schema has none of are told by their first character."""
    number = rf"-?{_INT}(\.{_INT})?({_EXPONENT})?"
    scalar = read_regex(f"{number}|{_COMMON['ESCAPED_STRING']}|true|false|null", "", character_of)
    return Choice((scalar, Sequence((character_of(r"/[{\[]/"), _code(JSON_CODE)))))


def _some_of(characters: Node, is_finite: bool) -> Node:
    """Stands for unknown texts of these characters. Its count is too high to follow, so it is read as any count."""
    return Repeat(Repeat(characters, 0, 1), MAX_COUNT + 1, MAX_COUNT + 1 if is_finite else None)


def _character(character: str) -> Character:
    return _code(ord(character))


@cache
def _code(code: int) -> Character:
    return Character(((code, code),))
