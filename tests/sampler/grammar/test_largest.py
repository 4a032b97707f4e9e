"""A refusal for size names the small part that causes it, and not a large one that compiles."""

import json

import pytest

from unmask import StructuredOutputsParams
from unmask.protocol.tools.formats import QWEN
from unmask.protocol.tools.grammar import calls_grammar
from unmask.sampler.grammar.largest import largest_part
from unmask.sampler.grammar.trial import try_grammar

WORDS = [f"word{n}" for n in range(2000)]
ALTERNATIVES = " | ".join(map(json.dumps, WORDS))
LARGE = {"properties": {"word": {"enum": WORDS}, "day": {"pattern": r"^\d{4}-\d{2}-\d{2}$", "maxLength": 10}}}
LONG_EMAIL = {"type": "string", "format": "email", "minLength": 5000}


def schema(part):
    return {"json": {"properties": {"large": LARGE, "part": part}, "$defs": {"some": {"enum": WORDS[:400]}}}}


def gbnf(rules):
    return {"grammar": f'root ::= part words\nunused ::= "a"{{99999999}}\nwords ::= {ALTERNATIVES}\n{rules}'}


def lark(rules):
    return {"grammar": f"start: part words\nwords: {ALTERNATIVES}\n{rules}"}


def tools(part):
    return {"grammar": calls_grammar(QWEN, {"f": LARGE, "g": {"properties": {"a": part}}}, True, None, {})}


CASES = [
    (schema, {}, LONG_EMAIL, "minLength: 5000"),
    (schema, {}, {"type": "integer", "multipleOf": 999999937, "minimum": 1}, "multipleOf: 999999937"),
    (schema, {}, {"$ref": "#/$defs/some", "enum": WORDS[:400]}, "$ref with enum"),
    (schema, {}, {"allOf": [{"$ref": "#/$defs/some"}] * 2}, "allOf"),
    (schema, {}, {"type": "string", "pattern": r"^(\w+\s){300}$", "maxLength": 5000}, r"the pattern ^(\w+\s){300}$"),
    (lambda part: {"regex": part + "b{0,5000000}"}, "a", "((a{50}){50}){50}", "the count {50}"),
    (gbnf, 'part ::= "a"', 'part ::= row{400}\nrow ::= "a"{400} # not {99999999}', "the rule part"),
    (lark, 'part: "a"', f"part: %json {json.dumps(LONG_EMAIL)}", "the rule part"),
    (lark, 'part: "a"', "part: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(9000)) + 'r9000: "a"', "rule r9000"),
    (tools, {}, LONG_EMAIL, "the rule arguments_1"),
]


def is_refused(form):
    return isinstance(try_grammar(StructuredOutputsParams(**form), True, 1, ((0, "</s>"),)).result, str)


@pytest.mark.slow
@pytest.mark.parametrize(("form_with", "harmless", "cause", "name"), CASES, ids=[case[-1] for case in CASES])
def test_the_part_without_which_a_form_compiles_is_named(form_with, harmless, cause, name):
    assert is_refused(form_with(cause)) and not is_refused(form_with(harmless))
    assert largest_part(StructuredOutputsParams(**form_with(cause))).endswith(name)
