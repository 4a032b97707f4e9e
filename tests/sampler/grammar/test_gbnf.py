"""GBNF means what it does in llama.cpp: a context-free grammar over characters, with no lexer."""

import random
import re
from itertools import product

import pytest

from tests.sampler.grammar.support import constraint_of, wanting
from unmask import SamplingParams
from unmask.sampler.grammar.gbnf.lark import gbnf_to_lark
from unmask.sampler.grammar.limits import Bytes, new_matcher

ALPHABET, LONGEST = "abéè", 5  # The last two begin with the same byte.
TEXTS = ["".join(letters) for size in range(LONGEST + 1) for letters in product(ALPHABET, repeat=size)]
NAMES = ["root", "Start", "x-1"]
CLASSES = {"[ab]": "ab", "[^a]": "béè", r"[\u00e9]": "é", r"[b-\xe8]": "bè", ".": ALPHABET, "[^b-é]": "a"}
COUNTS = {"*": (0, LONGEST), "+": (1, LONGEST), "?": (0, 1), "{2}": (2, 2), "{1,2}": (1, 2), "{2,}": (2, LONGEST)}


def joined(firsts, seconds):
    fitting = [[second for second in seconds if len(second) <= room] for room in range(LONGEST + 1)]
    return {first + second for first in firsts for second in fitting[LONGEST - len(first)]}


def repeated(texts, least, most):
    powers = [{""}]
    for _ in range(most):
        powers.append(joined(powers[-1], texts))
    return set().union(*powers[least:])


def random_expression(rng, depth):
    """Its GBNF, and a function from each rule's short sentences to its own."""
    kind = rng.choice(["sequence", "sequence", "choice", "repeat", "repeat", "leaf"]) if depth else "leaf"
    if kind == "leaf":
        text, name, listed = rng.choice(TEXTS[:21]), rng.choice(NAMES), rng.choice(list(CLASSES))
        literal = f'"{text}"', lambda known: {text}
        return rng.choice([literal, literal, (name, lambda known: known[name]), (listed, lambda _: {*CLASSES[listed]})])
    (left, of_left), (right, of_right) = random_expression(rng, depth - 1), random_expression(rng, depth - 1)
    if kind == "sequence":
        return f"{left} {right}", lambda known: joined(of_left(known), of_right(known))
    if kind == "choice":
        return f"({left} |\n {right})", lambda known: of_left(known) | of_right(known)
    operator = rng.choice(list(COUNTS))
    return f"({left}){operator}", lambda known: repeated(of_left(known), *COUNTS[operator])


def nested(text, of_rule):
    return f'{text} | "aè" root "b"', lambda known: of_rule(known) | joined(joined({"aè"}, known["root"]), {"b"})


def short_sentences(rules):
    """The least fixed point of the rules, as sets of texts."""
    known = {name: set() for name in rules}
    while (more := {name: of_rule(known) for name, (_, of_rule) in rules.items()}) != known:
        known = more
    return known["root"]


def accepted(matcher, tokenizer, text=""):
    """The short texts that the matcher accepts. No text that it allows to begin may be a dead end."""
    assert not matcher.is_error(), text
    probe = matcher.deep_copy()
    probe.compute_bitmask()
    assert not probe.is_error(), text
    found = {text} if matcher.is_accepting() else set()
    for letter in ALPHABET if len(text) < LONGEST else ():
        after, tokens = matcher.deep_copy(), tokenizer(letter)
        if after.try_consume_tokens(tokens) == len(tokens):
            found |= accepted(after, tokenizer, text + letter)
    return found


@pytest.mark.parametrize("seed", range(3))
def test_random_grammars_accept_just_the_short_texts_that_they_derive(seed, count=60):
    rng, tokenizer, compared = random.Random(seed), Bytes(1, {0: "</s>"}), 0
    for _ in range(count):
        rules = {name: random_expression(rng, 3 if name == "root" else 2) for name in NAMES}
        if rng.random() < 0.8:  # A grammar without recursion is one lexeme, which is the easy case.
            rules["root"] = nested(*rules["root"])
        grammar = "\n".join(f"{name} ::= {text}  # a rule" for name, (text, _) in rules.items())
        try:
            lark = gbnf_to_lark(grammar)
        except ValueError as error:
            assert "can never end" in str(error)
            continue
        assert accepted(new_matcher(tokenizer.compiled, lark), tokenizer) == short_sentences(rules), grammar
        compared += 1
    assert compared >= count // 3


@pytest.mark.parametrize(
    ("grammar", "sentences", "misses"),
    [
        ('root ::= words "."\nwords ::= [A-Za-z ,.]+', ["a.", "Hi, you.."], [".", "a"]),
        ('root ::= [a-z.]+ "." | "(" root ")"', ["a.", "((a..))"], ["(a)", "(.)"]),
        ('root ::= ("a" | "ab") "bc"', ["abc", "abbc"], ["ab", "abbbc"]),
        (r'root ::= "d\u00e9cembre" | "\x41\U0001F600\t\\\"\[/"', ["décembre", 'A😀\t\\"[/'], ["d\ue9cembre"]),
        (r"root ::= [-a\]^] [a\-c] [a-] [^\n] .", ["]-a!\n", "^c-é😀"], ["ab-a\n", "aaa\na"]),
        ('\ufeff# notes\r\nroot ::=\r\n  "a" # one\r\n  | "z"\r\n', ["a", "z"], ["az"]),
        ('root ::= start a-b a_b\nstart ::= "s"\na-b ::= "1"\na_b ::= "2"', ["s12"], ["s11", "s22"]),
        ('root ::= "ab"{ 2 } "c"{0} "#"?+ | ', ["abab", "abab##", ""], ["abb", "ababc"]),
        ('root ::= "old"\nroot ::= root "+" | "new"', ["new++"], ["old"]),
    ],
)
def test_a_grammar_means_what_it_says(llm_of, grammar, sentences, misses):
    constraint = constraint_of(llm_of("sdar"), {"grammar": grammar})
    assert [text for text in sentences + misses if constraint.accepts(text)] == sentences


def test_an_answer_stops_where_a_greedy_lexer_would_not(llm_of):
    llm, form = llm_of("sdar"), {"grammar": 'root ::= words "." | "(" root ")"\nwords ::= [A-Za-z ,.]+'}
    params = SamplingParams(structured_outputs=form, extra_args=wanting(llm, [1], "Hi, you."))
    answer = llm.generate([[1]], params)[0].outputs[0]
    assert (answer.text, answer.finish_reason) == ("Hi, you.", "stop")


def test_the_inside_of_a_string_is_one_lexeme_so_that_its_masks_are_quick():
    grammar = 'root ::= "[" (root | text | "true") "]"\ntext ::= "\\"" char* "\\""\nchar ::= [^"\\\\] | "\\\\" ["n]'
    assert re.search(r"^R\d+: R\d+\{0,\}$", gbnf_to_lark(grammar), re.MULTILINE)
