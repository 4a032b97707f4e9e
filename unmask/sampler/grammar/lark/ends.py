"""Refuses a Lark grammar unless an answer can be finished from wherever it is.

No test can be exact, since what the lexer reads depends on all that an ambiguous grammar allows. This one asks a little
more than is needed: that each way to read a text can be finished, or else an alternative that began at the same place.

Each different set of exits from a terminal (see `lexer`) gets a bit. A *goal* has the bits of those with which the rest
of the answer can be written. Goals are worked out backwards from the end, and each leaf has to meet its own. In
`/[a-z]+/ "x"`, the regex's exits are all symbols but the letters. Its goal has only the sets with x, so it is stuck.
"""

from collections.abc import Iterator, Mapping
from functools import cache

from unmask.sampler.grammar.gbnf.syntax import references, refuse_endless
from unmask.sampler.grammar.graph import Fixpoint, members, reachable, union
from unmask.sampler.grammar.lark.automata import Automata
from unmask.sampler.grammar.lark.faults import refuse_faults
from unmask.sampler.grammar.lark.lexer import Lexer
from unmask.sampler.grammar.lark.misread import refuse_misread_calls
from unmask.sampler.grammar.lark.parameters import MAYBE
from unmask.sampler.grammar.lark.parts import Leaf, Part, Parts
from unmask.sampler.grammar.lark.syntax import IGNORED, MAX_VALUES, ROOT, Lark, read_lark
from unmask.sampler.grammar.lark.terminals import END, JSON_SPACE, Terminals

_SKIPPING = 1  # in a goal: the rest can also be written from within any text that is skipped here
_PROBE = 2  # a goal that no leaf can meet, so it is kept only by a part that can be empty

_SWALLOWS = (
    "an answer might never end after {}, which can swallow what must follow: Lark's lexer takes the longest match,"
    " and goes by a character's first byte. Keep that text out of it, use a rule with [lazy] or suffix=, or write GBNF"
)


def refuse_dead_ends(text: str, special: Mapping[int, str]) -> None:
    """`special` has the names of the special tokens. Raises a `ValueError` that names the rule or terminal at fault."""
    lark = read_lark(text)
    lexer, skips_first = _lexer_of(lark, special), bool(lark.options.get("allow_initial_skip"))
    parts = Parts(lark.rules, lexer, skips_first)
    refuse_faults(parts, lexer)
    refuse_misread_calls(lark.general_rules, lexer)
    check = _Check(parts, lexer)
    if not check.passes(skips_first):
        refuse_endless(lark.rules, ROOT)
        if reason := check.reason():
            raise ValueError(reason)
        if any(MAYBE in references(rule) for rule in lark.rules.values()):
            raise ValueError(f"its parameters take over {MAX_VALUES:,} values, so each rule needs an end without %if")
        raise ValueError("an answer might never end from the rule start: what must follow matches nothing")


def _lexer_of(lark: Lark, special: Mapping[int, str]) -> Lexer:
    used = [name for rule in lark.rules.values() for name in references(rule) if name not in lark.rules]
    used += [lark.stops[name] for name in used if name in lark.stops]
    names = dict.fromkeys([END, JSON_SPACE, *used, *lark.terminals.keys() & {IGNORED}])
    reader = Terminals(lark, special)
    terminals = [reader.read(name) for name in names if name != MAYBE]
    return Lexer(terminals, Automata(terminals, reader.beginning), bool(lark.options.get("ignore_once")))


class _Check:
    def __init__(self, parts: Parts, lexer: Lexer) -> None:
        self._parts, self._lexer = parts, lexer
        readings = {*map(parts.reading, parts.used_leaves), *map(parts.reading_without_rough, parts.used_leaves)}
        all_exits = {lexer.alphabet.all, *(exits for reading in readings for exits, _ in reading.states)}
        self._bits = {exits: 4 << number for number, exits in enumerate(sorted(all_exits))}
        self._needs, self._entry = cache(self._find_needs), cache(self._find_entry)
        self._offering = cache(lambda symbols: union(bit for exits, bit in self._bits.items() if exits & symbols))
        self._goals = Fixpoint(self._find_goal)
        self._stuck: list[tuple[Leaf, int]] = []  # each leaf that misses its goal, with that

    def passes(self, skips_first: bool) -> bool:
        whole = self._parts.root, union(self._bits.values()) | _SKIPPING
        reachable([whole], self._check_row)
        at_start = self._bits[self._lexer.alphabet.all] | (_SKIPPING if skips_first else 0)
        return not (self._stuck or at_start & ~self._before(*whole))

    def reason(self) -> str | None:
        """Why it has not passed. A leaf with an empty goal is not named, since the fault lies after it."""
        lexer, parts = self._lexer, self._parts
        for leaf, goal in self._stuck:
            if goal & ~_SKIPPING:
                missed = [others for exits, others in parts.reading(leaf).states if not goal & self._bits[exits]]
                (name,) = lexer.names(1 << leaf.terminal)
                rivals = lexer.names(union(missed) & ~(1 << leaf.terminal) | parts.rough_rivals(leaf))
                return _SWALLOWS.format(" or ".join([name, *rivals[:2]]) if missed else f"{name} and {IGNORED}d text")
        following = union(parts.follow(leaf) for leaf, _ in self._stuck)
        for leaf in parts.used_leaves:
            if following & leaf.bit and not parts.reading(leaf).openers:
                (name,) = lexer.names(1 << leaf.terminal)
                return f"an answer might never end before {name}, which matches nothing, or is read as something else"
        return None

    def _before(self, part: Part, goal: int) -> int:
        """The goal where the part begins, given the one where it ends."""
        if not goal or part.is_doubtful:
            return 0
        if isinstance(part, Leaf):
            return 0 if self._needs(part) & ~goal else self._entry(part)
        return self._goals((part, goal))

    def _find_goal(self, key: tuple[Part, int]) -> int:
        found = 0
        for option in key[0].options:
            goal = key[1]
            for inner in reversed(option):
                goal = self._before(inner, goal)
            found |= goal
        return found

    def _find_needs(self, leaf: Leaf) -> int:
        """What its goal must have, so that the answer can go on from each of its states."""
        return _SKIPPING | union(self._bits[exits] for exits, _ in self._parts.reading(leaf).states)

    def _find_entry(self, leaf: Leaf) -> int:
        """The sets of exits that lead into the leaf, at once or by way of ignored text."""
        lexer, rivals, symbols = self._lexer, self._parts.rivals(leaf), self._parts.reading(leaf).openers
        if not lexer.can_follow_skipped(leaf.terminal, rivals):
            return self._offering(symbols)
        if lexer.names(skipped := rivals & lexer.skipped) == [IGNORED]:  # JSON's white space would take its place.
            symbols |= lexer.read(next(members(skipped)), rivals).openers
        return self._offering(symbols) | _SKIPPING

    def _check_row(self, key: tuple[Part, int]) -> list[tuple[Part, int]]:
        """Checks the leaves that can begin a part, and returns the parts that begin later within it.

        A part that begins here in several ways, as a left recursive one does, may end in any of them.
        """
        goals, pending = dict([key]), [key[0]]
        for part in pending:
            for inner, goal in self._openings(part, goals[part]):
                if inner not in goals or goal & ~goals[inner]:
                    goals[inner] = goals.get(inner, 0) | goal
                    pending.append(inner)
        leaves = {leaf: goal for leaf, goal in goals.items() if isinstance(leaf, Leaf)}
        good = union(1 << leaf.terminal for leaf, goal in leaves.items() if not self._needs(leaf) & ~goal)
        self._stuck += [(leaf, goal) for leaf, goal in leaves.items() if not self._can_end(leaf, goal, good)]
        return [(option[1], goal) for part, goal in goals.items() for option in part.options if len(option) == 2]

    def _openings(self, part: Part, goal: int) -> Iterator[tuple[Part, int]]:
        """The parts that begin where this one does, each with its goal."""
        for option in filter(None, part.options):
            yield option[0], self._before(option[1], goal) if len(option) == 2 else goal
            if len(option) == 2 and self._before(option[0], _PROBE):
                yield option[1], goal

    def _can_end(self, leaf: Leaf, goal: int, good: int) -> bool:
        """Whether each of its states meets the goal, or is also within one of the `good` terminals beside it.

        It is not known which states are within a rough rival. But if that is good, only the text after it has dropped
        out matters, which is read as if it had not been there.
        """
        if not self._needs(leaf) & ~goal:
            return True
        parts = self._parts
        reading = parts.reading(leaf) if parts.rough_rivals(leaf) & ~good else parts.reading_without_rough(leaf)
        states = [(self._bits[exits], others) for exits, others in reading.states]
        if states and parts.skips_after(leaf):
            states.append((_SKIPPING, 1 << leaf.terminal))
        return all(goal & bit or others & good for bit, others in states)
