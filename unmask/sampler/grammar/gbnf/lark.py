"""Writes a GBNF grammar as a grammar in llguidance's Lark that has the same language."""

from unmask.sampler.grammar.gbnf.lexemes import safe_loops
from unmask.sampler.grammar.gbnf.syntax import (
    Character,
    Choice,
    Node,
    Reference,
    Repeat,
    Rules,
    Sequence,
    read_rules,
    references,
    rules_where,
)


def gbnf_to_lark(grammar: str) -> str:
    """Raises a `ValueError` that names the rule at fault."""
    rules = read_rules(grammar)
    regular = rules_where(rules, lambda rule, found: found.issuperset(references(rule)))
    if "root" in regular:  # The whole answer is one lexeme, so no other can get in its way.
        return _Writer(rules, set()).grammar(as_lexeme=True)
    return _Writer(rules, safe_loops(rules, regular)).grammar(as_lexeme=False)


class _Writer:
    """In Lark, a name in capitals is a lexeme or a part of one, and any other is a rule of the parser."""

    def __init__(self, rules: Rules, loops: set[Repeat]) -> None:
        self._rules, self._loops = rules, loops
        self._names: dict[tuple[Node, bool], str] = {}
        self._unwritten: list[tuple[str, Node, bool]] = []

    def grammar(self, as_lexeme: bool) -> str:
        lines = [f"start: {self._name(self._rules['root'], as_lexeme)}"]
        for name, node, in_lexeme in self._unwritten:  # Writing one may add others.
            lines.append(f"{name}: {self._expression(node, in_lexeme)}")
        return "\n".join(lines)

    def _name(self, node: Node, in_lexeme: bool) -> str:
        if (node, in_lexeme) not in self._names:
            name = self._names[node, in_lexeme] = f"{'R' if in_lexeme else 'r'}{len(self._names)}"
            self._unwritten.append((name, node, in_lexeme))
        return self._names[node, in_lexeme]

    def _expression(self, node: Node, in_lexeme: bool) -> str:
        match node:
            case Character():
                return f"/{_regex(node)}/"
            case Reference(name):
                return self._name(self._rules[name], in_lexeme)
            case Sequence(()):
                return '""'
            case Sequence(items) if in_lexeme and all(isinstance(item, Character) for item in items):
                return f"/{''.join(_regex(item) for item in items if isinstance(item, Character))}/"
            case Sequence(items):
                return " ".join(self._operand(item, in_lexeme) for item in items)
            case Choice(items):
                return " | ".join(self._expression(item, in_lexeme) for item in items)
            case Repeat() if not in_lexeme and node in self._loops:
                return self._name(node, in_lexeme=True)
            case Repeat(item, least, most):
                return f"{self._operand(item, in_lexeme)}{{{least},{most or ''}}}"
        raise AssertionError(node)

    def _operand(self, node: Node, in_lexeme: bool) -> str:
        """A group gets a name, since llguidance allows few nested parentheses."""
        is_simple = isinstance(node, Character | Reference)
        return self._expression(node, in_lexeme) if is_simple else self._name(node, in_lexeme)


def _regex(character: Character) -> str:
    parts = [_escaped(first) + (f"-{_escaped(last)}" if first < last else "") for first, last in character.ranges]
    (first, last), *others = character.ranges
    return parts[0] if first == last and not others else f"[{''.join(parts)}]"


def _escaped(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"
