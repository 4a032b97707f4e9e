import asyncio
import json

import pyarrow
import pytest

from tests.support import tiny_llm
from unmask import ParameterError, SamplingParams
from unmask.batch import Generate

pytestmark = pytest.mark.slow

block = pytest.importorskip("ray.data.block")


@pytest.fixture(scope="module")
def generate():
    return Generate("demo", SamplingParams(max_tokens=6), device="cpu")


@pytest.mark.parametrize("batch_format", ["numpy", "pandas", "pyarrow"])
def test_every_batch_format_keeps_conversations_token_ids_and_gaps(generate, batch_format):
    def answers(**columns):
        batch = block.BlockAccessor.for_block(pyarrow.table(columns)).to_batch_format(batch_format)
        table = asyncio.run(generate(batch))
        assert table.schema.field("error").type == pyarrow.string() and table["error"].null_count == 2
        return table["text"].to_pylist()

    llm, params = tiny_llm("demo"), [SamplingParams(max_tokens=2), SamplingParams(max_tokens=6)]
    chats, ids = [[{"role": "user", "content": f"upper {word}"}] for word in ("sea", "sky")], [[97, 98], [99, 100]]
    assert answers(messages=chats, max_tokens=[2, None]) == [out.outputs[0].text for out in llm.chat(chats, params)]
    assert answers(prompt=ids, max_tokens=[2, None]) == [out.outputs[0].text for out in llm.generate(ids, params)]


def test_a_dataset_without_prompts_is_refused(generate):
    with pytest.raises(ParameterError, match="set prompt_column"):
        asyncio.run(generate(pyarrow.table({"question": ["a"]})))


def test_a_dataset_may_hold_decisions(generate):
    questions = {"task": {"type": "choice", "criteria": {"sort": None, "add": None}}}
    expected = tiny_llm("demo", max_model_len=512).decide("sort 2 1", questions)["answers"]
    table = asyncio.run(generate(pyarrow.table({"state": ["sort 2 1"], "questions": [json.dumps(questions)]})))
    assert json.loads(table["output"][0].as_py())["answers"] == expected


def test_a_seed_needs_ids_and_then_equal_prompts_get_different_samples():
    seeded = Generate("demo", SamplingParams(seed=1, temperature=1.5, max_tokens=8), chat=True, device="cpu")
    prompts = {"prompt": ["shuffle planet"] * 4}
    for ids in ({}, {"id": [1, 2, None, None]}):
        with pytest.raises(ParameterError, match="each row needs an `id`"):
            asyncio.run(seeded(pyarrow.table(prompts | ids)))
    assert len(asyncio.run(seeded(pyarrow.table(prompts | {"id": [1, 2, 3, 4]})))["text"].unique()) > 1
