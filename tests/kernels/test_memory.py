"""A CPU's free memory is the least that the host and any of the process's cgroups leave."""

from types import SimpleNamespace

import pytest
import torch

from tests.support import tiny_llm
from unmask import ModelError
from unmask.kernels import memory

HOST, UNLIMITED = 10**11, 9223372036854771712


def v2(limit, used, high="max", **stat):
    return {"max": limit, "high": high, "current": used, "stat": "".join(f"{k} {v}\n" for k, v in stat.items())[:-1]}


def v1(limit, used, **stat):
    return {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": v2(0, 0, **stat)["stat"]}


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Lays out the kernel's files: the process's cgroup, the cgroup at which the mount starts, and those below it."""
    monkeypatch.setattr(memory, "PROCESS", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=HOST))

    def lay_out(own, root, groups):
        kind = "cgroup2 cgroup2 rw,nsdelegate" if own.startswith("0::") else "cgroup cgroup rw,memory"
        (tmp_path / "cgroup").write_text(f"5:cpu,cpuacct:/other\n{own}\n1:name=systemd:/\n")
        (tmp_path / "mountinfo").write_text(
            "22 1 0:20 / /proc rw,nosuid - proc  rw\n"
            f"30 22 0:26 / {tmp_path}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
            f"31 22 0:27 {root} {tmp_path}/the\\040mount ro,nosuid shared:9 master:4 - {kind}\n"
        )
        for path, files in groups.items():
            (folder := tmp_path / "the mount" / path).mkdir(parents=True, exist_ok=True)
            for name, value in files.items():
                if value != "":
                    (folder / f"memory.{name}").write_text(f"{value}\n")

    return lay_out


@pytest.mark.parametrize(
    ("own", "root", "groups", "free"),
    [
        ("0::/", "/", {"": v2(4000, 1000)}, 3000),
        ("0::/", "/", {"": v2("max", 1000)}, HOST),
        ("0::/", "/", {"": v2(2 * HOST, 1000)}, HOST),
        ("0::/", "/", {"": v2(4000, 1000, high=2500)}, 1500),
        ("0::/", "/", {"": v2(4000, 4100)}, 0),
        # `file` includes shared memory, which cannot be dropped.
        ("0::/", "/", {"": v2(4000, 3900, file=3000, shmem=500, active_file=1500, inactive_file=1000)}, 2600),
        ("0::/pod/app", "/", {"pod": v2(5000, 4500), "pod/app": v2(4000, 1000), "other": v2(1, 1)}, 500),
        ("0::/pod/app", "/", {"pod": v2(5000, 1500), "pod/app": v2("max", 1000)}, 3500),
        ("0::/a:b", "/", {"a:b": v2(4000, 1000)}, 3000),
        ("4:memory:/docker/1f", "/docker/1f", {"": v1(4000, 3000, inactive_file=1, total_inactive_file=700)}, 1700),
        ("4:memory:/docker/1f", "/docker/1f", {"": v1(UNLIMITED, 1000, hierarchical_memory_limit=4000)}, 3000),
        ("4:memory:/job/step", "/", {"": v1(UNLIMITED, 9), "job": v1(4000, 3500), "job/step": v1(UNLIMITED, 9)}, 500),
        ("4:memory:/job\n0::/", "/", {"job": v1(4000, 1000)}, 3000),
        ("4:memory:/job", "/another", {"": v1(4000, 1000)}, HOST),
    ],
)
def test_free_memory_under_limits(container, own, root, groups, free):
    container(own, root, groups)
    assert memory.free_memory(torch.device("cpu")) == free


def test_a_system_without_cgroups_has_the_hosts_memory(container):
    assert memory.free_memory(torch.device("cpu")) == HOST


def test_the_pool_and_the_weights_must_fit_the_limit(container):
    container("0::/", "/", {"": v2(9_000_000, 1_000_000)})
    caches = tiny_llm().engine.runner.caches
    assert 1_900_000 < sum(cache.keys.nbytes + cache.values.nbytes for cache in caches) <= 2_000_000  # a quarter
    container("0::/", "/", {"": v2(9_000_000, 8_900_000)})
    with pytest.raises(ModelError, match="for its weights"):
        tiny_llm()
