"""Finds an answer's place in a GBNF grammar or a regex, so that answers at the same place can share a mask.

llguidance does not say which state it is in, so the text is also followed here. A *stack* is one way to have read it:
the parts of the grammar that are still open, innermost last. Texts with the same stacks have the same continuations.
"""

from bisect import bisect
from codecs import utf_8_decode
from collections.abc import Hashable
from contextlib import suppress

from unmask.config.structured import StructuredOutputsParams
from unmask.sampler.grammar.gbnf.regexes import has_unicode_classes, regex_to_gbnf
from unmask.sampler.grammar.gbnf.syntax import Character, Choice, Node, Reference, Repeat, read_rules, walk

# Past these limits an answer has no place, and makes its own masks.
MAX_GBNF, MAX_REGEX = 2**14, 2**11  # characters
MAX_OPEN = 64  # parts in all of a place's stacks
MAX_WORK = 2048  # stacks and ranges that are tried for one character

MAX_MOVES = 2**13  # that are remembered, over all grammars. One takes at most 7 kB.

Stack = tuple[int, ...]  # for each open part, its number and how many of its items are read
Place = tuple[frozenset[Stack], bytes]  # with the bytes of an unfinished character

_moves: dict[tuple[object, frozenset[Stack], int], frozenset[Stack]] = {}  # by grammar, stacks and kind of character


class Stacks:
    """The outline of a grammar: it says where each text leads."""

    def __init__(self, gbnf: str, is_ascii: bool = False) -> None:
        """With `is_ascii`, the grammar is right only about ASCII, so no other character leads to a place."""
        rules = read_rules(gbnf)
        self._id, self._is_ascii = object(), is_ascii
        self._parts = [part for rule in rules.values() for part in walk(rule)]
        numbers = {id(part): number for number, part in enumerate(self._parts)}
        self._items = [[numbers[id(item)] for item in _items(part, rules)] for part in self._parts]
        # The grammar cannot tell apart the characters between two of these, which are therefore of one kind.
        ranges = {each for part in self._parts if isinstance(part, Character) for each in part.ranges}
        self._bounds = sorted({code for first, last in ranges for code in (first, last + 1)})
        self.start: Place = frozenset({(numbers[id(rules["root"])], 0)}), b""

    def after(self, place: Place, more: bytes) -> Place | None:
        stacks, unfinished = place
        if self._is_ascii and not more.isascii():
            return None
        more = unfinished + more
        text, size = utf_8_decode(more, "surrogateescape")
        for code in map(ord, text):
            move = self._id, stacks, bisect(self._bounds, code)
            if (known := _moves.get(move)) is None:
                if len(_moves) >= MAX_MOVES:
                    _moves.clear()
                known = _moves[move] = self._read(stacks, code)
            if not (stacks := known):
                return None
        return stacks, more[size:]

    def key(self, place: Place) -> Hashable | None:
        return place

    def _read(self, stacks: frozenset[Stack], code: int) -> frozenset[Stack]:
        """The stacks after one more character. There are none if they would pass a limit."""
        left, tried, found, work = list(stacks), set[Stack](), set[Stack](), 0
        while left:
            if not (stack := left.pop()) or stack in tried:
                continue
            tried.add(stack)
            part = self._parts[stack[-2]]
            work += len(part.ranges) if isinstance(part, Character) else 1 + len(self._items[stack[-2]])
            if work > MAX_WORK or len(stack) > 2 * MAX_OPEN:
                return frozenset()
            if not isinstance(part, Character):
                left += self._expand(stack)
            elif any(first <= code <= last for first, last in part.ranges):
                found.add(stack[:-2])
        return frozenset(found if sum(map(len, found)) <= 2 * MAX_OPEN else ())

    def _expand(self, stack: Stack) -> list[Stack]:
        """The ways in which the innermost part can end, or open its next item."""
        outer, (number, done) = stack[:-2], stack[-2:]
        part, items = self._parts[number], self._items[number]
        if isinstance(part, Choice):
            return [(*outer, item, 0) for item in items]
        if isinstance(part, Repeat):
            count = done + 1 if part.most else min(done + 1, part.least)  # Without a limit, more makes no difference.
            ways = [] if done == part.most else [(*outer, number, count, items[0], 0)]
            return [*ways, outer] if done >= part.least else ways
        if done + 1 < len(items):
            return [(*outer, number, done + 1, items[done], 0)]
        return [(*outer, items[-1], 0) if items else outer]  # A last item takes its part's place on the stack.


def stacks_of(params: StructuredOutputsParams) -> Stacks | None:
    """None unless the form is a small GBNF grammar or a plain regex."""
    with suppress(ValueError):
        if params.regex and len(params.regex) <= MAX_REGEX:
            return Stacks(regex_to_gbnf(params.regex), is_ascii=has_unicode_classes(params.regex))
        if params.grammar and len(params.grammar) <= MAX_GBNF:
            return Stacks(params.grammar.removeprefix("\ufeff"))
    return None


def _items(part: Node, rules: dict[str, Node]) -> tuple[Node, ...]:
    match part:
        case Character():
            return ()
        case Reference(name):
            return (rules[name],)
        case Repeat(item):
            return (item,)
    return part.items
