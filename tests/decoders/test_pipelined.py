"""D2F against a plain loop written from its rules. Its authors' code was read, and not run."""

import re

import pytest
import torch

from tests.batch.support import batch, by_row, write_jsonl
from tests.decoders.support import answer, run
from tests.families.support import random_prompt, raw_logits
from tests.models.test_adapters import make
from tests.server.support import joined, serving
from tests.support import DATA, tiny_llm
from unmask import ParameterError, SamplingParams
from unmask.decoders.block import Pipelined

pytestmark = pytest.mark.parametrize(("family", "shift"), [("llada", 0), ("dream", 1)])

NAMES = ("block_size", "max_tokens", "threshold", "open_block_threshold", "semi_complete_threshold")
SETTINGS = [
    dict(zip(NAMES, values, strict=True))
    for values in [(4, 24, 0.9, 0.1, 0.95), (8, 32, 0.6, 0.1, 0.5), (6, 18, 1.0, 0.5, 0.9), (3, 21, 0.4, 0.0, 0.0)]
]
REQUESTS = [
    (random_prompt(length, number), settings | {"stop_token_ids": stops})
    for number, settings in enumerate(SETTINGS)
    for length, stops in ((1 + number, []), (19, list(range(280, 300))))
]


def plain_loop(llm, shift, prompt, settings):
    """The answer's tokens, the step that wrote each, and the most blocks that had masks at once."""
    size, length, bar, opening, semi_complete = (settings[name] for name in NAMES)
    mask, stops = llm.engine.scheme.mask_id, {*llm.engine.scheme.stop_ids, *settings["stop_token_ids"]}
    x, blocks, written, step, most = list(prompt), [], {}, 0, 0
    while True:
        progress = [1.0] + [sum(at in written for at in block) / size for block in blocks]
        if progress[-1] >= opening and stops.isdisjoint(x[len(prompt) :]) and len(blocks) < length // size:
            blocks.append(range(len(x), len(x) + size))
            x += [mask] * size
        if len(written) == len(blocks) * size:
            break
        number = torch.tensor([0] * len(prompt) + [n + 1 for n, block in enumerate(blocks) for _ in block])
        probabilities = raw_logits(llm.engine.model, x, number[None, :] <= number[:, None]).softmax(1).roll(shift, 0)
        probabilities[:, mask] = 0
        confidence, best = probabilities.max(1)
        most = max(most, sum(any(at not in written for at in block) for block in blocks))
        for block, before in zip(blocks, progress, strict=False):
            masks = [at for at in block if at not in written]
            chosen = [at for at in masks if confidence[at] > bar]
            if masks and not chosen and before >= semi_complete:
                chosen = [max(masks, key=lambda at: confidence[at])]
            for at in chosen:
                x[at], written[at] = int(best[at]), step
        step += 1
    end = next((at + 1 for at in range(len(prompt), len(x)) if x[at] in stops), len(x))
    return x[len(prompt) : end], [written[at] for at in range(len(prompt), end)], most


def test_it_writes_the_plain_loops_tokens_at_the_same_steps_however_it_is_run(family, shift):
    llm = tiny_llm(DATA / family, variant="d2f", page_size=3, num_pages=80, max_num_batched_tokens=56)
    expected = [plain_loop(llm, shift, *request) for request in REQUESTS]
    assert max(most for *_, most in expected) > 2
    alone = [run(llm, [request])[0] for request in REQUESTS]
    assert {output.outputs[0].finish_reason for output in alone} == {"stop", "length"}
    warm = run(llm, REQUESTS)
    assert warm[1].num_cached_tokens == 18
    llm.reset_prefix_cache()
    for outputs in (alone, warm, *(run(llm, REQUESTS, overlap, preempt_every=4) for overlap in (False, True))):
        answers = [output.outputs[0] for output in outputs]
        assert [(own.token_ids, own.commit_steps) for own in answers] == [each[:2] for each in expected]


def test_only_an_equal_prompt_shares_its_kv(family, shift):
    llm, prompt = tiny_llm(DATA / family, variant="d2f", page_size=2, num_pages=80), random_prompt(13)
    outputs = [run(llm, [(ids, SETTINGS[0])])[0] for ids in (prompt, [*prompt[:-1], 5], [*prompt, 1, 2, 3, 4], prompt)]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 12]


def test_it_takes_a_grammar_and_the_controls(family, shift):
    llm, pattern = tiny_llm(DATA / family, variant="d2f", page_size=3, num_pages=80), r"[a-m]{2,6} and then [0-9]{5}"
    sampled = {"block_size": 4, "max_tokens": 32, "temperature": 1.0, "seed": 0, "n": 2, "presence_penalty": 0.3}
    extras = {"structured_outputs": {"regex": pattern}}, {"min_tokens": 9, "stop_token_ids": range(100), "logprobs": 0}
    requests = [(random_prompt(7), sampled | extra) for extra in extras]
    formed, bounded = outputs = [output.outputs for output in run(llm, requests)]
    assert all(re.fullmatch(pattern, own.text) for own in formed) and all(len(own.logprobs) >= 9 for own in bounded)
    assert [output.outputs for output in run(llm, requests, overlap=True, preempt_every=3)] == outputs


def test_the_adapters_name_picks_it(tmp_path, family, shift):
    adapter, merged = make(tmp_path, DATA / family, ("q_proj", "v_proj"))
    adapter = adapter.rename(tmp_path / "Decoder-ddt_test-20k")  # as its authors' trainer names it
    with pytest.raises(ParameterError, match=r"ddt_test-20k may have been trained for 'plain' or 'd2f' .*--variant"):
        tiny_llm(DATA / family, adapter=adapter)
    for variant in ("plain", "d2f"):
        scheme = tiny_llm(DATA / family, adapter=adapter, variant=variant, num_pages=8).engine.scheme
        assert isinstance(scheme, Pipelined) == (variant == "d2f")
    llm = tiny_llm(DATA / family, adapter=adapter.rename(tmp_path / "D2F_Lora"), num_pages=8)
    tokens, *_ = plain_loop(tiny_llm(merged, num_pages=8), shift, *REQUESTS[0])
    assert run(llm, REQUESTS[:1])[0].outputs[0].token_ids == tokens


def test_it_streams_its_blocks_in_order_and_a_stop_string_cuts_them(family, shift):
    llm, (prompt, settings) = tiny_llm(DATA / family, variant="d2f", num_pages=16), REQUESTS[0]
    tokens, *_ = plain_loop(llm, shift, prompt, settings)
    shown = [output.outputs[0] for _, output in llm.stream([prompt], SamplingParams(**settings), "drafts")]
    assert all(own.token_ids == tokens[: len(own.token_ids)] for own in shown) and shown[-1].token_ids == tokens
    assert len({len(own.token_ids) for own in shown}) > 3
    assert max(len(own.draft) for own in shown) > settings["block_size"]
    stop = re.findall("[a-z]", text := shown[-1].text)[-1]
    own = answer(llm, prompt, **settings, stop=stop)
    assert (own.text, own.stop_reason) == (text[: text.index(stop)], stop)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_server_and_a_batch_file_take_its_adapter(tmp_path, family, shift):
    adapter, merged = make(tmp_path, DATA / family, ("q_proj", "v_proj"))
    adapter, plain = adapter.rename(tmp_path / "D2F_Lora"), tiny_llm(merged, num_pages=8)
    prompt, settings = REQUESTS[0]
    text = plain.engine.tokenizer.pretrained.decode(plain_loop(plain, shift, prompt, settings)[0], True)
    with serving(DATA / family, engine={"adapter": str(adapter)}) as server:
        assert joined(server.complete(prompt, stream=True, **settings), lambda choice: choice.text) == [text]
    rows, out = write_jsonl(tmp_path / "in.jsonl", [{"prompt": prompt} | settings]), tmp_path / "out.jsonl"
    assert batch(rows, out, "--model", DATA / family, "--adapter", adapter, "--num-pages", 16) == 0
    assert [line["text"] for line in by_row(out)] == [text]
