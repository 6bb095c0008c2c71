"""Real processes, killed and stopped at random moments."""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from collectives.sync import Publisher
from tests.sync.support import soon

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
GENERATION = 10**6  # the versions of one run of the trainer


class Job:
    """A trainer of two ranks, and three servers."""

    def __init__(self, folder, transport):
        self.folder, self.transport, self.generation = folder, transport, 0
        self.trainers, self.servers = [], [None] * 3

    def _start(self, role, *arguments, **options):
        script, address = Path(__file__).with_name("worker.py"), self.folder / "weights"
        return subprocess.Popen([sys.executable, script, role, address, *arguments], **options)

    def start_trainer(self):
        self.generation += 1
        first = str(self.generation * GENERATION)
        self.trainers = [self._start("train", self.transport, r, "2", first) for r in "01"]

    def start_server(self, index):
        with open(self.folder / f"{index}.log", "a") as log:
            self.servers[index] = self._start("serve", stdout=log)

    def lines(self, index):
        return (self.folder / f"{index}.log").read_text().split("\n")[:-1]

    def progress(self, indices=range(3)):
        """Wait until each of these servers has pulled a new version of this trainer."""
        seen = {index: len(self.lines(index)) for index in indices}

        def all_pulled():
            assert all(each.poll() is None for each in self.servers + self.trainers)
            news = ([x for x in self.lines(i)[count:] if x.isdigit()] for i, count in seen.items())
            return all(its and int(its[-1]) >= self.generation * GENERATION for its in news)

        soon(all_pulled, 55)  # less than the timeouts, so that no hang is waited out

    def kill_server(self, index):
        assert self.servers[index].poll() is None
        self.servers[index].kill()
        self.servers[index].wait()
        self.start_server(index)

    def kill_trainer(self, rank):
        self.trainers[rank].kill()
        assert self.trainers[1 - rank].wait(30) == 0
        self.trainers[rank].wait()
        self.start_trainer()

    def __enter__(self):
        self.start_server(0)
        self.start_trainer()
        self.start_server(1)
        self.start_server(2)
        return self

    def __exit__(self, *error):
        for process in filter(None, self.servers + self.trainers):
            process.kill()
            process.wait()


def usage(process):
    """Its files, threads, shared segments, and MiB of memory."""
    folder = Path(f"/proc/{process.pid}")
    pages = int((folder / "statm").read_text().split()[1])
    segments = (folder / "maps").read_text().count("memfd:collectives")
    return *(len(os.listdir(folder / each)) for each in ("fd", "task")), segments, pages >> 8


def assert_no_leak(process, before):
    slack = (2, 8, 0, 32)  # a push has threads of its own, and gloo's helpers start when needed

    deadline = time.monotonic() + 45  # a meeting with a process that was killed ends after 20 s
    while any(now > was + more for now, was, more in zip(usage(process), before, slack)):
        assert time.monotonic() < deadline, (before, usage(process))
        time.sleep(0.01)


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("transport", "kills"),
    [
        ("shm", 2),
        pytest.param("shm", 200, marks=pytest.mark.soak),
        pytest.param("gloo", 20, marks=pytest.mark.soak),
    ],
)
def test_kills_at_random_moments(tmp_path, transport, kills):
    rng = random.Random(kills)
    with Job(tmp_path, transport) as job:
        job.progress()
        trainers, server = list(map(usage, job.trainers)), usage(job.servers[0])
        for _ in range(kills // 2):  # with no wait for the victim, so that some die as they join
            time.sleep(rng.uniform(0, 0.6))
            job.kill_server(rng.randrange(1, 3))
            job.progress([0])
        job.progress()
        versions = list(map(int, job.lines(0)))
        assert versions == list(range(versions[0], versions[-1] + 1))  # it missed none
        for process, before in zip(job.trainers, trainers):
            assert_no_leak(process, before)
        for _ in range(kills // 2):
            time.sleep(rng.uniform(0, 0.05))
            job.kill_trainer(rng.randrange(2))
            job.progress(range(3) if rng.random() < 0.5 else [0])
        job.progress()
        assert_no_leak(job.servers[0], server)
        outcomes = Counter("whole" if x.isdigit() else x for i in range(3) for x in job.lines(i))
        print(outcomes)
        assert kills < 20 or outcomes["mixed"] > kills // 10  # so some died in mid-transfer


@pytest.mark.parametrize("transport", ["shm", pytest.param("gloo", marks=pytest.mark.soak)])
def test_a_server_that_is_stopped_is_dropped_and_comes_back(tmp_path, caplog, transport):
    job = Job(tmp_path, transport)
    with Publisher(tmp_path / "weights", None, 50, "token", transport=transport) as publisher:

        def push(version):
            return publisher.push({"w": np.full((1024, 1024), version), "step": version}, version)

        try:
            job.start_server(0)
            job.start_server(1)
            assert (publisher.wait_for(2), push(0)) == (2, 2)
            job.servers[1].send_signal(signal.SIGSTOP)
            publisher._timeout, start = 1, time.monotonic()
            assert push(1) == 1
            assert time.monotonic() - start < 10
            assert f"process {job.servers[1].pid}: it did not take the version" in caplog.text
            publisher._timeout = 50
            job.servers[1].send_signal(signal.SIGCONT)
            assert (publisher.wait_for(2), push(2)) == (2, 2)
            soon(lambda: job.lines(0) == ["0", "1", "2"] and job.lines(1) == ["0", "2"])
        finally:
            job.__exit__()
