"""Works out how llguidance's lexer can get out of a terminal.

The lexer reads all the terminals that the parser allows at once; these are each other's *rivals*. It ends them only at
a byte with which none can go on, and never goes back. Two things differ: a lazy terminal that matches *cuts* all others
short, and text that also matches what is ignored counts only as that.

A terminal is *exact* if its automaton matches just its texts, and *rough* if that matches more (see `automata`).

A state's *exits* are the symbols that can begin the next terminal, once this one has been finished in some way. A rival
can only take exits away. So whatever holds with all the rivals that a terminal may have, holds with those that it has.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from unmask.sampler.grammar.graph import Fixpoint, members, reachable, union
from unmask.sampler.grammar.lark.automata import Automata, State
from unmask.sampler.grammar.lark.terminals import JSON_CODE, Terminal

ASCII = 2**128 - 1
_DIGITS = union(1 << byte for byte in b"0123456789")
_AFTER_A_BRACKET = union(1 << byte for byte in b' \t\n\r"{}[]-0123456789tfn')  # in JSON


@dataclass(frozen=True, slots=True)
class Reading:
    """What is known of one terminal beside some rivals."""

    openers: int  # the symbols that begin it, such that it can then be finished
    states: frozenset[tuple[int, int]]  # of each: its exits, and the terminals that the text could still become
    twins: int  # the terminals that may match along with it
    ended_by: int  # the symbols that may end it, where it has not ended by itself
    sudden: int  # the bytes that are a whole match of it, if it is lazy and the lexer could read on


class Lexer:
    def __init__(self, terminals: list[Terminal], automata: Automata, ignores_once: bool) -> None:
        self.terminals, self.automata, self.alphabet = terminals, automata.of, automata.alphabet
        self.numbers = {terminal.name: number for number, terminal in enumerate(terminals)}
        self.ignores_once = ignores_once
        self.skipped, self.json = self._all(lambda each: each.is_skipped), self._all(lambda each: each.is_json)
        self.lazy, self.tokens = self._all(lambda each: each.is_lazy), self._all(lambda each: each.is_token)
        text_tokens = self._all(lambda each: each.takes_text)
        # A token that is text is taken as soon as the terminal before it matches, so then any match may cut.
        self.cutting = self._all(lambda each: bool(text_tokens) or each.is_lazy)
        self.exact = union(1 << number for number, each in enumerate(self.automata) if each.is_exact) & ~text_tokens
        by_first: dict[int, int] = defaultdict(int)
        for number, automaton in enumerate(self.automata):
            by_first[automaton.first] |= 1 << number
        near = {first: union(own for other, own in by_first.items() if other & first) for first in by_first}
        self._near = [near[automaton.first] for automaton in self.automata]
        self._reading = cache(lambda number, rivals: _Reader(self, number, rivals).reading())
        self.start = cache(
            lambda rivals: automata.state_at(frozenset().union(*(self.automata[n].start for n in members(rivals))))
        )

    def read(self, number: int, rivals: int) -> Reading:
        return self._reading(number, self.near(number, rivals) | 1 << number)

    def near(self, number: int, rivals: int) -> int:
        """The other rivals that can begin as this terminal does. The rest never meet it."""
        return rivals & self._near[number] & ~(1 << number)

    def names(self, terminals: int) -> list[str]:
        return [self.terminals[number].name[:100] for number in members(terminals)]

    def can_follow_skipped(self, number: int, rivals: int) -> bool:
        """Whether this terminal can be reached from anywhere within skipped text before it."""
        wanted = self.read(number, rivals).openers | self.going_on_in(1 << number)
        if not self.exact >> number & 1:  # If it does take a symbol from the skipped text, it has been reached too.
            rivals &= ~(1 << number)
        readings = (self.read(skipped, rivals) for skipped in members(rivals & self.skipped))
        return all(exits & wanted for reading in readings for exits, _ in reading.states)

    def going_on_in(self, terminals: int) -> int:
        """Exits that are no symbols: skipped text can also turn out to be the start of these terminals."""
        return (terminals & self.exact) << self.alphabet.all.bit_length()

    def _all(self, holds: Callable[[Terminal], bool]) -> int:
        return union(1 << number for number, terminal in enumerate(self.terminals) if holds(terminal))


class _Reader:
    """Visits the states of one terminal beside its rivals."""

    def __init__(self, lexer: Lexer, number: int, rivals: int) -> None:
        self._lexer, self._bit, self._every_exit = lexer, 1 << number, lexer.alphabet.all
        self._terminal, self._automaton = lexer.terminals[number], lexer.automata[number]
        self._skipped = rivals & lexer.skipped & ~self._bit
        # The states to check are those without skipped text, which is checked by its own reading. The way into the
        # terminal has to work both with and without it.
        starts = [lexer.start(rivals & ~self._skipped)]
        if self._skipped and self._automaton.is_exact and not self._terminal.is_skipped:
            starts.append(lexer.start(rivals))
        self._first = [move for start in starts for move in start.moves if move[1].alive & self._bit]
        self._exits = Fixpoint(self._exact_exits) if self._automaton.is_exact else self._rough_exits

    def reading(self) -> Reading:
        states = reachable((state for _, state in self._first), self._onward)
        open_states = [state for _, state in self._first if self._exits(state) and not self._is_cut(state)]
        own = [*open_states, *(state for state in states if not state.alive & self._skipped)]
        closed = union(symbols for symbols, state in self._first if self._is_cut(state) or not self._exits(state))
        if not self._automaton.is_exact:
            skips = 0 if self._terminal.is_skipped else self._lexer.start(self._skipped).taken()
            closed = self._lexer.alphabet.by_first_byte(closed | skips)
        matches = [state for state in states if state.matched & self._bit]
        unfinished = [state for state in matches if state.taken() and not self._terminal.is_lazy]
        sudden = (symbols for symbols, state in self._first if self._has_ended(state) and state.taken())
        return Reading(
            openers=self._automaton.first & ~closed,
            states=frozenset((self._exits(state), self._others(state)) for state in own),
            twins=self._bit | union(map(self._ending, matches)),
            ended_by=union(~state.taken(self._bit & self._lexer.exact) for state in unfinished),
            sudden=0 if self._terminal.is_token else ASCII & union(sudden),
        )

    def _onward(self, state: State) -> list[State]:
        """The next states in which this terminal is still being read."""
        is_over = self._has_ended(state) and self._automaton.is_exact
        return [] if is_over or self._is_alone(state) else [to for _, to in state.moves if to.alive & self._bit]

    def _exact_exits(self, state: State) -> int:
        if self._is_alone(state):
            return self._every_exit
        exits = self._exits_here(state)
        onward = self._onward(state)
        if self._terminal.is_skipped:  # More may be skipped, as a line break is after a comment.
            again = () if self._lexer.ignores_once else self._first
            onward += [first for symbols, first in again if symbols & exits]
            left = (to for _, to in state.moves if not to.alive & self._bit)
            exits |= self._lexer.going_on_in(union(to.matched & self._lexer.lazy or to.alive for to in left))
        return exits | union(self._exits(to) for to in onward if not self._is_cut(to))

    def _rough_exits(self, state: State) -> int:
        """The exits of a rough terminal, where it is not known which moves are real.

        An answer can go on in some way to a real match, so each match needs exits of its own. If the terminal is
        finite, it can go on until the terminal takes no more.
        """
        if self._is_at_risk(state):
            return self._exits_here(state) if self._automaton.ends_anywhere else 0
        if not state.matched & self._bit:
            return self._every_exit
        if self._terminal.is_json:  # If a number does take a point or an `e`, it can end before the next one.
            return self._exits_here(state, ~self._bit) & ~(state.taken(self._bit) & _DIGITS)
        return self._exits_here(state, ~self._bit if self._automaton.is_finite else -1)

    def _exits_here(self, state: State, takers: int = -1) -> int:
        """The exits without reading on: the symbols that none of the `takers` goes on with. -1 is all terminals."""
        if self._has_ended(state):
            return self._every_exit
        if not state.matched & self._bit or state.matched & self._skipped:
            return 0
        return self._every_exit & ~self._lexer.alphabet.by_first_byte(state.taken(takers))

    def _is_at_risk(self, state: State) -> bool:
        """Whether to read on may lose this terminal to a rival."""
        if self._terminal.max_tokens and state.alive != self._bit:
            return True
        if self._is_in_bracket(state) and state.alive & ~self._lexer.json:
            return True
        return any(map(self._is_cut, self._onward(state)))

    def _ending(self, state: State) -> int:
        """The terminals that may end here with more to come. One that takes any text cannot, unless a token follows."""
        lexer, text = self._lexer, self._lexer.alphabet.text
        greedy = members(state.matched & lexer.exact & ~lexer.lazy & ~self._bit)
        if lexer.tokens or state.matched & lexer.lazy:
            return state.matched
        return state.matched & ~union(1 << rival for rival in greedy if not text & ~state.taken(1 << rival))

    def _others(self, state: State) -> int:
        """The terminals that the answer could finish in place of this one."""
        if self._is_in_bracket(state) and state.matched and _AFTER_A_BRACKET & ~state.taken():
            return 0  # The JSON and a rival would both go on, and the JSON's terminals are not known.
        going_on = state.matched & self._lexer.lazy if self._has_ended(state) else state.alive
        return self._bit | going_on & self._lexer.exact

    def _is_cut(self, state: State) -> bool:
        """Whether a rival's match ends this terminal before it has matched."""
        rivals = state.matched & ~self._bit
        if self._terminal.is_token:  # Only one of the terminals that name a token gets it.
            return bool(rivals & self._lexer.tokens)
        return bool(rivals & self._lexer.cutting) and not (self._has_ended(state) and self._automaton.is_exact)

    def _has_ended(self, state: State) -> bool:
        return self._terminal.is_lazy and bool(state.matched & self._bit)

    def _is_alone(self, state: State) -> bool:
        """A string that has no rival left is read to its end, so its other states need no visit."""
        return self._terminal.is_literal and state.alive == self._bit

    def _is_in_bracket(self, state: State) -> bool:
        """Whether this is `%json` that has just opened an object or array, whose insides are not followed."""
        return self._terminal.is_json and bool(state.taken(self._bit) & self._lexer.alphabet.span(JSON_CODE, JSON_CODE))
