"""What cannot be enforced is refused on arrival, by name, and each grammar is compiled once."""

import json
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import create_model

from tests.sampler.grammar.support import constraint_of, wanting
from unmask import ParameterError, SamplingParams, StructuredOutputsParams
from unmask.sampler.grammar import compiler, trial

CHAIN = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(2000)}
ENDLESS = {"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}
SCHEMAS = [
    ('{"type": ', "Expecting value"),
    ('{"type": "null", "type": "string"}', "'type' twice"),
    ("[" * 5000 + "]" * 5000, "nested too deeply"),
    ("[]", "must be an object"),
    ({"type": "text"}, "type"),
    ({"properties": {"a": 3}}, "properties"),
    ({"required": "a"}, "required"),
    ({"minLength": -1}, "minLength"),
    ({"pattern": "(?=a)b"}, "pattern"),
    ({"format": "colour"}, "format"),
    ({"items": {"uniqueItems": True}}, "uniqueItems"),
    ({"not": {}, "x-guidance": {"lenient": True}}, '"not"'),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
    ({"type": "object", "minProperties": 2}, "minProperties"),
    ({"type": "object", "required": ["a", "a"], "minProperties": 3}, "minProperties"),
    ({"$schema": "http://json-schema.org/draft-04/schema#", "contains": {}}, "contains"),
    ({"enum": [[2**53 + 1]]}, "enum"),
    ({"$ref": "other.json"}, "nothing is fetched"),
    ({"$ref": "#/$defs/missing"}, "$ref leads nowhere"),
    ({"enum": []}, "unsatisfiable: enum"),
    ({"type": "integer", "minimum": 5, "maximum": 3}, "minimum"),
    ({"type": "string", "enum": [1]}, "unsatisfiable"),
    (ENDLESS, "unsatisfiable: $ref"),
    (ENDLESS | {"type": ["object"]}, "unsatisfiable: $ref"),
    ({"type": "object", "required": ["a"], "additionalProperties": {"$ref": "#"}}, "unsatisfiable: $ref"),
    ({"type": "array", "minItems": 1, "prefixItems": [{"$ref": "#"}]}, "unsatisfiable: $ref"),
    ({"type": "array", "minItems": 2, "prefixItems": [{}], "items": {"$ref": "#"}}, "unsatisfiable: $ref"),
    ({"type": "array", "minItems": 1, "items": [{"$ref": "#"}]}, "unsatisfiable: $ref"),
    ({"allOf": [{"properties": {"a": {"$ref": "#"}}}, {"type": "object", "required": ["a"]}]}, "unsatisfiable: $ref"),
    ({"type": "object", "required": ["a"], "patternProperties": {"^a": {"$ref": "#"}}}, "unsatisfiable: $ref"),
    ({"type": "object", "minProperties": 1, "additionalProperties": {"$ref": "#"}}, "unsatisfiable: $ref"),
    ({"$id": "node", "type": "array", "minItems": 1, "items": {"$ref": "node"}}, "unsatisfiable: $ref"),
    ({"properties": {"é": {"enum": ["a", "\x01"]}}}, "enum cannot be enforced with a control"),
    ({"properties": {"é": {"pattern": "^a\\x01"}}}, "pattern cannot be enforced with a control"),
    (
        {"allOf": [{"anyOf": [{"required": [a + b]} for b in "abcdefghi"]} for a in "abcdefghi"]},
        "likeliest cause is allOf",
    ),
    ({"pattern": "a", "minLength": 10**7, "items": {"maxLength": 10**8}}, "likeliest cause is minLength: 10000000"),
    ({"$defs": CHAIN, "$ref": "#/$defs/d0"}, "too large: $ref"),
    ('{"items":' * 130 + "{}" + "}" * 130, "items is nested over 120 levels"),
    ({"pattern": "(" * 300 + ")" * 300}, "groups nested over 250"),
    ({"properties": {"a": {"prefixItems": [{}] * 3000}}}, "subschemas, and prefixItems has the most"),
    ('{"anyOf":[{"items":' + '{"items":' * 5000 + "{}" + "}" * 5001 + "]}", "too deeply; the likeliest cause is items"),
    ({"description": "x" * 2**18}, "too large"),
    ({"properties": {f"p{n}": {} for n in range(1001)}}, "properties has more than 1,000"),
    ({"maxItems": 10**9}, "maxItems is over"),
    ({"minimum": 1e30}, "minimum cannot be enforced"),
    ({"maximum": "3"}, "maximum must be a number"),
    ({"const": 0.9999999999999999}, "const cannot be enforced"),
    ({"const": float("nan")}, "JSON"),
    ({"const": "\ud83d"}, "surrogate"),
]
FORMS = [
    *(({"json": schema}, words) for schema, words in SCHEMAS),
    ({"json": {}, "regex": "a"}, "exactly one"),
    ({"json_object": False}, "exactly one"),
    ({"regexp": "a"}, "did you mean 'regex'"),
    ({"regex": 3}, "regex must be a string"),
    ({"regex": "("}, "unclosed group"),
    ({"regex": "a\\"}, "backslash"),
    ({"regex": "[a&&b]"}, "unsatisfiable"),
    ({"regex": "a", "disable_any_whitespace": True}, "is for JSON"),
    ({"choice": []}, "at least one string"),
    ({"choice": "yes"}, "list"),
    ({"grammar": "yes or no"}, "GBNF"),
    ({"grammar": "start: missing"}, "missing"),
    ({"grammar": "start: 'a'"}, "syntax error at line(column) 1(8)"),
    ({"grammar": 'start: a\na: "b'}, "syntax error at line(column) 2("),
    ({"grammar": "start: <|no_such_token|>"}, "no_such_token"),
    ({"grammar": 'start: %json {"not": {}, "x-guidance": {"lenient": true}}'}, '"not"'),
    ({"grammar": "start: a0\n" + "".join(f"a{n}: a{n + 1}\n" for n in range(9000)) + "a9000: <|im_start|>"}, "deeply"),
    ({"grammar": 'start: "' + '\\"' * 65000}, "grammar is refused"),
    ({"regex": "b{2}a{1000000}"}, "likeliest cause is the count {1000000}"),
    ({"grammar": 'root ::= many "a longer rule"\nmany ::= "a"{1000000}'}, "likeliest cause is the rule many"),
    ({"grammar": "root ::= r0\n" + "".join(f"r{n} ::= r{n + 1}\n" for n in range(6000))}, "rule r512 lies more"),
    ({"grammar": 'start ::= "a"'}, "a rule named root"),
    ({"grammar": "root ::= other"}, "rule root uses other"),
    ({"grammar": 'root ::= "a" | loop\nloop ::= "b" loop'}, "rule loop can never end"),
    ({"grammar": 'root ::= a\na ::= "\\d"'}, "rule a, on line 2"),
    ({"grammar": 'root ::= "\\ud83d"'}, "U+D83D is not a character"),
    ({"grammar": "root ::= [z-a]"}, "holds no character"),
    ({"grammar": 'root ::= "a"{3,2}'}, "wrong order"),
    ({"grammar": 'root ::= "a'}, "not closed"),
    ({"grammar": "root ::= <think>"}, "cannot name a token"),
    ({"grammar": "root ::= " + "(" * 500}, "nested more than 64"),
    (
        {"grammar": 'start: many "a longer rule"\nmany: one~1000000\none: "a"'},
        "to compile; the likeliest cause is the rule many",
    ),
    ("json", "mapping"),
]


@pytest.mark.parametrize(("form", "words"), FORMS, ids=[words for _, words in FORMS])
def test_a_form_that_cannot_be_enforced_is_refused(llm_of, form, words):
    with pytest.raises(ParameterError) as caught:
        llm_of("sdar").generate([[1]], SamplingParams(structured_outputs=form))
    assert caught.value.param == "structured_outputs" and words in str(caught.value)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ({"json": ENDLESS | {"type": ["object", "null"]}}, '{"next":null}'),
        ({"json": {"type": "array", "minItems": 1, "prefixItems": [{"type": "null"}, {"$ref": "#"}]}}, "[null,[null]]"),
        ({"json": {"type": "array", "minItems": 1, "prefixItems": [{}], "items": {"$ref": "#"}}}, "[1,[2]]"),
        ({"json": {"properties": {"é": {"const": "\\u0001\n"}}}}, '{"é":"\\\\u0001\\n"}'),
        ({"regex": "(?i)(?P<a.b>" + "|".join(f"{chr(0x4E00 + n)}a" for n in range(600)) + ")"}, "一A"),
        ({"regex": "(" * 200 + "ab" + ")" * 200}, "ab"),
        ({"grammar": "root ::= " + "(" * 20 + '"ab"' + (")" + "{1}" * 20) * 20}, "ab"),
        ({"choice": ["a", "\x7f\0é😀"]}, "\x7f\0é😀"),
    ],
)
def test_a_form_that_only_looks_like_a_refused_one_is_enforced(llm_of, form, text):
    constraint = constraint_of(llm_of("sdar"), form)
    assert constraint.accepts(text) and not constraint.accepts(text[:-1])


def test_a_program_that_ignores_sigchld_gets_a_refusal_too(llm_of):
    deep = "start: b0\n" + "".join(f"b{n}: b{n + 1}\n" for n in range(9000)) + 'b9000: "a"'
    handler = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with pytest.raises(ParameterError, match="too large, or nested too deeply"):
            constraint_of(llm_of("sdar"), {"grammar": deep})
    finally:
        signal.signal(signal.SIGCHLD, handler)


@pytest.mark.slow
def test_a_worker_that_dies_prints_nothing(llm_of, capfd):
    trial._end_all()  # The next worker gets the captured stderr.
    with pytest.raises(ParameterError, match="too large"):
        constraint_of(llm_of("sdar"), {"grammar": 'start: "a"{2000000000}'})
    assert not capfd.readouterr().err


def test_a_bound_that_a_double_cannot_hold_is_not_overstepped(llm_of):
    llm, least = llm_of("sdar"), 2**53 + 1
    form = {"json": {"type": "integer", "minimum": least}}
    params = SamplingParams(structured_outputs=form, extra_args=wanting(llm, [1], str(least - 1)))
    assert int(llm.generate([[1]], params)[0].outputs[0].text) >= least


def test_settings_survive_json_and_pickling():
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["a", "b"]))
    assert SamplingParams(**json.loads(json.dumps(params.given()))) == params
    local = SamplingParams(structured_outputs={"json": create_model("Local", age=(int, ...))})
    assert pickle.loads(pickle.dumps(local)) == local
    assert SamplingParams(structured_outputs={"json": None}) == SamplingParams()


def test_a_grammar_is_compiled_once_and_holds_up_no_other(llm_of, monkeypatch):
    prepare, compile_, compiled = llm_of("sdar").engine.input_processor.prepare, compiler.try_grammar, []
    started, release = threading.Event(), threading.Event()

    def slowly(params, *rest):
        compiled.append(params.regex)
        if params.regex == "slow":
            started.set()
            assert release.wait(30)
        return compile_(params, *rest)

    monkeypatch.setattr(compiler, "try_grammar", slowly)
    with ThreadPoolExecutor(3) as pool:
        slow = [pool.submit(prepare, [1], SamplingParams(structured_outputs={"regex": "slow"}, n=2)) for _ in range(3)]
        assert started.wait(30)
        prepare([1], SamplingParams(structured_outputs={"regex": "quick"}))
        release.set()
        assert all(future.result() for future in slow)
    assert compiled == ["slow", "quick"]
