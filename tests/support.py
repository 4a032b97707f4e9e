"""Tiny checkpoints, their reference outputs, and checks that many tests share."""

import json
import shutil
from collections import Counter
from functools import partial
from pathlib import Path
from threading import Barrier

from safetensors.torch import load_file, save_file

from unmask import LLM, SamplingParams
from unmask.models.loading.loader import Shard

DATA = Path(__file__).parent / "data"
SDAR = DATA / "sdar"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_cases(family):
    """Every case of a family: what its authors' code generates from tests/data/<family>."""
    files = [json.loads(file.read_text()) for file in sorted((DATA / family).glob("*cases.json"))]
    return [case | {"eos_token_ids": file.get("eos_token_ids")} for file in files for case in file["cases"]]


def tiny_llm(folder=SDAR, **options):
    """On the CPU backend, where outputs are exact."""
    return LLM(folder, **{"device": "cpu", "backend": "cpu", "max_model_len": 256} | options)


def run_cases(llm, cases, **overrides):
    params = [SamplingParams(**case["params"] | overrides) for case in cases]
    return llm.generate([case["prompt_token_ids"] for case in cases], params)


def assert_same_tokens(cases, outputs):
    """The data leaves the stop token out, so an answer that stops must have one of the model's after it."""
    for case, output in zip(cases, outputs, strict=True):
        endings = [[token] for token in case["eos_token_ids"]] if case["ended_by"] == "eos" else [[]]
        assert output.outputs[0].token_ids in [case["output_token_ids"] + ending for ending in endings], case["name"]


def assert_conforms(cases, outputs):
    assert_same_tokens(cases, outputs)
    for case, output in zip(cases, outputs, strict=True):
        answer = output.outputs[0]
        assert answer.finish_reason == {"eos": "stop", "length": "length"}[case["ended_by"]], case["name"]
        fewest, most = case.get("min_denoising_steps", 0), case["denoising_steps"]
        assert fewest <= output.metrics.denoising_steps <= most, case["name"]


def token_ids(outputs):
    return [[answer.token_ids for answer in output.outputs] for output in outputs]


def drain(engine, after_step=lambda: None, limit=5000):
    """Steps until the engine is idle, and returns the finished outputs by request id."""
    finished = {}
    for _ in range(limit):
        if not engine.has_work:
            return finished
        finished |= {output.request_id: output for output in engine.step() if output.finished}
        assert_pages_add_up(engine.scheduler)
        after_step()
    raise AssertionError(f"the engine still has work after {limit} steps")


def assert_pages_add_up(scheduler):
    manager, running = scheduler.pool, scheduler.running.values()
    assert not any(request.pages or request.sliding_pages for request in scheduler.waiting.values())
    assert len({request.slot for request in running}) == len(running)
    for pool, tables in (
        (manager, {request: (request.pages, 0) for request in running}),
        (manager.sliding, {request: (request.sliding_pages, request.first_sliding_page) for request in running}),
    ):
        held = Counter(page for pages, first in tables.values() for page in pages[first:])
        assert sorted([*pool.free, *pool.cached, *held]) == list(range(pool.num_pages))
        assert {page: count for page, count in enumerate(pool.holders) if count} == held
        assert set(pool.cached) <= set(pool.index.values()) == set(pool.key_of)
        for request, (pages, _) in tables.items():
            final = min(request.num_computed_tokens, request.plan.shareable)
            assert request.num_cached_pages * manager.page_size <= final
            for page in pages[final // manager.page_size :]:
                assert held[page] == 1 and page not in pool.key_of, "a page that can still be written is shared"


def thread_shards():
    """Two tensor-parallel ranks, each to be run on a thread of its own."""
    parts, meeting = [None, None], Barrier(2, timeout=60)

    def all_reduce(rank, x):
        parts[rank] = x
        meeting.wait()
        total = parts[0] + parts[1]
        meeting.wait()
        return total

    return [Shard(rank, 2, partial(all_reduce, rank)) for rank in range(2)]


def edited_copy(source, target, config=None, tensors=None):
    """A copy of a model folder. `config` updates config.json; `tensors` changes the dict of weights in place."""
    shutil.copytree(source, target)
    if config:
        (target / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    if tensors:
        weights = load_file(source / "model.safetensors")
        tensors(weights)
        save_file({name: tensor.contiguous() for name, tensor in weights.items()}, target / "model.safetensors")
    return target


def sharded_copy(source, target, file_of):
    """A copy of a model folder with an index, and each tensor in the file that `file_of` gives for its name."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = load_file(source / "model.safetensors")
    files = {name: file_of(name) for name in weights}
    for file in set(files.values()):
        (target / file).parent.mkdir(exist_ok=True)
        save_file({name: weights[name] for name in weights if files[name] == file}, target / file)
    (target / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return target
