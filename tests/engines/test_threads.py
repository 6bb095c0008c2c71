"""The kernel's threads."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from collectives import dispatch
from collectives.engines.host.cpus import usable_cpus
from tests.support.scripts import run_python

pytest.importorskip("_collectives_kernel")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")

PRELUDE = """
import os, numpy as np
from collectives import dispatch

def helpers_started():
    before = len(os.listdir("/proc/self/task"))
    assert (dispatch.reduce([np.ones(1 << 20)] * 3) == 3).all()
    return len(os.listdir("/proc/self/task")) - before
"""


@on_linux
def test_affinity_and_omp_num_threads_limit_them():
    script = """
cpus = os.sched_getaffinity(0)
print(helpers_started())
os.environ["OMP_NUM_THREADS"] = "2"
os.sched_setaffinity(0, {min(cpus)})
print(helpers_started())
os.sched_setaffinity(0, cpus)
print(helpers_started())
"""
    started = run_python(PRELUDE + script, OMP_NUM_THREADS="1").stdout.split()
    assert started == ["0", "0", "1" if usable_cpus() > 1 else "0"]


@on_linux
def test_a_child_forked_mid_call_gets_threads_of_its_own():
    script = """
import threading
expected, stop = helpers_started(), threading.Event()

def keep_busy():
    while not stop.is_set():
        helpers_started()

busy = threading.Thread(target=keep_busy)
busy.start()
statuses = []
for _ in range(10):
    if (child := os.fork()) == 0:
        import signal
        signal.alarm(20)
        os._exit(0 if helpers_started() == expected else 1)
    statuses.append(os.waitpid(child, 0)[1])
stop.set()
assert statuses == [0] * 10, statuses
"""
    run_python(PRELUDE + script, OMP_NUM_THREADS="2")


def test_exit_while_a_daemon_thread_is_in_the_kernel():
    run_python("""
        import threading, numpy as np
        from collectives import dispatch

        def forever():
            while True:
                dispatch.all_reduce([np.ones(1 << 16)] * 4)
                started.set()

        started = threading.Event()
        for _ in range(3):
            threading.Thread(target=forever, daemon=True).start()
        assert started.wait(60)
    """)


def test_callers_on_several_threads():
    def work(seed):
        ramp = np.arange(300_000.0) + seed
        for _ in range(30):
            assert all(np.array_equal(x, 3 * ramp) for x in dispatch.all_reduce([ramp] * 3))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
