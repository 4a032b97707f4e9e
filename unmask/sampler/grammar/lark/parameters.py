"""Reads the parameters and conditions of Lark's rules, so that a rule can be written out for each of its values."""

import operator
from collections import deque
from dataclasses import dataclass

# These take the place of an `%if` that does not hold, and of one whose value is not known.
NEVER = "%if false"
MAYBE = "%if unknown"

_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


@dataclass(frozen=True, slots=True)
class Call:
    """An expression or a condition. A number and `_` have no arguments, and `[x:y]` is a call of `[`."""

    name: str
    arguments: tuple["Call", ...] = ()


Template = list[str | tuple[str, Call]]  # a rule's tokens, where a name or `%if` is paired with the call after it


def read_template(body: list[str]) -> Template:
    tokens, template = deque(body), Template()
    while tokens:
        token = tokens.popleft()
        has_call = token == "%if" or bool(tokens and tokens[0] == "::" and tokens.popleft())
        template.append((token, _read_call(tokens)) if has_call else token)
    return template


def fill(template: Template, value: int | None) -> list[str]:
    """The tokens for this value of the parameter, with names such as `list::5`.

    None stands for any value. Then a name ends in `::_` if it passes the value on, and otherwise in `::0` or `::?`.
    """
    tokens = []
    for piece in template:
        if isinstance(piece, str):
            tokens.append(piece)
        elif value is None:
            passed = "_" if piece[1].name == "_" else "0" if set(piece[1].name) <= set("0xX") else "?"
            tokens.append(MAYBE if piece[0] == "%if" else f"{piece[0]}::{passed}")
        elif piece[0] != "%if":
            tokens.append(f"{piece[0]}::{_evaluate(piece[1], value)}")
        elif not _evaluate(piece[1], value):
            tokens.append(NEVER)
    return tokens


def _read_call(tokens: deque[str]) -> Call:
    name, arguments = tokens.popleft(), []
    is_function = name[0].isalpha() and tokens and tokens[0] == "("
    if name == "[" or (is_function and tokens.popleft()):
        while tokens[0] not in ")]":
            arguments.append(_read_call(tokens))
            if tokens[0] in ",:":
                tokens.popleft()
        tokens.popleft()
    return Call(name, tuple(arguments))


def _evaluate(call: Call, value: int) -> int:
    """A condition gives 0 or 1. `_` and `[x:y]` give those bits of the value, as a number."""
    name, numbers = call.name, [_evaluate(argument, value) for argument in call.arguments]
    match name, numbers:
        case "_" | "[", _:
            return (value & _bits(call)) >> (numbers[0] if numbers else 0)
        case "true", _:
            return True
        case _, []:
            return int(name, 16 if name[:2].lower() == "0x" else 10)
        case "set_bit" | "bit_or", [number]:
            return value | (1 << number if name == "set_bit" else number)
        case "clear_bit" | "bit_and", [number]:
            return value & (~(1 << number) if name == "clear_bit" else number)
        case "incr", _:  # It stops at the largest number that the bits hold, and `decr` at 0.
            bits = _bits(call.arguments[0])
            return value if value & bits == bits else value + (bits & -bits)
        case "decr", [number]:
            bits = _bits(call.arguments[0])
            return value - (bits & -bits) if number else value
        case "bit_set" | "bit_clear", [bit]:
            return value >> bit & 1 == (name == "bit_set")
        case "is_ones", _:
            return not ~value & _bits(call.arguments[0])
        case "is_zeros" | "not", [number]:
            return not number
        case "and" | "or", _:
            return all(numbers) if name == "and" else any(numbers)
    counted = numbers[0].bit_count() if name.startswith("bit_count") else numbers[0]
    return int(_COMPARISONS[name[-2:]](counted, numbers[1]))


def _bits(call: Call) -> int:
    """The bits that `_` or `[x:y]` names."""
    start, end = [int(argument.name) for argument in call.arguments] or (0, 64)
    return (1 << end) - (1 << start)
