"""Refuses the Lark grammars under which llguidance fails on some valid text, which ends an answer with `error`."""

from unmask.sampler.grammar.graph import members, reachable, union
from unmask.sampler.grammar.lark.automata import State
from unmask.sampler.grammar.lark.lexer import ASCII, Lexer
from unmask.sampler.grammar.lark.parts import Leaf, Parts
from unmask.sampler.grammar.lark.syntax import IGNORED
from unmask.sampler.grammar.lark.terminals import END


def refuse_faults(parts: Parts, lexer: Lexer) -> None:
    """Raises a `ValueError` that names the terminal."""
    for leaf in parts.used_leaves:
        terminal, rivals = lexer.terminals[leaf.terminal], parts.rivals(leaf)
        if terminal.is_json and IGNORED in lexer.names(rivals):
            raise ValueError(
                f"an answer could not go on after {IGNORED}d text where %json or another terminal may come next."
                " Write that space into the rules"
            )
        near = members(lexer.near(leaf.terminal, rivals))
        if terminal.max_tokens and any(_may_end_at(lexer, rival, terminal.max_tokens) for rival in near):
            raise ValueError(
                f"an answer could not go on if {terminal.name} reached its max_tokens just as another terminal ends."
                " Let them begin differently"
            )
        if terminal.is_lazy and lexer.automata[leaf.terminal].can_be_empty:
            raise ValueError(f"the lazy rule {terminal.name} must not match empty text")
        if terminal.stop and _misreads_stop(lexer, terminal.stop, parts.after(leaf)):
            raise ValueError(
                f"an answer could not go on after the rule {terminal.name}, since its stop= begins what follows."
                " Use suffix=, and take that text out of what follows"
            )
        if terminal.is_lazy and _matches_too_soon(leaf, parts, lexer):
            raise ValueError(
                f"an answer could not go on if the lazy rule {terminal.name} matched the very character that ends the"
                " terminal before it. Let it need two characters, or put a fixed string before it"
            )


def _may_end_at(lexer: Lexer, terminal: int, tokens: int) -> bool:
    """Whether it may have a match of so many tokens to which nothing can be added."""
    if lexer.terminals[terminal].is_literal:
        return len(lexer.terminals[terminal].name[1:-1].encode()) + 1 >= tokens  # The token before it may count too.
    states = reachable([lexer.start(1 << terminal)], lambda state: (after for _, after in state.moves))
    return lexer.automata[terminal].is_finite or not all(state.moves for state in states)


def _misreads_stop(lexer: Lexer, stop: str, following: int) -> bool:
    """llguidance reads a stop again as the start of the next terminal, if that must begin with it.

    That fails for a stop of several bytes. With one byte it works, but then the answer cannot end there.
    """
    may_end = following >> lexer.numbers[END] & 1
    return any(_begins_with(lexer, each, stop, 1 if may_end else 2) for each in members(following))


def _begins_with(lexer: Lexer, terminal: int, stop: str, least_bytes: int) -> bool:
    """Whether all of the terminal's texts begin with the same match of `stop`."""
    own, stop_bit = 1 << terminal, 1 << lexer.numbers[stop]

    def forced(state: State) -> list[State]:
        return [to for symbols, to in state.moves if symbols & state.taken(own) and state.taken(own).bit_count() == 1]

    start = lexer.start(own | stop_bit)
    least = least_bytes if start.taken(own) & ASCII else 1  # characters
    return any(state.matched & stop_bit and length >= least for state, length in reachable([start], forced).items())


def _matches_too_soon(leaf: Leaf, parts: Parts, lexer: Lexer) -> bool:
    """Whether one byte can both end the terminal before this lazy one, and be a whole match of this one."""
    if not (sudden := parts.reading(leaf).sudden):
        return False
    rivals = parts.rivals(leaf)
    earlier = [parts.reading(other) for other in parts.used_leaves if parts.follow(other) & leaf.bit]
    earlier += [lexer.read(skipped, rivals) for skipped in members(rivals & lexer.skipped)]
    return bool(sudden & union(reading.ended_by for reading in earlier))
