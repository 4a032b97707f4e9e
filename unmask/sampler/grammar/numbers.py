"""Rewrites a schema's bounds on numbers so that llguidance enforces them exactly.

llguidance compares the digits that are written with those of a bound. But it reads a long bound as a nearby one, stops
at the range of int64, and lets a long number come so near an exclusive bound that it is read as that bound. So each
bound becomes an inclusive one that llguidance reads exactly, by moving inwards as little as that takes.
"""

import math
from decimal import ROUND_CEILING, ROUND_DOWN, Context, Decimal
from typing import Any

from unmask.sampler.grammar.subschemas import values_in

EXACT_INTEGERS = 2**53  # llguidance holds numbers as doubles

_SHORT = Context(prec=15, Emin=-8, rounding=ROUND_CEILING)  # 15 digits and 22 places, which any reader gets right
_LARGEST = 2**63 - 1024
_LONGEST = 10**18  # No range of llguidance's can cross this. The double before it is 128 less.
_STRETCHES = ((-_LARGEST, -_LONGEST), (128 - _LONGEST, _LONGEST - 128), (_LONGEST, _LARGEST))

Number = int | float


def is_misread(value: Any) -> bool:
    """Whether llguidance would take a number in this JSON for another. It scales the digits as a double."""
    if not isinstance(value, int | float):
        return any(map(is_misread, values_in(value)))
    if not abs(value) <= EXACT_INTEGERS:
        return True
    if isinstance(value, int):
        return False
    _, digits, exponent = Decimal(repr(value)).as_tuple()
    return float("".join(map(str, digits))) / float(f"1e{-int(exponent)}") != abs(value)


def settle_bounds(node: dict[str, Any]) -> list[dict[str, Any]]:
    """Changes a subschema's bounds in place. Returns the branches of an `anyOf` that has to hold too, if any."""
    least, negated_most = _lower_bound(node, "minimum", 1), _lower_bound(node, "maximum", -1)
    most = None if negated_most is None else -negated_most
    bounds = {keyword: bound for keyword, bound in (("minimum", least), ("maximum", most)) if bound is not None}
    ranges: list[dict[str, Any]] = [dict(bounds)]
    if any(abs(bound) >= _LONGEST for bound in bounds.values()):
        bounds = {"minimum": -_LARGEST, "maximum": _LARGEST} | bounds
        ranges = [{"minimum": first, "maximum": last} for first, last in _STRETCHES]
    node |= bounds
    # Under a maximum of 0.75, llguidance would allow 0.70 and not 0.7.
    shorter = {number for bound in bounds.values() for number in _beginnings(bound)}
    if fitting := sorted(n for n in shorter if bounds.get("minimum", n) <= n <= bounds.get("maximum", n)):
        ranges.append({"enum": fitting})
    return ranges if len(ranges) > 1 else []


def _lower_bound(node: dict[str, Any], keyword: str, sign: int) -> Number | None:
    """Takes one side's keywords out of the subschema, and returns the least that `sign` times a number may be."""
    exclusive = f"exclusive{keyword.title()}"
    if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and keyword in node:  # as in draft 4
        node[exclusive] = node.pop(keyword)
    found = []
    for name in node.keys() & {keyword, exclusive}:
        if type(bound := node.pop(name)) not in (int, float) or (isinstance(bound, float) and math.isnan(bound)):
            raise ValueError(f"{name} must be a number")
        least = _inwards(max(sign * bound, -_LARGEST), name == exclusive, node.get("type") == "integer")
        if least is None:
            raise ValueError(f"{name} cannot be enforced, since it allows no number within the range of int64")
        found.append(least)
    return max(found, default=None)


def _inwards(bound: Number, exclusive: bool, whole: bool) -> Number | None:
    """The inclusive lower bound to use for this one. None if there is none that llguidance can hold."""
    if bound > _LARGEST:
        return None
    if whole and abs(bound) < EXACT_INTEGERS:
        return math.floor(bound) + 1 if exclusive else math.ceil(bound)
    if not (exclusive or is_misread(bound)):
        return bound
    exact = Decimal(repr(bound))
    if abs(bound) > EXACT_INTEGERS:  # It needs a margin, since it becomes a double.
        exact, exclusive = _SHORT.plus(exact), True
    short = _SHORT.next_plus(exact) if exclusive else _SHORT.plus(exact)
    if short > _LARGEST:
        return None
    return int(short) if short == int(short) else float(short)


def _beginnings(bound: Number) -> list[float]:
    """The numbers that a bound with several decimal places begins with."""
    exact = Decimal(repr(bound))
    places = -int(exact.as_tuple().exponent)
    if places < 2 or abs(bound) < 1e-30:
        return []
    cut = (float(exact.quantize(Decimal(10) ** -count, ROUND_DOWN)) for count in range(1, places + 1))
    return [number for number in cut if number and not is_misread(number)]
