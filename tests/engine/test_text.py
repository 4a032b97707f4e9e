"""Any tokens stream to the text that a plain request gets, and a fault in one request's text stays with it."""

import random
from functools import cache

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support import SDAR, drain, edited_copy, tiny_llm
from unmask import SamplingParams
from unmask.engine.output.completion import CompletionBuilder
from unmask.engine.output.text import TextStream
from unmask.mixins import SamplerMixin
from unmask.models.tokenizer import Tokenizer

KINDS = ["byte-level", "byte-fallback", "byte-fallback that strips a space"]
CHARACTERS = "ab \né€😀\ufffd"
SPECIAL = ["<pad>", "<|eot_id|>"]
PROMPT = [1, 2, 3]


@cache
def tokenizer_of(kind):
    if kind == "byte-level":
        splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        ((spelled, _),) = splitter.pre_tokenize_str("a€ 😀b")
        pieces = [spelled[start : start + size] for size in (2, 3) for start in range(len(spelled) - size + 1)]
        tokens = [*sorted(splitter.alphabet()), *pieces]  # some pieces end one character and start the next
        backend = tokenizers.Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
        backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
    else:
        tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "a", "b", "▁", "▁a", "ab", "▁▁", "é", "\ufffd"]
        vocabulary = {token: number for number, token in enumerate(tokens)}
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)] if "strips" in kind else steps)
    backend.add_special_tokens(SPECIAL)
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))


def any_tokens(backend, draw):
    """Whole and cut characters, stray bytes, longer pieces, special tokens, and ids past the tokenizer's end."""
    ids, size = [], backend.get_vocab_size()
    for _ in range(draw.randrange(12)):
        character = backend.encode(draw.choice(CHARACTERS)).ids
        others = [character[:-1], [draw.randrange(256)], [draw.randrange(256, size + 1)]]
        ids += draw.choices([character, *others], [5, 1, 1, 3])[0]
    return ids


def decoded(backend, ids, skip=True):
    """The library's text for them, in the middle of other text."""
    return backend.decode([backend.token_to_id("a"), *ids], skip)[1:]


def streamed(tokenizer, ids, params, draw):
    """The joined pieces of a stream that gets a few tokens at a time, and how many tokens it took."""
    stream, text, taken = TextStream(tokenizer, params, None), "", 0
    while taken < len(ids) and not stream.stop:
        taken += stream.add(ids[taken : taken + draw.choice((1, 2, 3, 5, 8, 13))])
        text += stream.text[len(text) :]
    stream.close()
    return text + stream.text[len(text) :], taken


@pytest.mark.parametrize("kind", KINDS)
def test_any_tokens_stream_to_the_plain_text(kind):
    tokenizer = tokenizer_of(kind)
    for seed in range(1500):
        draw = random.Random(seed)
        ids, skip = any_tokens(tokenizer.backend, draw), draw.random() < 0.7
        for stop in (None, ["ab never"]):
            params = SamplingParams(skip_special_tokens=skip, stop=stop)
            text, _ = streamed(tokenizer, ids, params, draw)
            assert text == decoded(tokenizer.backend, ids, skip), seed


def stop_by_the_library(backend, ids, stop):
    """How many tokens its own stream takes to show the stop string. None if that stream raises."""
    stream, text = decoders.DecodeStream([backend.token_to_id("a")], True), ""
    for count, token in enumerate(ids, 1):
        try:
            text += stream.step(backend, token) or ""
        except Exception:  # noqa: BLE001 - the library raises plain Exception
            return None
        if stop in text:
            return count
    return len(ids)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stop_string_ends_any_tokens_where_the_library_shows_it(kind):
    tokenizer, cut_short = tokenizer_of(kind), 0
    for seed in range(1500):
        draw = random.Random(seed)
        ids, stop = any_tokens(tokenizer.backend, draw), "".join(draw.choices(CHARACTERS[:-1], k=draw.randint(1, 2)))
        text, taken = streamed(tokenizer, ids, SamplingParams(stop=[stop]), draw)
        assert text == decoded(tokenizer.backend, ids[:taken]).partition(stop)[0], seed
        assert stop_by_the_library(tokenizer.backend, ids, stop) in (taken, None), seed
        cut_short += taken < len(ids)
    assert cut_short > 150


class Recite(SamplerMixin):
    """Makes the model write each request's `extra_args["ids"]` after the prompt, and then repeat the last."""

    def postprocess(self, batch, output):
        super().postprocess(batch, output)
        for proposal, (block, position) in enumerate(zip(batch.block_of, batch.positions, strict=True)):
            ids = batch.params[block].extra_args["ids"]
            output.tokens[proposal] = ids[min(position - len(PROMPT), len(ids) - 1)]


@pytest.fixture(scope="module", params=[False, True], ids=["in turn", "overlapped"])
def llm(request, tmp_path_factory):
    folder = edited_copy(SDAR, tmp_path_factory.mktemp("text") / "model", {"mask_token_id": 311})
    tokenizer_of("byte-fallback").backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")
    llm = tiny_llm(folder, sampler_mixins=[Recite], num_pages=64)
    llm.engine.overlap = request.param
    return llm


def reciting(llm, text, more=(), **settings):
    ids = [*llm.engine.tokenizer.encode(text), *more]
    return SamplingParams(**{"max_tokens": len(ids)} | settings, seed=0, ignore_eos=True, extra_args={"ids": ids})


def plain_and_streamed(llm, params):
    """The plain answer, which the stream must join to."""
    text, answer = "", llm.generate(PROMPT, params)[0].outputs[0]
    for _, output in llm.stream([PROMPT], params):
        text += output.outputs[0].text[len(text) :]
    assert text == answer.text and output.outputs == [answer]
    return answer


@pytest.mark.parametrize("stop", [None, ["never"]])
def test_a_stray_byte_after_a_whole_character_and_a_cut_character(llm, stop):
    stray = plain_and_streamed(llm, reciting(llm, "a€", [0xFF, 257], stop=stop))
    assert (stray.text, stray.finish_reason) == ("a" + "\ufffd" * 4 + "b", "length")
    assert plain_and_streamed(llm, reciting(llm, "a€€", max_tokens=6, stop=stop)).text == "a" + "\ufffd" * 5


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(("stop", "text"), [("<|eot_id|>", "a€b"), ("b<|eot_id|>", "a€")])
def test_a_stop_string_may_spell_a_special_token(llm, skip, stop, text):
    answer = plain_and_streamed(llm, reciting(llm, "a€b<|eot_id|>aaaa", stop=[stop], skip_special_tokens=skip))
    assert (answer.text, answer.stop_reason, len(answer.token_ids)) == (text, stop, 6)


@pytest.mark.parametrize("method", [(TextStream, "add"), (TextStream, "close"), (CompletionBuilder, "output")])
@pytest.mark.parametrize("report", ["final", "drafts"])
def test_a_fault_in_one_requests_text_fails_it_alone(llm, monkeypatch, method, report):
    engine, original = llm.engine, getattr(*method)
    for name in ("first", "faulty", "last"):
        engine.add(engine.input_processor.prepare(PROMPT, reciting(llm, "ab€ab€ab"), name, report))
    _, builder = engine.output_processor.answers["faulty"]

    def faulty(self, *arguments, **named):
        if self in (builder, builder._text):
            raise KeyError("the cause")
        return original(self, *arguments, **named)

    monkeypatch.setattr(*method, faulty)
    answers = {name: output.outputs[0] for name, output in drain(engine).items()}
    assert answers["first"].text == answers["last"].text == "ab€ab€ab"
    assert answers["faulty"].finish_reason == "error" and "KeyError('the cause')" in answers["faulty"].error
    assert engine.stats().held_pages == 0
