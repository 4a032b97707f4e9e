"""The Ray that the commands start for themselves, or join."""

import os
import socket

import pytest

from unmask import ParameterError
from unmask.errors import MissingExtraError

pytestmark = pytest.mark.slow

ray = pytest.importorskip("ray")
cluster = pytest.importorskip("unmask.replicas.cluster")
internals = pytest.importorskip("unmask.replicas.internals")


def test_it_lasts_until_the_outer_block_ends_and_leaves_the_environment_alone(monkeypatch):
    before = os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    with cluster.connect():
        monkeypatch.setenv("SET_MEANWHILE", "kept")
        with cluster.connect():
            pass
        assert ray.is_initialized()
    assert (os.environ["SET_MEANWHILE"], os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")) == ("kept", before)
    assert not ray.is_initialized()


def test_a_private_ray_starts_with_every_way_out_closed_and_the_patches_end_with_it(monkeypatch):
    services, seen = ray._private.services, {}

    def init(address, **options):
        seen.update(options, address=address, statistics=os.environ["RAY_USAGE_STATS_ENABLED"])
        seen.update(host=services.get_node_ip_address(), api_server=services.start_api_server())

    def api_server():
        pytest.fail("Ray's API server would ask for cloud metadata")

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "start_api_server", api_server)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda _: "the outside address")
    with cluster.connect():
        assert (seen["address"], seen["host"], seen["statistics"]) == ("local", "127.0.0.1", "0")
        assert (seen["include_dashboard"], seen["resources"], seen["api_server"]) == (False, {"TPU": 0}, ("", None))
    assert (services.get_node_ip_address(), services.start_api_server) == ("the outside address", api_server)
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "1"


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


@pytest.mark.parametrize(
    "changed",
    [
        "ray._private.services.get_node_ip_address",
        "ray._private.node.Node.start_api_server",
        "ray.serve._private.replica.Replica._on_initialized",
    ],
)
def test_a_ray_on_which_a_patch_would_have_no_effect_is_refused(monkeypatch, changed):
    monkeypatch.setattr(ray, "init", lambda *arguments, **options: None)
    monkeypatch.setattr(changed, lambda: None)
    with pytest.raises(MissingExtraError, match="cannot keep it off the network"), cluster.connect():
        internals.confine_replica_port()
