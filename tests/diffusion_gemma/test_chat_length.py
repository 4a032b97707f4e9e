"""Without `max_tokens`, a chat runs until the model stops or its room ends, from every front end."""

import asyncio
import io
import sys

import pytest

from tests.batch.support import batch, by_row, write_jsonl
from tests.diffusion_gemma.tiny import CANVAS
from tests.server.support import HELLO, serving
from tests.support import edited_copy, tiny_llm
from unmask import AsyncLLM, SamplingParams
from unmask.cli.main import run

CONTEXT = 330  # past the checkpoint's max_new_tokens, and past the 256 of a model that has none
ENDLESS = {"ignore_eos": True, "steps": 1, "seed": 0}
FLAGS = ["--max-model-len", str(CONTEXT), "--num-pages", "64", "--ignore-eos", "--steps", "1"]


def length(output):
    return len(output.prompt_token_ids) + len(output.outputs[0].token_ids)


def test_a_chat_runs_to_the_end_of_the_context_or_to_a_stop(gemma):
    llm = tiny_llm(gemma, max_model_len=CONTEXT, num_pages=64)
    (output,) = llm.chat(HELLO, SamplingParams(**ENDLESS))
    assert (length(output), output.outputs[0].finish_reason) == (CONTEXT, "length")
    ids = output.outputs[0].token_ids
    last_new = max(map(ids.index, ids))
    (stopped,) = llm.chat(HELLO, SamplingParams(**ENDLESS, stop_token_ids=[ids[last_new]]))
    assert last_new > 256 and stopped.outputs[0].token_ids == ids[: last_new + 1]
    assert len(llm.generate("hello", SamplingParams(**ENDLESS))[0].outputs[0].token_ids) == 2 * CANVAS


def test_a_small_pool_ends_the_chat_and_does_not_refuse_it(gemma):
    (output,) = tiny_llm(gemma, num_pages=25, page_size=4).chat(HELLO, SamplingParams(**ENDLESS))
    assert 100 - CANVAS < length(output) <= 100


def test_a_length_in_the_models_decoding_defaults_holds(gemma, tmp_path):
    folder = edited_copy(gemma, tmp_path / "model", {"decoding_defaults": {"max_tokens": 5}})
    assert len(tiny_llm(folder, num_pages=64).chat(HELLO, SamplingParams(**ENDLESS))[0].outputs[0].token_ids) == 5


def test_through_the_server(gemma):
    with serving(gemma, engine={"max_model_len": CONTEXT, "sampler_mixins": []}) as server:
        assert server.chat(**ENDLESS).usage.total_tokens == CONTEXT


def test_the_playground_records_no_length_that_it_did_not_use(gemma):
    playback = pytest.importorskip("unmask.playground.playback")

    async def last_frame(llm):
        asked = playback.Frame("gemma", "hello", HELLO, {"steps": "1", "ignore_eos": "true"})
        return [frames async for frames in playback.play({"gemma": llm}, [asked], 0)][-1][0]

    with AsyncLLM(gemma, device="cpu", max_model_len=CONTEXT, num_pages=64) as llm:
        frame = asyncio.run(last_frame(llm))
    assert length(frame.output) == CONTEXT and frame.params.max_tokens is None


def test_in_the_terminal(gemma, llm, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"hello there\n")))
    assert run(["chat", "--model", str(gemma), "--device", "cpu", *FLAGS]) == 0
    assert f"{CONTEXT - len(llm.prompts.chat(HELLO).token_ids)} tokens in" in capsys.readouterr().err


@pytest.mark.parametrize("openai", [False, True])
def test_in_batch_rows(gemma, tmp_path, openai):
    request = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": HELLO}}
    rows = write_jsonl(tmp_path / "in.jsonl", [request] if openai else [{"messages": HELLO}, {"prompt": "hello"}])
    assert batch(rows, tmp_path / "out.jsonl", "--model", gemma, *FLAGS, *([] if openai else ["--chat"])) == 0
    replies = [line["response"]["body"] if openai else line for line in by_row(tmp_path / "out.jsonl")]
    assert {reply["usage"]["total_tokens"] for reply in replies} == {CONTEXT}
