"""Refuses the Lark grammars in which llguidance would test an `%if` on the wrong value of a parameter.

A *call* is the use of one rule by another. There are two faults. If a rule is nothing but a call, the called rule gets
the caller's own value. And it gets that too when llguidance works out whether an alternative can be empty.
"""

from functools import reduce
from operator import and_

from unmask.sampler.grammar.gbnf.syntax import (
    Choice,
    Node,
    Reference,
    Repeat,
    Rules,
    Sequence,
    children,
    references,
    walk,
)
from unmask.sampler.grammar.graph import Fixpoint, union
from unmask.sampler.grammar.lark.lexer import Lexer
from unmask.sampler.grammar.lark.parameters import MAYBE

_SOMETIMES, _ALWAYS = 0b01, 0b11  # A node can be empty for some values of the parameter, or for all.


def refuse_misread_calls(rules: Rules, lexer: Lexer) -> None:
    """The rules are those for any value. Raises a `ValueError` that names the caller."""

    def find_emptiness(node: Node) -> int:
        match node:
            case Reference(name) if name in rules:
                return emptiness(rules[name])
            case Reference(name) if name in lexer.numbers:
                return _ALWAYS if lexer.automata[lexer.numbers[name]].can_be_empty else 0
            case Reference(name):
                return _SOMETIMES if name == MAYBE else 0
            case Sequence(items):
                return reduce(and_, map(emptiness, items), _ALWAYS)
            case Repeat(least=0):
                return _ALWAYS
        return union(map(emptiness, children(node)))

    emptiness = Fixpoint(find_emptiness)
    is_start_called = sum(references(rule).count("start") for rule in rules.values()) > 1
    for name, rule in rules.items():
        nodes = [node for node in walk(rule) if emptiness(node) == _SOMETIMES]
        if name == "start" and not is_start_called and len(children(rule)) == 1:
            nodes = [node for node in nodes if node not in children(rule)]  # Nothing asks whether it is empty.
        calls = [call for node in nodes for call in children(node) if emptiness(call) == _SOMETIMES]
        if "::" in name and _is_one_call(rule):
            calls += walk(rule)
        # These pass on the caller's own value, which is 0 if it has no parameter.
        own = ("_",) if "::" in name else ("", "0")
        for called in (call.name for call in calls if isinstance(call, Reference) and call.name in rules):
            if called.partition("::")[2] not in own:
                raise ValueError(
                    f"llguidance would give {called.partition('::')[0]} the wrong value in the rule"
                    f" {name.partition('::')[0]}. Put some text beside it in that alternative"
                )


def _is_one_call(rule: Node) -> bool:
    forks = (isinstance(node, Repeat) or (isinstance(node, Choice) and len(children(node)) > 1) for node in walk(rule))
    return len(references(rule)) == 1 and not any(forks)
