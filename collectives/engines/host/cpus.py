"""How many CPUs this process may keep busy. A container sees more than its quota allows."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePath


def usable_cpus() -> int:
    """Those of the affinity mask, or the quota if that is fewer."""
    visible = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(visible, cpu_quota() or visible)


def cpu_quota() -> int | None:
    """The least quota of this process's cgroup and those above it, rounded up to whole CPUs."""
    return min(filter(None, map(_quota_of, _cgroups())), default=None)


def _cgroups() -> Iterator[Path]:
    """The folders of the cgroups that hold this process, in version 2 and in version 1's `cpu`."""
    paths = {}
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePath(path)
    for line in _read(Path("/proc/self/mountinfo")).splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind = filesystem.partition(" ")[0]
        if kind in paths:
            root, folder = mount.split(" ")[3:5]  # a container mounts only its own subtree
            own = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else PurePath()
            yield from (Path(folder, each) for each in (own, *own.parents))


def _quota_of(cgroup: Path) -> int | None:
    names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    match " ".join(_read(cgroup / name) for name in names).split():
        case [quota, period] if quota.isdigit():  # no limit is "max", or -1
            return math.ceil(int(quota) / int(period))
    return None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
