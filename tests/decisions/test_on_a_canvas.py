"""Decisions on a tiny DiffusionGemma, against a dense computation in transformers. Its sliding window is 8 tokens."""

import numpy as np
import pytest
import torch
import transformers

from tests.decisions.support import PARAGRAPHS, QUESTIONS, REQUEST, USER, assert_close, choices, messages, probabilities
from tests.diffusion_gemma import oracle, tiny
from tests.support import edited_copy, tiny_llm
from unmask import ContextLengthError, SamplingParams
from unmask.decisions import requests
from unmask.sampler.random import Stream, random_bits

FORM = "refund: {}\nteam: {}\nanger: {}"
LABELS = [["yes", "no"], "ABC", "123"]
OPEN, CLOSE = "<|channel>thought\n", "<channel|>"


class Dense:
    def __init__(self, folder):
        self.model = oracle.load(folder)
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def render(self, user=USER, thinking=False):
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": thinking}
        return self.tokenizer.apply_chat_template(messages(user), **options)

    def read(self, prompt, form=FORM, labels=LABELS, lead=(), seed=42, ranges=(), **inputs):
        canvas = [*lead, *self.encode(form.format(*["<pad>"] * len(labels)) + "<turn|>")]
        slots = [i for i, token in enumerate(canvas) if token == 0 and i >= len(lead)]
        own_seed = random_bits(seed, [0], 0, Stream.SAMPLE)
        for slot, bits in zip(
            slots, random_bits(own_seed, len(prompt) + np.array(slots), 0, Stream.NOISE), strict=True
        ):
            canvas[slot] = int(bits) % 288
        canvas += [0] * (-len(canvas) % 16)
        if ranges:
            row, column = torch.arange(len(prompt))[:, None], torch.arange(len(prompt))
            together = sum((row >= a) & (row < b) & (column >= a) & (column < b) for a, b in ranges).bool()
            causal = {"full_attention": column <= row, "sliding_attention": (column <= row) & (row - column < 8)}
            inputs["attention_mask"] = {
                kind: torch.where(seen | together, 0, -torch.inf)[None, None] for kind, seen in causal.items()
            }
        with torch.no_grad():
            logits = self.model(
                input_ids=torch.tensor([prompt]), decoder_input_ids=torch.tensor([canvas]), **inputs
            ).logits
        ids = [self.tokenizer.convert_tokens_to_ids(list(own)) for own in labels]
        return [logits[0, slot, own].softmax(-1).tolist() for slot, own in zip(slots, ids, strict=True)]

    def range_of(self, rendered, text):
        start = len(self.encode(rendered[: rendered.index(text)]))
        return start, start + len(self.encode(text))


@pytest.fixture(scope="module")
def dense(gemma):
    return Dense(gemma)


def many(count, name="q", one_line=True):
    """The questions, their part of the user's message, and their form."""
    questions = choices(count, name) if isinstance(count, int) else {f"{name}{i}": choices(1)["q0"] for i in count}
    closing = "Reply on one line with each question's id immediately followed by its label, separated by single spaces."
    text = "".join(f"Question {key}: ?\n  A: x\n  B: y\n\n" for key in questions)
    form = " ".join(key + "{}" for key in questions) if one_line else "\n".join(key + ": {}" for key in questions)
    return questions, "s\n\n" + text + (closing if one_line else USER.rpartition("\n")[2]), form


@pytest.mark.parametrize("seed", [None, 7])
def test_one_forward_reads_every_slot(llm, dense, seed):
    before = llm.engine.stats().forwards
    reply = llm.decide(**REQUEST, thinking="off", seed=seed)
    assert llm.engine.stats().forwards - before == 1
    prompt = dense.encode(dense.render())
    refund, team, anger = dense.read(prompt, seed=seed or 42)
    assert_close(reply, [refund, team, anger])
    answers = reply["answers"]
    assert list(answers) == list(QUESTIONS) and list(answers["team"]["probabilities"]) == ["billing", "tech", "sales"]
    assert answers["team"]["choice"] == ["billing", "tech", "sales"][np.argmax(team)]
    assert answers["team"]["confidence"] == pytest.approx(max(team), abs=1e-4)
    assert answers["anger"]["score"] == pytest.approx(anger[1] + 2 * anger[2], abs=1e-4)
    assert answers["anger"]["legend"] == {"0": "calm", "1": "annoyed", "2": "furious"}
    assert reply["usage"]["input_tokens"] == len(prompt)
    assert reply["diagnostics"].items() >= {"reads": 1, "thought_tokens": 0, "adaptive_think": False}.items()


def test_the_preset_has_ranges_and_calibration(llm, dense):
    rendered = dense.render()
    ranges = [dense.range_of(rendered, paragraph) for paragraph in PARAGRAPHS]
    (yes, _), team, anger = dense.read(dense.encode(rendered), ranges=ranges)
    assert team != pytest.approx(dense.read(dense.encode(rendered))[1], abs=1e-3)
    yes = yes if not 0.2 < yes < 0.8 else 0.801 if yes >= 0.5 else 0.199
    sharp = np.array(anger) ** (1 / 0.375)
    reply = llm.decide(**REQUEST, thinking="off", preset="super-decider")
    assert_close(reply, [[yes, 1 - yes], team, sharp / sharp.sum()])


def test_the_preset_follows_a_link_and_ignores_the_folders_above(gemma, llm, tmp_path):
    edited_copy(gemma, tmp_path / "super-decider")
    (tmp_path / "current").symlink_to(tmp_path / "super-decider")
    (tmp_path / "super-decider-runs").mkdir()
    (tmp_path / "super-decider-runs" / "base").symlink_to(gemma)
    for name, preset in (("current", "super-decider"), ("super-decider-runs/base", "none")):
        reply = tiny_llm(tmp_path / name, max_model_len=1024, num_pages=64).decide(**REQUEST, thinking="off")
        assert probabilities(reply) == probabilities(llm.decide(**REQUEST, thinking="off", preset=preset))


def test_the_preset_is_on_for_the_model_of_that_name(gemma, llm, tmp_path):
    (tmp_path / "Super-Decider").symlink_to(gemma)
    named = tiny_llm(tmp_path / "Super-Decider", max_model_len=1024, num_pages=64)
    for own, same in ((None, "super-decider"), ("none", None)):
        replies = (
            model.decide(**REQUEST, thinking="off", preset=preset) for model, preset in ((named, own), (llm, same))
        )
        assert probabilities(next(replies)) == probabilities(next(replies))


def test_eleven_questions_share_a_line_and_the_last_range_takes_in_the_closing(llm, dense):
    questions, user, form = many(11)
    rendered = dense.render(user)
    *paragraphs, last, closing = user.split("\n\n")[1:]
    ranges = [dense.range_of(rendered, text) for text in (*paragraphs, f"{last}\n\n{closing}")]
    expected = dense.read(dense.encode(rendered), form, ["AB"] * 11, ranges=ranges)
    assert_close(llm.decide("s", questions, thinking="off", preset="super-decider"), expected)


def test_questions_that_overflow_the_canvas_are_split_and_share_the_state(gemma, dense):
    llm = tiny_llm(gemma, max_model_len=2048, num_pages=512)
    reply = llm.decide("s", choices(30), thinking="off")
    expected = []
    for group, numbers in enumerate([range(25), range(25, 30)]):  # 25 take 114 of the 116 tokens for a form
        _, user, form = many(numbers, one_line=len(numbers) > 10)
        expected += dense.read(dense.encode(dense.render(user)), form, ["AB"] * len(numbers), seed=42 + 104729 * group)
    assert_close(reply, expected)
    assert reply["diagnostics"]["reads"] == 2 and llm.engine.stats().cached_prompt_tokens > 150


def test_an_empty_thought_goes_on_the_canvas_when_the_template_has_none(gemma, tmp_path):
    for file in gemma.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes().replace(b"'<|channel>thought\\n<channel|>'", b"''"))
    dense = Dense(tmp_path)
    assert CLOSE not in dense.render()
    expected = dense.read(dense.encode(dense.render()), lead=dense.encode(OPEN + CLOSE))
    assert_close(tiny_llm(tmp_path, max_model_len=1024, num_pages=64).decide(**REQUEST, thinking="off"), expected)


def think(llm, prompt, limit):
    params = SamplingParams(seed=42, max_tokens=limit, steps=8, stop_token_ids=[tiny.ID[CLOSE]])
    answer = llm.generate(prompt, params)[0].outputs[0]
    return [token for token in answer.token_ids if token != answer.stop_reason]


def test_always_reads_after_a_thought(llm, dense, monkeypatch):
    monkeypatch.setattr(requests, "THOUGHT_TOKENS", 24)
    prompt = dense.encode(dense.render(thinking=True) + OPEN)
    thought = think(llm, prompt, 24)
    reply = llm.decide(**REQUEST, thinking="always")
    assert_close(reply, dense.read([*prompt, *thought, tiny.ID[CLOSE]]))
    assert reply["diagnostics"]["thought_tokens"] == len(thought) > 0


def test_auto_replaces_only_the_unsure_answers_of_small_groups(llm, monkeypatch):
    monkeypatch.setattr(requests, "THOUGHT_TOKENS", 8)
    two = {key: QUESTIONS[key] for key in ("refund", "team")}
    batch = [{"state": f"case {seed}", "questions": two, "seed": seed} for seed in range(24)]
    off, always, auto = (
        llm.decide_many([own | {"thinking": mode} for own in batch]) for mode in ("off", "always", None)
    )
    seen = set()
    for first, second, reply in zip(off, always, auto, strict=True):
        unsure = [max(p) < bar for p, bar in zip(probabilities(first), (0.85, 0.7), strict=True)]
        assert probabilities(reply) == [probabilities(second if again else first)[i] for i, again in enumerate(unsure)]
        assert reply["diagnostics"]["adaptive_think"] == any(unsure)
        seen.add(sum(unsure))
    assert seen >= {0, 1}
    assert not any(
        reply["diagnostics"]["adaptive_think"] for reply in llm.decide_many([REQUEST | {"seed": s} for s in range(8)])
    )


@pytest.mark.parametrize("thinking", [False, True])
def test_with_an_image(llm, dense, gemma, thinking, monkeypatch):
    monkeypatch.setattr(requests, "THOUGHT_TOKENS", 96)
    picture = tiny.picture()
    pixels = transformers.Gemma4ImageProcessorPil(patch_size=2, pooling_kernel_size=3, max_soft_tokens=70)(
        picture, return_tensors="pt"
    )
    image = "<|image>" + "<|image|>" * int(pixels["num_soft_tokens_per_image"][0]) + "<image|>"
    prompt, lead = dense.encode(dense.render(image + USER, thinking)), []
    if thinking:  # the thought is cut to the 89 tokens that the canvas has left
        own = llm.prompts.chat(
            messages([{"type": "image", "image": picture}, {"type": "text", "text": USER}]), enable_thinking=True
        )
        own.token_ids.extend(dense.encode(OPEN))
        lead = [*dense.encode(OPEN), *think(llm, own, 96)[:89], tiny.ID[CLOSE]]
    inputs = {name: pixels[name] for name in ("pixel_values", "image_position_ids")}
    # transformers 5.17 builds the image's mask in `generate`, but drops it in a plain forward.
    encoder, ids = dense.model.model.encoder, torch.tensor([prompt])
    masks = encoder.create_masks_for_generate(
        encoder.config.get_text_config(),
        encoder.get_input_embeddings()(ids),
        None,
        None,
        torch.arange(len(prompt))[None],
        mm_token_type_ids=(ids == tiny.ID["<|image|>"]).long(),
    )
    expected = dense.read(prompt, lead=lead, attention_mask=masks, **inputs)
    assert_close(
        llm.decide(**REQUEST, images=[tiny.data_url(picture)], thinking="always" if thinking else None), expected
    )


@pytest.mark.parametrize("preset", ["none", "super-decider"])
def test_new_questions_about_a_long_state_recompute_less_than_a_page_of_it(llm, dense, preset):
    state = preset + "".join(np.random.default_rng(0).choice(list("abcdefgh "), 2000))
    llm.decide(state, choices(2), thinking="off", preset=preset)
    before = llm.engine.stats().cached_prompt_tokens
    llm.decide(state, QUESTIONS, thinking="off", preset=preset)
    through_state = dense.range_of(dense.render(state), state)[1]
    assert llm.engine.stats().cached_prompt_tokens - before > through_state - 16


def test_a_decision_is_the_same_in_a_batch_and_in_chunks(gemma, llm):
    batch = [REQUEST | {"thinking": "off", "preset": preset} for preset in ("none", "super-decider")]
    batch.append({"state": "s", "questions": choices(12), "thinking": "off"})
    chunked = tiny_llm(gemma, max_model_len=1024, page_size=5, num_pages=200, max_num_batched_tokens=100)
    assert list(map(probabilities, chunked.decide_many(batch))) == [probabilities(llm.decide(**own)) for own in batch]


@pytest.mark.parametrize("limit", ["max_model_len", "num_pages"])
def test_auto_keeps_its_first_answer_when_no_thought_fits(gemma, llm, limit):
    request = {"state": "s", "questions": {"q": {"type": "score", "criteria": list(range(26))}}}
    replies = llm.decide_many([request | {"thinking": "off", "seed": seed} for seed in range(8)])
    seed = next(seed for seed, reply in enumerate(replies) if reply["answers"]["q"]["confidence"] < 0.7)
    sizes = {"max_model_len": 1024, "num_pages": 1024, limit: replies[seed]["usage"]["input_tokens"] + 16}
    tight = tiny_llm(gemma, page_size=1, **sizes)
    assert tight.decide(**request, seed=seed)["answers"] == replies[seed]["answers"]
    with pytest.raises(ContextLengthError):
        tight.decide(**request, thinking="always")
