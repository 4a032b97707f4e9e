"""A thought is returned apart from the answer, whatever its tags and however its tokens arrive."""

from functools import cache

import pytest
from transformers import PreTrainedTokenizerFast

from tests.diffusion_gemma import tiny
from tests.support import tiny_llm
from unmask import SamplingParams
from unmask.engine.output.text import TextStream
from unmask.engine.output.thoughts import thought_tags
from unmask.mixins import SamplerMixin
from unmask.models.tokenizer import Tokenizer

TAGS = {"channel": ("<|channel>thought", "<channel|>"), "tokens": ("<think>", "</think>")}
TAGS["text"] = TAGS["tokens"]


@cache
def tokenizer_with(style):
    special = tiny.SPECIAL if style == "channel" else tiny.SPECIAL[:3]
    backend = tiny.byte_tokenizer(special, TAGS["tokens"] if style == "tokens" else ())
    template = "<think></think>" if style == "text" else "none"
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template))


@pytest.mark.parametrize("style", TAGS)
@pytest.mark.parametrize(
    ("prompt", "written", "reasoning", "text"),
    [
        ("", "{open}\nso é\n\n<b\n{close}\n\nYes é", "so é\n\n<b", "Yes é"),
        ("", "\n{open}\nhm{close}Yes", "hm", "Yes"),
        ("{open}\n", "hm\n{close}Yes", "hm", "Yes"),
        ("{open}\n{close}", " Yes\n", None, " Yes\n"),
        ("", "{open}\n\n{close}\nYes", None, "Yes"),
        ("", "{open}\ncut short <", "cut short <", ""),
        ("", " <", None, " <"),
        ("", "{open}\nSTOP<pad> here{close}a<pad>b STOP c", "STOP here", "ab "),
    ],
)
def test_both_parts_only_grow_and_end_the_same(style, prompt, written, reasoning, text):
    tokenizer, spelled = tokenizer_with(style), dict(zip(("open", "close"), TAGS[style], strict=True))
    tags = thought_tags(tokenizer, "model\n" + prompt.format(**spelled))
    ids = tokenizer.encode(written.format(**spelled), add_special_tokens=False)
    for size in (1, 3, len(ids)):
        stream = TextStream(tokenizer, SamplingParams(stop=["STOP"]), tags)
        for start in range(0, len(ids), size):
            if stream.stop is None:
                stream.add(ids[start : start + size])
            assert text.startswith(stream.text[:]) and (reasoning or "").startswith(stream.reasoning[:])
        stream.close()
        assert (stream.reasoning[:] or None, stream.text[:]) == (reasoning, text)


def test_a_model_without_tags_has_no_thoughts():
    assert thought_tags(tokenizer_with("neither"), "<think>") is None


class Recite(SamplerMixin):
    """Makes the random model write `extra_args["ids"]`, which start at position 0."""

    def postprocess(self, batch, output):
        super().postprocess(batch, output)
        ids = batch.params[0].extra_args["ids"]
        output.tokens[:] = [ids[min(position, len(ids) - 1)] for position in batch.positions]
        output.accepted[:] = True


def test_chat_returns_the_thought_apart_and_plain_generation_does_not(gemma):
    llm = tiny_llm(gemma, sampler_mixins=[Recite])
    messages = [{"role": "user", "content": "2 + 2?"}]
    prompt = llm.prompts.chat(messages, enable_thinking=True)
    assert "<|think|>" in prompt.text and "<|think|>" not in llm.prompts.chat(messages).text
    said = llm.prompts.encode("<|channel>thought\nAdd them.<channel|>It is 4.<turn|>", add_special_tokens=False)
    params = SamplingParams(max_tokens=64, steps=1, temperature=0, extra_args={"ids": prompt.token_ids + said})
    answer = llm.chat(messages, params, chat_template_kwargs={"enable_thinking": True})[0].outputs[0]
    assert (answer.reasoning, answer.text, answer.token_ids) == ("Add them.", "It is 4.", said)
    streamed = [(out.outputs[0].reasoning, out.outputs[0].text) for _, out in llm.stream([prompt], params)]
    assert streamed == [(None, ""), ("Add the", ""), ("Add them.", "It is"), ("Add them.", "It is 4.")]
    plain = llm.generate([prompt.token_ids], params)[0].outputs[0]
    assert (plain.reasoning, plain.text) == (None, "thought\nAdd them.It is 4.")
