import contextvars
import importlib.util
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import collectives
from collectives import ArgumentError, CollectiveError, UnsupportedError
from collectives.engines.host.cpus import usable_cpus
from tests.groups.ranks import DEADLINE, wait_until
from tests.support.scripts import run_python


def test_threads_inherit_context_variables_and_traces():
    variable = contextvars.ContextVar("variable")
    variable.set("outer")
    before = set(threading.enumerate())
    with collectives.trace() as calls:
        results = collectives.launch(
            lambda w: (variable.get(), w.shift(1, async_op=True).result()), 2
        )
    assert results == [("outer", 1)] * 2 and len(calls) == 2
    assert set(threading.enumerate()) <= before


def test_processes_are_fresh_take_closures_and_share_the_cores(monkeypatch):
    import torch  # noqa: F401

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    offset = 10
    results = collectives.launch(
        lambda w: (
            w.rank + offset,
            os.environ["OMP_NUM_THREADS"],
            {"torch", "jax"} & {*sys.modules},
        ),
        2,
        "shm",
    )
    share = str(max(1, usable_cpus() // 2))
    assert results == [(10, share, set()), (11, share, set())]


def test_init_gives_a_process_its_world_on_any_thread():
    def run(world):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(collectives.init).result() is world

    assert collectives.launch(run, 2, "shm", DEADLINE) == [True, True]


def test_a_script_needs_no_main_guard_and_its_ranks_print():
    script = """
        import collectives
        def greet(world):
            print(f"rank {world.all_reduce(1)};", end="")
        collectives.launch(greet, 2, "shm")
    """
    assert run_python(script).stdout == "rank 2;rank 2;"


def test_a_function_of_a_module_that_cannot_be_imported(tmp_path, monkeypatch):
    path = tmp_path / "loaded_by_path.py"
    path.write_text("def twice(n): return 2 * n\ndef fn(world): return twice(world.rank)")
    spec = importlib.util.spec_from_file_location("far.away.loaded_by_path", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, spec.name, module)
    assert collectives.launch(module.fn, 2, "shm") == [0, 2]


def test_what_pickle_cannot_carry_is_an_error():
    class Odd(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def raise_odd(world):
        raise Odd(1, 2)

    lock = threading.Lock()
    with pytest.raises(UnsupportedError, match="fn cannot be sent"):
        collectives.launch(lambda world: lock, 1, "shm")
    with pytest.raises(UnsupportedError, match="result of rank 0 cannot be pickled"):
        collectives.launch(lambda world: threading.Lock(), 1, "shm")
    with pytest.raises(CollectiveError, match="rank 0 raised Odd: 1 and 2"):
        collectives.launch(raise_odd, 1, "shm")


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ((print, 0), ArgumentError, "at least one rank"),
        ((print, 2.0), UnsupportedError, "size must be an integer"),
        ((2, 2), UnsupportedError, "fn must be a function"),
        ((print, 2, "pigeon"), ArgumentError, "'shm'.*'threads'"),
        ((print, 2, "threads", 0), ArgumentError, "timeout is 0"),
        ((print, 2, "threads", float("nan")), ArgumentError, "timeout is nan"),
    ],
)
def test_bad_arguments(arguments, kind, words):
    with pytest.raises(kind, match=words):
        collectives.launch(*arguments)


STUCK = """
import os, pathlib, sys, threading, time, collectives
def stuck(world):
    pathlib.Path(sys.argv[1], f"{world.rank}-{os.getpid()}.pid").touch()
    while world.rank:
        time.sleep(0.01)
    world.barrier()
try:
    collectives.launch(stuck, 2, sys.argv[2], timeout=60)
except KeyboardInterrupt:
    print("threads:", threading.active_count())
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize(
    ("transport", "number"),
    [("threads", signal.SIGINT), ("shm", signal.SIGINT), ("shm", signal.SIGKILL)],
)
def test_nothing_is_left_when_the_launcher_is_interrupted_or_killed(transport, number, tmp_path):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + STUCK
    command = [sys.executable, "-c", script, str(tmp_path), transport]
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
            launcher.send_signal(number)
            output = launcher.communicate(timeout=DEADLINE / 2)[0]
        finally:
            launcher.kill()
    assert output == ("threads: 1\n" if number == signal.SIGINT else "")
    pids = [path.stem.partition("-")[2] for path in tmp_path.glob("*.pid")]
    wait_until(lambda: not any(map(is_running, pids)))
    assert not list(temporary.iterdir())
