"""The Ray that engines start for themselves."""

import os
import socket

import pytest

from unmask import ParameterError, cluster

ray = pytest.importorskip("ray")


def test_it_lasts_until_the_last_block_ends_and_leaves_the_environment_alone(monkeypatch):
    before = os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    with cluster.connect():
        monkeypatch.setenv("SET_MEANWHILE", "kept")
        with cluster.connect():
            pass
        assert ray.is_initialized()
    assert (os.environ["SET_MEANWHILE"], os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")) == ("kept", before)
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
