"""How much memory a device has left."""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch

PROCESS = Path("/proc/self")


def free_memory(device: torch.device, usable_share: float = 1.0) -> int:
    """Bytes that can still be allocated. On a GPU, until `usable_share` of its whole memory is in use."""
    if device.type == "meta":
        return sys.maxsize
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return free - int(total * (1 - usable_share))
    import psutil  # a GPU run does without it

    return max(0, min([psutil.virtual_memory().available, *map(_room, _cgroups())]))


def _cgroups() -> Iterator[Path]:
    """The folders of this process's memory cgroup and of its visible ancestors, whose limits all bind."""
    own = {}  # by the type of file system
    for line in _text(PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _text(PROCESS / "mountinfo").splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind in own and (kind == "cgroup2" or "memory" in options.split(",")):
            root, mount = (name.replace(r"\040", " ").replace(r"\134", "\\") for name in (root, mount))
            if own[kind].is_relative_to(root):  # a container's mount may start at its own cgroup
                below = own[kind].relative_to(root)
                yield from (mount / each for each in (below, *below.parents))


def _room(cgroup: Path) -> int:
    """The bytes left under a cgroup's limit. Cached files count as free, since Linux drops them before it kills."""
    stat = {name: int(value) for name, value in map(str.split, _text(cgroup / "memory.stat").splitlines())}
    if used := _text(cgroup / "memory.current"):
        limits = [_text(cgroup / name).strip() for name in ("memory.max", "memory.high")]
        limit = min((int(each) for each in limits if each.isdigit()), default=sys.maxsize)
        reclaimable = ["active_file", "inactive_file", "slab_reclaimable"]
    elif used := _text(cgroup / "memory.usage_in_bytes"):
        limit = int(_text(cgroup / "memory.limit_in_bytes") or sys.maxsize)
        limit = min(limit, stat.get("hierarchical_memory_limit", limit))  # it knows the ancestors that are not visible
        reclaimable = ["total_active_file", "total_inactive_file"]
    else:
        return sys.maxsize
    return limit - int(used) + sum(stat.get(name, 0) for name in reclaimable)


def _text(file: Path) -> str:
    """A file's text, or nothing if the system lacks or hides it."""
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""
