"""A token's offset is where its text, or the character that it is a part of, starts."""

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from unmask.decoders.prompt import Prompt
from unmask.engine.output.records import Logprob
from unmask.models.tokenizer import Tokenizer
from unmask.protocol.logprobs import TextOffsets, chat_logprobs, echoed, prompt_offsets


@pytest.fixture(scope="module")
def tokenizer():
    """Llama 2's kind: it adds a first token and a space, and spells what it lacks in byte tokens."""
    names = ["<s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    built = tokenizers.Tokenizer(
        models.BPE({name: i for i, name in enumerate(names)}, [("▁", "a")], byte_fallback=True)
    )
    built.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    built.decoder = decoders.Sequence(steps)
    built.add_special_tokens(["<s>"])
    built.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=built))


def spelled(raw):
    return [4 + byte for byte in raw]


@pytest.mark.parametrize(
    ("ids", "skip", "offsets"),
    [
        ([3, *spelled("🙂é".encode()), 3], True, [0, 2, 2, 2, 2, 3, 3, 4]),
        ([2, 0, 2], True, [0, 1, 1]),
        ([2, 0, 2], False, [0, 1, 4]),
        ([*spelled("é".encode() + b"\xff"), 2, 2], True, [0, 0, 1, 3, 4]),  # a stray byte spoils its whole run
    ],
)
def test_offsets_follow_the_decoded_text(tokenizer, ids, skip, offsets):
    assert TextOffsets(tokenizer, skip).add(ids) == offsets
    assert tokenizer.continuation(ids, skip)[offsets[-1] :] == tokenizer.piece(ids[-1])


def test_an_echoed_prompt_is_placed_as_it_is_shown(tokenizer):
    ids = tokenizer.encode("aé a")
    assert prompt_offsets(Prompt(ids, "aé a"), tokenizer) == [0, 0, 1, 1, 2]
    for prompt, text, offsets in ((Prompt(ids), "<s> aé a", [0, 3, 5, 5, 6]), (Prompt(ids[1:]), "aé a", [0, 1, 1, 2])):
        assert (echoed(prompt, tokenizer), prompt_offsets(prompt, tokenizer)) == (text, offsets)


def test_a_byte_token_has_its_byte(tokenizer):
    entries = [{token: Logprob(0.0, 1, tokenizer.piece(token))} for token in spelled("é".encode())]
    assert [entry["bytes"] for entry in chat_logprobs(entries, 0, tokenizer)["content"]] == [[0xC3], [0xA9]]
