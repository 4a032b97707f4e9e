"""Each kind of tokenizer gives the parser the bytes that its decoder will."""

import random

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support import SDAR
from unmask import StructuredOutputsParams
from unmask.models.tokenizer import Tokenizer
from unmask.sampler.grammar.compiler import GrammarCompiler
from unmask.sampler.grammar.vocabulary import Vocabulary


def byte_fallback():
    """Like Llama 2's: it marks spaces, and puts one before the first word."""
    names = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "c", "é", "bc", "ab", "▁a"]
    merges = [("b", "c"), ("a", "b"), ("▁", "a")]
    backend = Backend(models.BPE({name: i for i, name in enumerate(names)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(["<s>"])
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))


@pytest.mark.parametrize("make", [byte_fallback, lambda: Tokenizer.load(SDAR)], ids=["byte fallback", "byte level"])
def test_spelled_text_decodes_to_itself(make):
    tokenizer, rng = make(), random.Random(0)
    vocabulary = Vocabulary(tokenizer, 320, ())
    for _ in range(100):
        text = "".join(rng.choices([*"abc é€😀\n\0\xad\ufffd", "<s>", "<|im_end|>"], k=rng.randint(1, 8)))
        tokens = vocabulary.spell(text.encode())
        assert tokenizer.continuation(tokens) == text == b"".join(vocabulary.texts[i] for i in tokens).decode()


def test_forced_text_takes_the_tokenizers_own_merges_and_no_leading_space():
    tokenizer = byte_fallback()
    assert Vocabulary(tokenizer, 320, ()).spell(b"abc") == [tokenizer.id_of("a"), tokenizer.id_of("bc")]


def test_word_pieces_may_follow_a_forced_space():
    names = ["[UNK]", "a", "yes", "no", "##yes", "##no"]
    backend = Backend(models.WordPiece({name: i for i, name in enumerate(names)}, unk_token="[UNK]"))
    backend.decoder = decoders.WordPiece()
    compiler = GrammarCompiler(Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend)), len(names), [0])
    mask = compiler.compile(StructuredOutputsParams(choice=[" yes", " no"])).lexer.start.deep_copy().compute_bitmask()
    assert [name for i, name in enumerate(names) if mask[0] >> i & 1] == ["yes", "no"]
