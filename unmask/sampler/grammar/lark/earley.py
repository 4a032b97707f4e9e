"""The states of an Earley parser, written so that two texts with the same continuations mostly reach equal ones."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from unmask.sampler.grammar.gbnf.syntax import Reference, Rules
from unmask.sampler.grammar.graph import Budget, reachable
from unmask.sampler.grammar.stacks import Stack, expand

# What is left of a rule, the rule's name, and the items that waited for any rule where it began, each with the name
# that it waited for. The outermost rule has no name, and None stands for the items that wait in the present row.
Item = tuple[Stack, str, "frozenset[tuple[str, Item]] | None"]

START: Item = ((Reference("start"), 0),), "", frozenset()


class Row:
    """All that follows from some items without reading anything. A reference that is not to a rule has to be read."""

    def __init__(
        self, kernel: Iterable[Item], rules: Rules, may_be_empty: Callable[[str], bool], budget: Budget
    ) -> None:
        waiting: dict[str, list[Item]] = defaultdict(list)  # by the rule that they wait for
        reading: list[tuple[str, Item]] = []
        empty = set()  # the rules that begin and end here

        def following(item: Item) -> list[Item]:
            stack, rule, origin = item
            budget.spend(1 if stack else 1 + len(origin or ()) // 8)
            if not stack and origin is None:
                empty.add(rule)
                return waiting[rule]
            if not stack:
                return [_settled(each, origin) for name, each in origin or () if name == rule]
            part, after = stack[-1][0], (stack[:-1], rule, origin)
            if not isinstance(part, Reference) or (part.name in rules and len(stack) == 1):
                # A rule that is named last is read in place, so that right recursion comes back to the same row.
                return [(way, rule, origin) for way in expand(stack, rules)]
            if part.name not in rules:
                reading.append((part.name, after))
                return [after] if may_be_empty(part.name) else []
            waiting[part.name].append(after)
            return [after] if part.name in empty else [(((rules[part.name], 0),), part.name, None)]

        self.accepts = any(not stack and not rule for stack, rule, _ in reachable(kernel, following))
        here = frozenset((name, item) for name, items in waiting.items() for item in items)
        self.after: dict[str, set[Item]] = defaultdict(set)  # the next row's items, by what is read
        for name, item in reading:
            self.after[name].add(_settled(item, here))


def _settled(item: Item, origin: frozenset[tuple[str, Item]] | None) -> Item:
    """The item as later rows see it, where None no longer stands for `origin`."""
    return (item[0], item[1], origin) if item[2] is None else item
