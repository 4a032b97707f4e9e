"""Ranks on gloo give what one gives, and none outlives or hangs the others."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import psutil
import pytest
import torch

from tests.diffusion_gemma import tiny
from tests.server.mixins import PATIENCE, until
from tests.server.support import gated, serving
from tests.support import DATA, SDAR, assert_conforms, load_cases, run_cases, tiny_llm, token_ids
from unmask import AsyncLLM, EngineDeadError, ModelError, ParameterError, SamplingParams
from unmask.engine.worker import parallel
from unmask.engine.worker.parallel import Group
from unmask.engine.worker.runner import Runner
from unmask.errors import GenerationError

DIED = r"rank 1 has died \(Killed"


def two_ranks(folder, **options):
    return tiny_llm(folder, tensor_parallel_size=2, **options)


def rank_1(llm):
    return llm.engine.runner.ranks.members[0].process


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def layer_bytes(llm):
    layer = llm.engine.model.layers[0]
    return layer.attention.qkv.weight.nbytes + layer.attention.out.weight.nbytes


def test_the_conformance_cases_with_one_message_for_each_part_of_a_forward(monkeypatch):
    cases, sent, send = load_cases("sdar"), [], parallel.Rank.send
    llm = two_ranks(SDAR)
    monkeypatch.setattr(parallel.Rank, "send", lambda rank, message: sent.append(send(rank, message)))
    cut, execute = [], Runner.execute
    monkeypatch.setattr(
        Runner, "execute", lambda self, packed: cut.append(self.is_cut(packed.rows)) or execute(self, packed)
    )
    assert_conforms(cases, run_cases(llm, cases))
    assert len(sent) == llm.engine.stats().forwards + sum(cut) and 0 < sum(cut) < len(cut)
    assert layer_bytes(llm) < 0.6 * layer_bytes(tiny_llm())
    process = rank_1(llm)
    del llm
    gc.collect()
    assert process.poll() is not None, "an engine that is dropped ends its ranks"


@pytest.mark.slow
def test_experts_and_then_ctrl_c_which_ends_the_ranks_only_inside_a_part_of_a_forward(monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    cases, threads = load_cases("llada2"), torch.get_num_threads()
    with two_ranks(DATA / "llada2") as llm:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(llm.engine.runner, "finish", interrupt)
            llm.generate([[5] * 200])
        assert_conforms(cases, run_cases(llm, cases))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(llm.engine.runner.model, "first_part", interrupt)
            llm.generate([[5] * 200])
        assert rank_1(llm).poll() is not None and torch.get_num_threads() == threads
        with pytest.raises(GenerationError, match="load the model again"):
            llm.generate("hi")


@pytest.mark.slow
def test_nvfp4_with_biases_and_then_a_rank_that_dies_in_a_forward(monkeypatch):
    def kill_and_run(*arguments, **options):
        rank_1(llm).kill()
        return run(*arguments, **options)

    folder, cases, aborted = DATA / "fast_dllm_v2", load_cases("fast_dllm_v2")[:4], []
    with two_ranks(folder, quantization="nvfp4") as llm:
        assert token_ids(run_cases(llm, cases)) == token_ids(run_cases(tiny_llm(folder, quantization="nvfp4"), cases))
        run = llm.engine.model.first_part
        monkeypatch.setattr(llm.engine.runner.model, "first_part", kill_and_run)
        monkeypatch.setattr(Group, "abort", lambda group: aborted.append(llm.engine.failure))
        with pytest.raises(GenerationError, match=DIED):
            run_cases(llm, cases)
    assert aborted == [llm.engine.failure], "the failure is known before NCCL would return wrong sums"


@pytest.mark.slow
def test_diffusion_gemma_with_nvfp4_experts_self_conditioning_and_an_image(tmp_path):
    folder, params = tiny.build(tmp_path), SamplingParams(seed=1, max_tokens=24, ignore_eos=True)
    turns = [[{"role": "user", "content": content}] for content in ("hi", [{"type": "image", "image": tiny.picture()}])]
    with two_ranks(folder, quantization="nvfp4") as llm:
        assert token_ids(llm.chat(turns, params)) == token_ids(
            tiny_llm(folder, quantization="nvfp4").chat(turns, params)
        )


@pytest.mark.slow
def test_a_rank_that_dies_after_the_last_launch_fails_the_request():
    """On a GPU the forward is then still running, and its sums come out wrong."""
    with two_ranks(SDAR) as llm:
        propose = llm.engine.runner.head.propose

        def after_the_death(*arguments):
            rank_1(llm).kill()
            llm.engine.runner.ranks.ended.result(10)
            return propose(*arguments)

        llm.engine.runner.head.propose = after_the_death
        with pytest.raises(GenerationError, match="rank 1 has died"):
            llm.generate([5] * 8, SamplingParams(max_tokens=1, steps=1))


@pytest.mark.slow
def test_an_idle_engine_notices_a_dead_rank():
    async def answer():
        return [output async for output in llm.generate("hi", params, report="final")]

    params = SamplingParams(seed=1, max_tokens=8)
    with AsyncLLM(SDAR, device="cpu", max_model_len=256, tensor_parallel_size=2) as llm:
        assert token_ids(asyncio.run(answer())) == token_ids(tiny_llm().generate("hi", params))
        rank_1(llm).kill()
        until(lambda: llm.failure)
        with pytest.raises(EngineDeadError, match=DIED):
            asyncio.run(answer())


@pytest.mark.slow
def test_a_dead_rank_fails_the_servers_requests_and_health_though_rank_0_is_stuck_in_a_step():
    with serving(engine={"tensor_parallel_size": 2}) as server, ThreadPoolExecutor() as pool, gated() as (gate, fields):
        running = pool.submit(server.complete, **fields)
        until(lambda: gate.arrivals)
        queued = server.complete(stream=True, **fields)
        rank_1(server.service.llm).kill()
        assert (running.exception().status_code, running.exception().code) == (503, "engine_dead")
        with pytest.raises(openai.APIError, match=DIED):
            list(queued)
        assert server.http.get("/health").status_code == 503


@pytest.mark.slow
def test_a_ranks_load_error_reaches_the_user(tmp_path, monkeypatch):
    start = parallel.Ranks.start
    monkeypatch.setattr(
        parallel.Ranks,
        "start",
        lambda ranks, config, folder, *others: start(ranks, config, type(folder)("elsewhere", tmp_path), *others),
    )
    with pytest.raises(ModelError, match=r"rank 1 has failed: .*config\.json"):
        two_ranks(SDAR)


@pytest.mark.slow
def test_a_rank_that_dies_while_the_ranks_connect_ends_the_start(monkeypatch):
    monkeypatch.setattr(parallel.Ranks, "send", lambda ranks, message: ranks.members[0].process.kill())
    with pytest.raises(ModelError, match=DIED):
        two_ranks(SDAR)


SCRIPT = """
import os, signal, sys
from unmask import LLM, SamplingParams

llm = LLM(sys.argv[1], device="cpu", max_model_len=64, tensor_parallel_size=2)
signal.signal(signal.SIGINT, lambda *_: None)
os.killpg(0, signal.SIGINT)
print(len(llm.generate("hi", SamplingParams(max_tokens=4, ignore_eos=True))[0].outputs[0].token_ids), flush=True)
if os.fork() == 0:  # it keeps rank 0's socket open
    sys.stdin.read()
    os._exit(0)
print(llm.engine.runner.ranks.members[0].process.pid, flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_the_ranks_of_an_unguarded_script_survive_ctrl_c_and_end_with_its_kill(tmp_path, pytestconfig):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath), "TMPDIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script, SDAR], **pipes, env=environment, start_new_session=True) as process:
        assert process.stdout.readline() == b"4\n"
        rank = psutil.Process(int(process.stdout.readline()))
        process.kill()
        assert process.wait(PATIENCE) == -signal.SIGKILL
        until(lambda: has_ended(rank))


def test_a_size_that_does_not_divide_the_heads_is_refused():
    with pytest.raises(ParameterError, match="must divide the model's 4 heads"):
        tiny_llm(tensor_parallel_size=3)
