"""A container's CPU quota bounds every count of threads. The cgroups here are files of the test."""

import os
import sys

import pytest

from collectives.engines.host import cpus
from tests.support.scripts import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has cgroups")

V2 = "30 25 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
V1 = "31 25 0:27 {} /cg/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"


def machine(groups, mounts, files):
    return {"/proc/self/cgroup": groups, "/proc/self/mountinfo": mounts, **files}


def v1(folder, quota):
    folder = f"/cg/cpu,cpuacct{folder}"
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        (machine("0::/\n", V2, {"/cg/cpu.max": "max 100000\n"}), None),
        (machine("0::/\n", V2, {"/cg/cpu.max": "200000 100000\n"}), 2),
        (machine("0::/\n", V2, {"/cg/cpu.max": "5000 50000\n"}), 1),
        (machine("0::/a/b\n", V2, {"/cg/a/b/cpu.max": "250000 100000\n"}), 3),
        (machine("0::/a/b\n", V2, {"/cg/a/b/cpu.max": "8 1", "/cg/a/cpu.max": "4 1"}), 4),
        (machine("0::/a\n", V2, {"/cg/other/cpu.max": "4 1"}), None),
        (machine("3:cpu,cpuacct:/\n", V1.format("/"), v1("", -1)), None),
        (machine("3:cpu:/a\n2:cpuset:/b\n0::/\n", V2 + V1.format("/"), v1("/a", 500000)), 5),
        (machine("3:cpu,cpuacct:/docker/a:b\n", V1.format("/docker/a:b"), v1("", 600000)), 6),
    ],
)
def test_the_quota_is_read(monkeypatch, files, expected):
    monkeypatch.setattr(cpus, "_read", lambda path: files.get(str(path), ""))
    assert cpus.cpu_quota() == expected


def under_quota(quota, script):
    files = machine("0::/\n", V2, {"/cg/cpu.max": f"{quota}00000 100000\n"})
    prelude = f"""
import os, pathlib
os.environ.pop("OMP_NUM_THREADS", None)
files, read = {files!r}, pathlib.Path.read_text
pathlib.Path.read_text = lambda path, *a, **k: files.get(str(path)) or read(path, *a, **k)
import collectives, numpy as np
"""
    return run_python(prelude + script).stdout.split()


def test_launch_shares_out_the_quota():
    script = """
os.sched_getaffinity = lambda pid: range(64)
print(*collectives.launch(lambda world: os.environ["OMP_NUM_THREADS"], 2, "shm"))
"""
    assert under_quota(6, script) == ["3", "3"]


@pytest.mark.parametrize("quota", [1, 2])
def test_the_kernel_keeps_to_the_quota(quota):
    pytest.importorskip("_collectives_kernel")
    script = """
before = len(os.listdir("/proc/self/task"))
assert (collectives.dispatch.reduce([np.ones(1 << 20)] * 3) == 3).all()
print(1 + len(os.listdir("/proc/self/task")) - before)
"""
    assert under_quota(quota, script) == [str(min(quota, len(os.sched_getaffinity(0))))]
