"""The Ray that engines start for themselves."""

import asyncio
import os
import socket

import pytest

from tests.support import SDAR, tiny_llm, token_ids
from unmask import AsyncLLM, ParameterError, SamplingParams, cluster
from unmask.errors import GenerationError

ray = pytest.importorskip("ray")


def test_it_lasts_until_the_last_engine_closes_and_leaves_the_environment_alone(monkeypatch):
    async def answer(llm):
        return [output async for output in llm.generate("hi", params, report="final")]

    params, before = SamplingParams(seed=1, max_tokens=8), os.environ.get("RAY_USAGE_STATS_ENABLED")
    expected = token_ids(tiny_llm().generate("hi", params))
    with AsyncLLM(SDAR, device="cpu", max_model_len=256, tensor_parallel_size=2) as first:
        monkeypatch.setenv("SET_MEANWHILE", "kept")
        with tiny_llm(tensor_parallel_size=2) as second:
            assert token_ids(asyncio.run(answer(first))) == expected
            first.close()  # and its thread ends
            assert token_ids(second.generate("hi", params)) == expected
    assert (os.environ["SET_MEANWHILE"], os.environ.get("RAY_USAGE_STATS_ENABLED")) == ("kept", before)
    with pytest.raises(GenerationError, match="load the model again"):
        second.generate("hi")
    assert not ray.is_initialized()


@pytest.mark.parametrize("address", ["local", "", "head", "[::1", "auto"])
def test_an_address_that_names_no_cluster_never_reaches_ray(monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr(ray, "init", lambda *arguments, **options: pytest.fail("Ray would start with its defaults"))
    with pytest.raises(ParameterError, match="must be HOST:PORT"), cluster.connect(address):
        pass


def test_an_address_at_which_nothing_listens_is_refused_without_rays_retries(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *arguments, **options: pytest.fail("Ray would retry for minutes"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(ParameterError, match="cannot join the Ray cluster"), cluster.connect(address):
            pass
