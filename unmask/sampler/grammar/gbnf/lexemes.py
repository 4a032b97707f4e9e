"""Finds the loops of a GBNF grammar that llguidance's lexer can match without changing the language.

GBNF has no lexer, so a translation is exact if each character is a lexeme of its own. But masks are many times faster
where a loop, such as the inside of a string, is one lexeme. The lexer never goes back: it ends a lexeme only at a byte
with which no lexeme can go on. So a loop is safe as a lexeme unless, after some text, one byte could both continue that
loop and begin another lexeme. This module looks for such texts in an automaton that accepts at least the language.
"""

from collections import defaultdict
from collections.abc import Iterable

from unmask.sampler.grammar.gbnf.syntax import Character, Reference, Repeat, Rules, references, walk
from unmask.sampler.grammar.graph import Budget, TooCostlyError, by_symbol, reachable, union
from unmask.sampler.grammar.stacks import Stack, expand

MAX_WORK = 150_000  # states made or visited. Past that no loop is a lexeme, which is slower but still exact

State = tuple[Stack, str | Repeat]  # what is left of a rule or a lexeme, and that rule's name or that lexeme's loop


def safe_loops(rules: Rules, regular: set[str]) -> set[Repeat]:
    """The loops that may be lexemes, where no other lexeme holds them. The `regular` rules have no recursion."""
    repeats = (node for rule in rules.values() for node in walk(rule) if isinstance(node, Repeat))
    loops = {node for node in repeats if node.most != 1 and regular.issuperset(references(node))}
    budget = Budget(MAX_WORK)
    try:
        while loops and (unsafe := _Automaton(rules, loops, budget).unsafe_loops()):
            loops -= unsafe  # To take a loop apart makes new ends of lexemes, at which others may be unsafe.
    except TooCostlyError:
        return set()
    return loops


def _first_bytes(character: Character) -> int:
    """The bytes with which it may begin in UTF-8, as bits."""
    ends = ((chr(first).encode()[0], chr(last).encode()[0]) for first, last in character.ranges)
    return union((2 << last) - (1 << first) for first, last in ends)


class _Automaton:
    """A nondeterministic automaton, in which a rule returns to any of its callers and a loop has no counts."""

    def __init__(self, rules: Rules, loops: set[Repeat], budget: Budget) -> None:
        self._rules, self._loops, self._budget = rules, loops, budget
        self._jumps: dict[State, list[State]] = defaultdict(list)  # moves that read nothing
        self._moves: dict[State, tuple[int, State]] = {}  # the first bytes that a state reads, and the state after them
        self._start = frozenset[State]([(((rules["root"], 0),), "root")])
        reachable(self._start, self._add)

    def unsafe_loops(self) -> set[Repeat]:
        """Visits each set of states that a text can lead to."""
        unsafe: set[Repeat] = set()

        def successors(states: frozenset[State]) -> Iterable[frozenset[State]]:
            within = reachable(states, lambda state: self._jumps[state] if isinstance(state[1], Repeat) else ())
            after = reachable((state for state in within if isinstance(state[1], str)), self._jumps.__getitem__)
            self._budget.spend(len(within) + len(after))
            beginning = union(self._moves[state][0] for state in after if state in self._moves)
            for state in within:
                if isinstance(loop := state[1], Repeat) and self._moves.get(state, (0,))[0] & beginning:
                    unsafe.add(loop)
            moves = list(filter(None, map(self._moves.get, within | after)))
            self._budget.spend(len({symbols for symbols, _ in moves}) ** 2 // 4)
            return by_symbol(moves)

        reachable([self._start], successors)
        return unsafe

    def _add(self, state: State) -> list[State]:
        """Adds a state's jumps or its move, and returns the states that those bring in."""
        stack, owner = state
        self._budget.spend(1 + len(stack) // 4)
        if not stack:
            return []
        outer, (part, done) = stack[:-1], stack[-1]
        if isinstance(part, Character):
            self._moves[state] = _first_bytes(part), (outer, owner)
            return [(outer, owner)]
        if isinstance(owner, str) and (isinstance(part, Reference) or part in self._loops):
            callee, body = (part.name, self._rules[part.name]) if isinstance(part, Reference) else (part, part)
            self._jumps[state].append((((body, 0),), callee))
            self._jumps[(), callee].append((outer, owner))
            return [*self._jumps[state], (outer, owner)]
        if isinstance(part, Repeat) and part.most != 1:
            again = (*outer, (part, 1), (part.item, 0))
            ways = [again, outer] if done or not part.least else [again]
        else:
            ways = expand(stack, self._rules)
        self._jumps[state] = [(way, owner) for way in ways]
        return self._jumps[state]
