"""The states of an Earley parser, written so that two texts with the same continuations mostly reach equal ones."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache

from unmask.sampler.grammar.gbnf.syntax import Choice, Node, Reference, Repeat, Rules, Sequence

# What is left of a rule, the rule's name, and the items that waited for any rule where it began, each with the name
# that it waited for. The outermost rule has no name, and None stands for the items that wait in the present row.
Item = tuple[tuple[Node, ...], str, "frozenset[tuple[str, Item]] | None"]


def first_item(node: Node) -> Item:
    return (node,), "", frozenset()


class Row:
    """All that follows from some items without reading anything. A reference that is not to a rule has to be read."""

    def __init__(self, kernel: Iterable[Item], rules: Rules, may_be_empty: Callable[[str], bool]) -> None:
        items = list(kernel)
        seen = set(items)
        waiting: set[tuple[str, Item]] = set()
        reading: list[tuple[str, Item]] = []
        empty = set()  # the rules that begin and end here
        for rest, rule, origin in items:
            new: list[Item] = []
            match rest[0] if rest else None:
                case None:
                    new = _waiting_for(rule, waiting, None) if origin is None else _waiting_for(rule, origin, origin)
                    empty |= {rule} if origin is None else set()
                case Reference(name) if name in rules and len(rest) == 1:  # So right recursion is a loop.
                    new = [((rules[name],), rule, origin)]
                case Reference(name) if name in rules:
                    waiting.add((name, after := (rest[1:], rule, origin)))
                    new = [after] if name in empty else [((rules[name],), name, None)]
                case Reference(name):
                    reading.append((name, after := (rest[1:], rule, origin)))
                    new = [after] if may_be_empty(name) else []
                case node:
                    new = [((*way, *rest[1:]), rule, origin) for way in _ways(node)]
            items += (unseen := set(new) - seen)
            seen |= unseen
        here = frozenset(waiting)
        self.accepts = any(not rest and not rule for rest, rule, _ in items)
        self.after: dict[str, set[Item]] = defaultdict(set)  # the next row's items, by what is read
        for name, item in reading:
            self.after[name].add(_settled(item, here))


def _waiting_for(
    rule: str, waiting: Iterable[tuple[str, Item]], origin: frozenset[tuple[str, Item]] | None
) -> list[Item]:
    return [_settled(item, origin) for name, item in waiting if name == rule]


def _settled(item: Item, origin: frozenset[tuple[str, Item]] | None) -> Item:
    return (item[0], item[1], origin) if item[2] is None else item


@lru_cache(4096)
def _ways(node: Node) -> list[tuple[Node, ...]]:
    """The sequences that a node may stand for. It is cached so that a repetition's rest is always the same object."""
    if isinstance(node, Repeat):
        is_loop = node.least == 0 and node.most is None
        rest = node if is_loop else Repeat(node.item, max(node.least - 1, 0), node.most and node.most - 1)
        more = (node.item,) if node.most == 1 else (node.item, rest)
        return [()] if node.most == 0 else [more] if node.least else [(), more]
    assert isinstance(node, Sequence | Choice)
    return [node.items] if isinstance(node, Sequence) else [(item,) for item in node.items]
