"""An accepted Lark grammar has no dead end, and few that are refused have none. llguidance's matcher is the judge."""

import json
import random
import sys
from collections import Counter

import pytest

from tests.sampler.grammar.support import constraint_of, wanting
from unmask import ParameterError, SamplingParams, StructuredOutputsParams
from unmask.protocol.tools.formats import GEMMA, PLAIN, QWEN, XML
from unmask.protocol.tools.grammar import calls_grammar
from unmask.sampler.grammar.lark import automata
from unmask.sampler.grammar.lark.ends import refuse_dead_ends
from unmask.sampler.grammar.lark.parameters import NEVER, fill, read_template
from unmask.sampler.grammar.lark.regexes import character_of
from unmask.sampler.grammar.lark.syntax import pieces
from unmask.sampler.grammar.lark.terminals import _COMMON
from unmask.sampler.grammar.limits import byte_matcher, may_begin
from unmask.sampler.grammar.source import check_ends, source_of

SPECIAL = {0: "</s>"}  # as in `byte_matcher`, where token 1 + n is the byte n
OBJECT = '%json {"type": "object"}'

TEXT = ['"a"', '"b"', '"ab"', '"aa"', '"é"', '"b a"', '" "', "/a+/", "/[ab]+/", "/[bé]*/", "/(ab)+/", "/[ab]*é/"]
TEXT += ["/a|b{2}/", "/[a ]{1,2}/", "/[a&&b]/", "/[^bè]{1,3}/", "/a{2,3}b?/", "/ ?b/", "NO_BB", "until_b", "two", "cut"]
JSON = ['"a"', '"["', '"]"', '"[a"', '" "', '"1"', r"/[a\[]+/", r"/[a1\[\] ]+/", "/[1a]+/", "/ ?a/"]
JSON += ['%json {"type": "array", "items": {"const": 1}}', '%json {"type": "integer"}', '%json {"enum": [1, [1]]}'] * 2
TOKENS = ['"a"', '"b"', '"ab"', "/a+/", "<[0]>", "<[98]>", "<[98-99]>", "<[^98]>", "<[^0,33]>", '~"a"']
NAMED = """
NO_BB: /[ab]+/ & ~/[ab]*bb[ab]*/
until_b[lazy]: /[ab ]*/ "b"
two[suffix="ab"]: /[aé]{0,2}/
cut[max_tokens=3]: /[ab]+/
"""
IGNORED = ["", "", "", '%ignore " "', "%ignore / +/", '%ignore " " | /ba*/']
OPTIONS = ["", "", '%llguidance {"ignore_once": true}', '%llguidance {"allow_initial_skip": true}']


def random_lark(rng, terminals):
    own = rng.sample(terminals, rng.randint(2, 6))

    def expression(depth):
        kinds = ["{} {}", "{} {}", "{} {}", "({} | {})", "({} | {})", "({})*", "({})+", "[{}]", "({}){{1,2}}", None]
        if not depth or (kind := rng.choice(kinds)) is None:
            return rng.choice([*own, *own, "start", "other"])
        return kind.format(expression(depth - 1), expression(depth - 1))

    rules = f"start: {expression(2)}\nother: {expression(1)}\n  | {expression(1)}"
    return f"{rules}{NAMED}{rng.choice(IGNORED)}\n{rng.choice(OPTIONS)}"


def matcher_of(grammar):
    return byte_matcher(source_of(StructuredOutputsParams(grammar=grammar), True).text)


def levels(matcher, letters, rng, width, depth):
    """The matchers after each number of letters, or a sample of them. The letter \\0 stands for the special token."""
    level = [matcher]
    for _ in range(depth):
        yield from level
        ways = [(each.deep_copy(), [byte + bool(byte) for byte in c.encode()]) for each in level for c in letters]
        level = [after for after, tokens in ways if after.try_consume_tokens(tokens) == len(tokens)]
        level = rng.sample(level, min(len(level), width))


def gets_stuck(grammar, letters, rng, patience):
    for matcher in levels(matcher_of(grammar), letters, rng, 12, 6):
        onward = (after for width in (6, patience) for after in levels(matcher, letters, rng, width, 30))
        if not any(after.is_accepting() for after in onward):
            return True
        (masked := matcher.deep_copy()).compute_bitmask()
        if masked.is_error():
            return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("terminals", "letters", "limits"),
    [
        (TEXT, "abéè ", {}),
        (TEXT, "abéè ", {"MAX_COUNT": 1}),
        (TEXT, "abéè ", {"MAX_STATES": 2}),
        (JSON, "a[]1 -", {}),
        (TOKENS, "ab z\0", {}),
    ],
    ids=["text", "high counts", "large terminals", "json", "tokens"],
)
def test_llguidance_cannot_get_stuck_in_a_random_grammar_that_is_accepted(monkeypatch, terminals, letters, limits):
    for name, limit in limits.items():
        monkeypatch.setattr(automata, name, limit)
    outcomes = Counter()
    for rng in map(random.Random, range(200)):
        grammar = random_lark(rng, terminals)
        try:
            refuse_dead_ends(grammar, SPECIAL)
        except ValueError:
            outcomes["stuck" if gets_stuck(grammar, letters, rng, 20) else "needless"] += 1
        else:
            outcomes["accepted"] += 1
            assert not gets_stuck(grammar, letters, rng, 500), grammar
    assert outcomes["stuck"] and outcomes["needless"] < outcomes["accepted"] / 4


def permutations(count):
    ways = (f'\n | "k{bit}," all::set_bit({bit}) %if bit_clear({bit})' for bit in range(count))
    return f'start: all::0\nall::_: "." %if is_ones([0:{count}])' + "".join(ways)


MANY = " | ".join(json.dumps(f"w{number}") for number in range(3000))


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('start: /[a-z.]+/ "."', "after /[a-z.]+/, which can swallow"),
        (f"start: TEXT {OBJECT}\nTEXT: /(.|\\n)*/", "or TEXT, which can swallow"),
        ('start: "(" start ")" | word "x"\nword: W\n%import common.WORD -> W', "after W, which can swallow"),
        ('start: /(?s:.+)/ "/ \\n\\t-#&~<\\\\\\x00"', "swallow"),
        ('start: line* "END" "!"\nline: /[A-Z!]+/ "\\n"', 'after "END" or /[A-Z!]+/'),
        ('start: /(?i:[a-z])+/ "A".."F"', "swallow"),
        ('start: /[^。]+/ "。"', "swallow"),  # Other characters begin with the same byte.
        ('start: "é" "!" | /[^x]+/ "x" start', 'after "é" or /[^x]+/'),
        ('start: /(?x) [a-z]+ # no [ class\n/ "x"', "swallow"),
        ('start: "a" "\\n" "b"\n%ignore /\\s+/', 'before "\\n"'),
        ('start: "a" "→" "b"\n%ignore /\\s+/', "%ignored text"),  # Some white space begins with the same byte.
        ('start: "a" "=" "b" "\\n"\n%ignore /#.*/', "%ignored text"),  # No line may end after the a.
        ('start: "a" | "b" /c*/ NONE\nNONE: /[a&&b]/', "NONE, which matches nothing"),
        ('start: "a" | "b" loop\nloop: /c+/ "d" loop', "the rule loop can never end"),
        ('start: ~/(?s:.*)b(?s:.*)/ "b"', "swallow"),  # After a byte that is not UTF-8, it matches anything.
        ('start: ~"a" <|im_start|> "b"', "swallow"),  # It matches the bytes that spell a special token.
        ('start: line+ "Sum: " /\\d+/\nline: /.{1,200}/ "\\n"', 'after "Sum: " or /.{1,200}/'),
        ('start: /(?P<a.b>x+)/ "x"', "swallow"),  # llguidance would force text without end.
        ('start: "a" "\\n" "b"\n%import common.WS %ignore WS', 'before "\\n"'),
        ('start: W "a"\nW: "x" (/[a-z]+/ & ~/q+/)', "after W"),
        ('start: LONG "a"\nLONG: /[a-z]{400,}/', "after LONG"),
        (f'start: WORDS "w"\nWORDS: ({MANY})+', "after WORDS"),
        ("start: " + '"(" ' * 900 + '/[a-z]+/ "x"', "after /[a-z]+/"),
        ('start: ("-a" text)+\ntext[stop="-"]: /a*/', "its stop= begins"),  # Each stop begins another item.
        ('start: text "!"\ntext[stop=""]: /.*/', "after text"),
        ('start: %json {"type": "integer"} "0"', "after %json"),
        (f'start: {OBJECT}+ "\\n"', 'before "\\n"'),  # It is skipped as JSON's white space.
        ('start: <[*]>* "."', 'before "."'),
        ('start: a::0\na::_: "x" a::incr([0:2]) | "y" %if lt(_, 3)', "the rule a::3 can never end"),
        ('start: until "c"\nuntil[lazy]: /a*/', "the lazy rule until must not match empty text"),
        ('start: list\nlist[max_tokens=3]: %json {"type": "array"}', "the JSON of the rule list"),  # [1,2 would end.
        (permutations(11), "over 1,024 values"),
        ('start: %lark {\nstart: "a"\n}', "%lark is not supported"),
        ('%llguidance {"allow_invalid_utf8": true}\nstart: "a"', "allow_invalid_utf8 is not supported"),
    ],
    ids=lambda value: value[:40],
)
def test_a_dead_end_is_refused_by_name(llm_of, grammar, words):
    with pytest.raises(ParameterError) as caught:
        constraint_of(llm_of("sdar"), {"grammar": grammar})
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("grammar", "text", "words"),
    [
        ('start: /c+/ until "a"\nuntil[lazy]: /[ab]*b/', "cb", "the lazy rule until"),
        (f'start: "a" ("b" | {OBJECT})\n%ignore " "', "a ", "%ignored text where %json"),
        ('start: word "." | "abc" "!"\nword[max_tokens=3]: /[a-z]+/', "abc", "word reached its max_tokens"),
        ('start: "x" (word "." | "ab" "!")\nword[max_tokens=3]: /[a-z]+/', "xab", "word reached its max_tokens"),
        ('start: /x+/ "b" until "c"\nuntil[lazy]: /a*/', "xb", "until must not match empty text"),
        ('start: text "</a>."\ntext[stop="</a>"]: /.*/', "x</a>", "the rule text, since its stop= begins"),
        ('start: text "。"\ntext[stop=/。|…/]: /.*/', "x。", "the rule text, since its stop= begins"),
    ],
)
def test_a_grammar_in_which_llguidance_fails_is_refused(grammar, text, words):
    matcher = matcher_of(grammar)
    for byte in text.encode():
        assert matcher.compute_logit_bias()[1 + byte] or matcher.is_error()
        matcher.consume_token(1 + byte)
    matcher.compute_bitmask()
    assert matcher.is_error()
    with pytest.raises(ValueError, match=words):
        refuse_dead_ends(grammar, SPECIAL)


@pytest.mark.parametrize(
    "rules",
    [
        'p::_: q::incr(_)\nq::_: "a" %if gt(_, 0) | "b"',
        'p::_: q::1 %if lt(_, 2) | "b"\nq::_: "" %if gt(_, 0) | "b"',
        'p::_: plain %if lt(_, 2) | "b"\nplain: q::1 | "b"\nq::_: "" %if gt(_, 0) | "b"',
    ],
)
def test_a_grammar_whose_parameters_llguidance_misreads_is_refused(rules):
    grammar = f'start: "x" p::0 "a"? "."\n{rules}'
    assert not may_begin(matcher_of(grammar), "xa.")
    with pytest.raises(ValueError, match="the wrong value in the rule p"):
        refuse_dead_ends(grammar, SPECIAL)


SUMS = """?start: sum
?sum: product | sum "+" product -> add
product: atom ("*" atom)~0..3  // a comment
atom: NUMBER | "-" atom
    | "(" sum ")"
%import common (NUMBER, WS, SH_COMMENT)
%ignore WS
%ignore SH_COMMENT
"""


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        (SUMS, "1.5 + # one\n-(2*3)"),
        ('start: /[a-z.]{1,3}/ "."', "abc."),
        ('start: /[a-z]+/ /[a-z]+/ "!"\n%ignore " "', "ab c!"),
        ('start: /[0-9]+(\\.[0-9]+)?/ "."', "1.5."),
        ('start: words "."\nwords: words /[a-z]+/ | /[a-z]+/ | "(" words ")"', "(ab)c."),
        ('start: "a:" gap /.+/ "\\nb:" gap /[a-z]+/ ","\ngap: / +/', "a: x,\nb: y,"),
        ('start: "a:" " "* /.+/ "\\nb:" /[ \\t]*/ /.{1,500}/ "\\n."', "a:  x\nb: y\n."),
        ('start: %json {"type": "number"} "." %json {"enum": [1, 2]} "e"', "1.5.2e"),
        ('start: "f" %json {"type": ["array", "null"], "uniqueItems": false}', "f[1]"),
        ('start: line "\\nb" line "!"\nline[stop="\\n"]: /.*/', "a\nbc\n!"),
        (f'start: text {OBJECT}\ntext[suffix="<call>"]: /(?s:.*)/', "Hi<call>{}"),
        (f'start: "." TEXT | "." call {OBJECT} "!"\nTEXT: /[^!]{{0,2000}}/\ncall[lazy]: /[^!]*/ "<t>"', ".a<t>{}!"),
        (f'start: (TEXT | "<t>" {OBJECT})*\nTEXT: /(?s:.{{2,}})/', "<t"),
        (f'start: {OBJECT} ("\\n"? {OBJECT})*', "{}\n{}"),
        ('start: "a" /[^;]{1,500}/ ";"\n%ignore " "', "a b;"),
        ('start: "a" "→" "b"\n%ignore /[ —]/', "a → b"),
        ('start: /[a-z]{400}/ "x"', "a" * 400 + "x"),
        ('start: word "x"\nword[max_tokens=50]: /[a-z]+/ "."', "abc.x"),
        ('start: "<" %regex {"substring_words": "a > b"} ">" "."', "<a > b>."),
        (f'start: word ("," word)* "."\nword: {MANY}', "w7,w2999."),
        ('start: p::2\np::_: "a" p::decr(_) %if gt(_, 0) | "" %if eq(_, 0)', "aa"),
        (permutations(4), "k2,k0,k3,k1,."),
        (permutations(40).replace(" %if is_ones([0:40])", ""), "k39,k0,."),
    ],
    ids=lambda value: value[:40],
)
def test_what_only_looks_like_a_dead_end_is_enforced(llm_of, grammar, text):
    constraint = constraint_of(llm_of("sdar"), {"grammar": grammar})
    assert constraint.accepts(text) and not constraint.accepts(text[:-1])


@pytest.mark.parametrize("settings", [{}, {"bad_words": ["x"]}])
def test_a_rule_ends_where_its_stop_is_the_only_way_on(llm_of, settings):
    llm, form = llm_of("sdar"), {"grammar": 'start: count "."\ncount[stop="</a>"]: /[0-9]{2}/'}
    params = SamplingParams(structured_outputs=form, extra_args=wanting(llm, [1], "12 no"), max_tokens=20, **settings)
    (answer,) = llm.generate([[1]], params)[0].outputs
    assert (answer.text, answer.finish_reason) == ("12</a>.", "stop")


@pytest.mark.parametrize("form", [QWEN, GEMMA, XML, PLAIN], ids=["Qwen", "Gemma", "XML", "plain"])
@pytest.mark.parametrize("otherwise", [None, "text"])
def test_the_grammars_of_tool_calls_pass_the_check_that_requests_skip(form, otherwise):
    schema = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"enum": ["x", "xy"]}, "c": {}}}
    grammar = calls_grammar(form, {"f": schema | {"additionalProperties": False}}, True, otherwise, {})
    refuse_dead_ends(grammar, {})
    copy = StructuredOutputsParams(grammar=grammar.replace("\ncalls: ", "\ncalls: /(?s:.+)/ "))  # A user's is checked.
    with pytest.raises(ValueError, match="never end"):
        check_ends(copy, {})


@pytest.mark.parametrize("written", [r"/\w/", r"/[^\s]/", "/(?i)k/", "/./", '"é".."😀"', r"/\d/", "/[a-c]/"])
def test_a_class_has_the_characters_that_llguidance_matches(written):
    ranges, matcher = character_of(written).ranges, byte_matcher(f"start: {written}")
    edges = {code for first, last in ranges for code in (first - 1, first, last, last + 1)}
    for code in edges.union(range(0, sys.maxunicode, 9973)):
        if 0 <= code <= sys.maxunicode and not 0xD800 <= code < 0xE000:
            assert may_begin(matcher, chr(code)) == any(first <= code <= last for first, last in ranges), code


@pytest.mark.parametrize("name", _COMMON)
def test_an_imported_terminal_is_what_llguidance_imports(name):
    rules = f"%import common.{name} -> THEIRS\nOURS: /{_COMMON[name]}/\nstart: DIFFERENT\n"
    differences = byte_matcher(rules + "DIFFERENT: OURS & ~THEIRS | THEIRS & ~OURS | /x{99}/")
    assert not differences.is_error() and differences.compute_ff_bytes() == b"x" * 99


EXPRESSIONS = ["_", "0x1f", "set_bit(2)", "clear_bit(1)", "bit_and(0x6)", "bit_or(9)", "incr([1:3])", "decr([1:3])"]
CONDITIONS = ["true", "bit_set(1)", "bit_clear(3)", "is_ones([1:3])", "is_zeros([2:4])", "eq([1:3], 2)", "ne(_, 6)"]
CONDITIONS += ["lt(_, 6)", "le([0:3], 4)", "gt(_, 9)", "ge([2:4], 2)", "bit_count_eq(_, 2)", "bit_count_lt([1:4], 2)"]
CONDITIONS += ["and(bit_set(0), not(bit_set(1)))", "or(eq(_, 3), bit_count_ge(_, 3))"]


def filled(text, value):
    return fill(read_template([token for token, is_blank in pieces(text) if not is_blank]), value)


@pytest.mark.parametrize("value", range(16))
def test_parameters_are_worked_out_as_llguidance_does(value):
    for condition in CONDITIONS:
        matcher = byte_matcher(f'start: a::{value}\na::_: "x" %if {condition} | "y" %if lt(_, 99)')
        assert may_begin(matcher, "x") == (filled(f"%if {condition}", value) != [NEVER]), condition
    for expression in EXPRESSIONS:
        result = filled(f"b::{expression}", value)[0].removeprefix("b::")
        rules = f'start: a::{value}\na::_: b::{expression} %if lt(_, 99)\nb::_: "x" %if eq(_, {result}) | "y"'
        assert may_begin(byte_matcher(rules), "x"), expression
