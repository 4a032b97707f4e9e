"""Cuts a Lark grammar's rules into pairs, and finds the terminals that the parser may allow at the same time.

A *row* is the leaves that the parser may allow at one point of the text. It has all that any text could bring there.
"""

from dataclasses import dataclass, field
from functools import cache

from unmask.sampler.grammar.gbnf.syntax import Choice, Node, Reference, Repeat, Rules, Sequence, references
from unmask.sampler.grammar.graph import Fixpoint, members, union
from unmask.sampler.grammar.lark.lexer import Lexer, Reading
from unmask.sampler.grammar.lark.parameters import MAYBE
from unmask.sampler.grammar.lark.syntax import IGNORED, ROOT
from unmask.sampler.grammar.lark.terminals import END, JSON_SPACE

# A rule with few names, counting those of its own rules, is copied to each of its uses. Otherwise all that follows a
# rule such as `space` anywhere would count as rivals.
MAX_COPIED_NAMES, MAX_COPIES = 16, 2000

_EMPTY = 1  # in a set of leaves, whose bits begin at 2


@dataclass(slots=True, eq=False)
class Part:
    """A choice of sequences of at most two parts."""

    options: list[tuple["Part", ...]] = field(default_factory=list)
    is_doubtful: bool = False  # It stands for an `%if` that may or may not hold.
    # Where it is used: in which part, in which of that part's options, and at which index.
    uses: list[tuple["Part", tuple["Part", ...], int]] = field(default_factory=list)


@dataclass(slots=True, eq=False, kw_only=True)
class Leaf(Part):
    """One place where a terminal stands."""

    terminal: int
    bit: int


class Parts:
    def __init__(self, rules: Rules, lexer: Lexer, skips_first: bool) -> None:
        """`skips_first` allows ignored text before the first terminal."""
        self._rules, self._lexer = rules, lexer
        self._leaves: list[Leaf] = []
        self._leaves_by_terminal = [0] * len(lexer.terminals)
        self._leaves_of = cache(lambda terminals: union(self._leaves_by_terminal[n] for n in members(terminals)))
        self._terminals_of = cache(lambda leaves: union(1 << leaf.terminal for leaf in self._among(leaves)))
        self._ignored = self._leaf(IGNORED).bit if IGNORED in lexer.numbers else 0
        self._json_space, self._end = self._leaf(JSON_SPACE).bit, self._leaf(END)

        self._shared: dict[str, Part] = {}  # the rules that are not copied
        self._unread: list[str] = []
        self._copies, self._size = 0, Fixpoint(self._find_size)
        self.root = _choice((self._part(Reference(ROOT), self._end),))  # Nothing leads back to it.
        for name in self._unread:
            _add(self._shared[name], (self._part(rules[name], _choice(())),))
        self.used_leaves = [leaf for leaf in self._leaves if leaf.uses]

        self._first, self.follow = Fixpoint(self._find_first), Fixpoint(self._find_follow)
        self._following = cache(lambda leaves: union(map(self.follow, self._among(leaves))))
        self._first_row = self._with_ignored(self._first(self.root)) if skips_first else self._first(self.root)
        self._row = Fixpoint(self._find_row)
        self.reading = cache(self._read)

    def rivals(self, leaf: Leaf) -> int:
        """All the terminals that may be allowed where this leaf is, with its own."""
        return self._terminals_of(self._row((leaf, False)))

    def rough_rivals(self, leaf: Leaf) -> int:
        """The rivals that are not followed exactly, where both they and the leaf are plain text."""
        lexer = self._lexer
        plain = ~(lexer.json | lexer.tokens | lexer.skipped)
        return lexer.near(leaf.terminal, self.rivals(leaf)) & plain & ~lexer.exact if plain >> leaf.terminal & 1 else 0

    def reading_without_rough(self, leaf: Leaf) -> Reading:
        return self._lexer.read(leaf.terminal, self.rivals(leaf) & ~self.rough_rivals(leaf))

    def after(self, leaf: Leaf) -> int:
        """The terminals that can come next."""
        return self._terminals_of(self.follow(leaf))

    def skips_after(self, leaf: Leaf) -> bool:
        return bool(self._row((leaf, True)) & (self._ignored | self._json_space))

    def _read(self, leaf: Leaf) -> Reading:
        return self._lexer.read(leaf.terminal, self.rivals(leaf))

    def _part(self, node: Node, then: Part) -> Part:
        """The node and then that part. So what is optional becomes a choice that includes what follows it."""
        match node:
            case Reference(name) if name == MAYBE:
                return _choice((Part([()], is_doubtful=True), then))
            case Reference(name) if name not in self._rules:
                part = _choice((leaf := self._leaf(name), then))
                return _choice((part,), (then,)) if self._lexer.automata[leaf.terminal].can_be_empty else part
            case Reference(name) if self._copies < MAX_COPIES and self._size(name).bit_count() <= MAX_COPIED_NAMES:
                self._copies += 1
                return self._part(self._rules[name], then)
            case Reference(name):
                if name not in self._shared:
                    self._shared[name] = Part()
                    self._unread.append(name)
                return _choice((self._shared[name], then))
            case Sequence(items) | Choice((_,) as items):
                for item in reversed(items):
                    then = self._part(item, then)
                return then
            case Choice(items):
                return _choice(*((self._part(item, then),) for item in items))
            case Repeat(item, 0, 1):
                return _choice((self._part(item, then),), (then,))
            case Repeat(item, 0 | 1 as least, None):
                loop = _choice((then,))
                _add(loop, (part := self._part(item, loop),))
                return part if least else loop
            case Repeat(item, least, most):
                part = self._part(item, _choice(()))
                if most is None:
                    _add(rest := _choice((then,)), (part, rest))
                else:
                    rest = _choice((_repeated(_choice((), (part,)), most - least), then))
                return _choice((_repeated(part, least), rest))
        raise AssertionError(node)

    def _leaf(self, name: str) -> Leaf:
        self._leaves.append(leaf := Leaf(terminal=self._lexer.numbers[name], bit=2 << len(self._leaves)))
        self._leaves_by_terminal[leaf.terminal] |= leaf.bit
        return leaf

    def _among(self, leaves: int) -> list[Leaf]:
        return [self._leaves[number] for number in members(leaves >> 1)]

    def _find_size(self, name: str) -> int:
        """Counts the names in the rule and in its rules, up to one too many. A fixpoint needs the count as bits."""
        names = references(self._rules[name])
        size = len(names) + sum(self._size(used).bit_count() for used in names if used in self._rules)
        return (1 << min(size, MAX_COPIED_NAMES + 1)) - 1

    def _find_first(self, part: Part) -> int:
        """The leaves that can begin it."""
        return union(self._first_of(option, _EMPTY) for option in part.options)

    def _find_follow(self, part: Part) -> int:
        """The leaves that can come next."""
        return union(self._first_of(option[place + 1 :], self.follow(user)) for user, option, place in part.uses)

    def _first_of(self, parts: tuple[Part, ...], after: int) -> int:
        for part in reversed(parts):
            first = part.bit if isinstance(part, Leaf) else self._first(part)
            after = first & ~_EMPTY | (after if first & _EMPTY else 0)
        return after

    def _find_row(self, key: tuple[Part, bool]) -> int:
        """The leaves that may be allowed where the part begins, or with True, where it ends."""
        part, is_at_end = key
        if not is_at_end:
            before = (self._row((option[0], True) if place else (user, False)) for user, option, place in part.uses)
            return self._first_row if part is self.root else union(before)
        if not isinstance(part, Leaf):
            return union(self._row((option[-1], True) if option else (part, False)) for option in part.options)
        if not (row := self._row((part, False))):
            return 0
        twins = self._read(part).twins  # The parser also goes on from any other leaf that matches the same text.
        after = self._with_ignored(self._following(row & self._leaves_of(twins)))
        is_between_json = twins & self._lexer.json and after & self._leaves_of(self._lexer.json)
        return after | self._json_space if is_between_json else after

    def _with_ignored(self, row: int) -> int:
        """Nothing is ignored where only JSON or the end can come."""
        return row | self._ignored if row & ~self._end.bit & ~self._leaves_of(self._lexer.json) else row


def _repeated(part: Part, count: int) -> Part:
    """It is made of two equal halves, so that a high count takes few parts."""
    if count < 2:
        return part if count else _choice(())
    half = _repeated(part, count // 2)
    halves = _choice((half, half))
    return _choice((halves, part)) if count % 2 else halves


def _choice(*options: tuple[Part, ...]) -> Part:
    part = Part()
    for option in options:
        _add(part, option)
    return part


def _add(part: Part, option: tuple[Part, ...]) -> None:
    part.options.append(option)
    for place, inner in enumerate(option):
        inner.uses.append((part, option, place))
