"""Scripts that launch ranks, and that fork, pickle or raise around them."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.groups.ranks import DEADLINE, wait_until
from tests.launcher.test_launch import is_running
from tests.support.scripts import run_python


def run_file(path, source):
    path.write_text(textwrap.dedent(source))
    return subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=DEADLINE)


@pytest.mark.parametrize("transport", ["threads", "shm"])
def test_a_forked_child_can_neither_use_nor_end_its_parents_workers(transport):
    run_python(f"""
        import os, signal, sys, collectives
        workers = collectives.Workers(2, transport={transport!r}, timeout=20)
        for ending in sys.exit, workers.close, lambda: workers.run(id):
            if not (child := os.fork()):
                signal.alarm(20)
                try:
                    ending()
                except collectives.ArgumentError as error:
                    assert "Make new ones" in str(error)
                    assert collectives.Workers(1).run(lambda worker: 7) == [7]
                    sys.exit(3)
                sys.exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            assert status == (3 if ending.__name__ == "<lambda>" else 0), status
            assert workers.run(lambda w: w.world.all_reduce(w.world.rank + 1)) == [3, 3]
    """)


@pytest.mark.parametrize("transport", ["shm", pytest.param("gloo", marks=pytest.mark.soak)])
def test_a_ranks_forked_child_does_not_answer_for_it(transport):
    run_python(f"""
        import os, signal, sys, collectives
        def work(world):
            statuses = []
            for ending in lambda: sys.exit(4), lambda: "the child's", world.barrier:
                if not (child := os.fork()):
                    signal.alarm(20)
                    return ending()
                statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            return statuses, world.all_reduce(world.rank + 1)
        results = collectives.launch(work, 2, {transport!r}, 30)
        assert results == [([4, 0, 1], 3)] * 2, results
    """)


def test_ranks_end_with_their_launcher_though_its_forked_child_lives():
    script = """if True:
        import ctypes, os, sys, collectives
        workers = collectives.Workers(2, transport="shm")
        pids = workers.run(lambda worker: os.getpid())
        if ctypes.PyDLL(None).fork():  # as a C library does, unseen by Python's handlers
            print(*pids, flush=True)
        sys.stdin.read()
        os._exit(0)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as launcher:
        pids = launcher.stdout.readline().split()
        assert len(pids) == 2 and all(map(is_running, pids))
        os.kill(launcher.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, pids)))


def test_what_the_script_defines_pickles_in_a_rank_as_in_the_script(tmp_path):
    script = """
        import collections, dataclasses, enum, pickle, sys, threading, collectives

        @dataclasses.dataclass
        class Config:
            rate: float
            def scaled(self):
                return SCALE * self.rate
            class Mode(enum.Enum):
                FAST = 1

        class Unmentioned:
            def __init__(self, n):
                self.n = n

        class Unsendable:
            lock = threading.Lock()

        Pair = collections.namedtuple("Pair", "a b")
        def serve(n):
            return 2 * n

        SCALE, stored = 1, pickle.dumps(Unmentioned(5))

        def work(world):
            things = [Config(0.5), Config.Mode.FAST, Pair(1, 2), serve, Config]
            assert pickle.loads(pickle.dumps(things)) == things
            for absent in "nothing", "Unsendable", "__file__":
                assert not hasattr(sys.modules["__main__"], absent)
            return pickle.dumps(things), pickle.loads(stored), Config(2.0)

        for pickled, loaded, config in collectives.launch(work, 2, "shm"):
            assert pickle.loads(pickled) == [Config(0.5), Config.Mode.FAST, (1, 2), serve, Config]
            assert (type(loaded), loaded.n, config) == (Unmentioned, 5, Config(2.0))
        SCALE = 10
        assert Config(2.0).scaled() == 20, "the class that came back replaced the script's methods"

        with collectives.Workers(1, transport="shm") as workers:
            workers.run(lambda worker: worker.state.update(kept=Config.Mode.FAST))
            (pickled,) = workers.run(lambda worker: pickle.dumps(worker.state))
        assert pickle.loads(pickled) == {"kept": Config.Mode.FAST}
    """
    done = run_file(tmp_path / "train.py", script)
    assert done.returncode == 0, done.stderr


def test_a_ranks_traceback_has_the_file_line_and_source(tmp_path):
    script = """\
        import collectives
        class Model:
            def layer(self):
                return {}["layer"]
        def work(world):
            return world.rank and Model().layer()
        collectives.launch(work, 2, "shm")
    """
    path = tmp_path / "train.py"
    there = run_file(path, script).stderr.partition("Raised on rank 1.")[2]
    assert f'"{path}", line 6, in work\n    return world.rank and Model().layer()' in there
    assert f'"{path}", line 4, in layer\n    return {{}}["layer"]' in there


def test_a_ranks_traceback_has_the_source_of_a_notebooks_cell():
    done = run_python("""
        import linecache, collectives
        cell = "def work(world):\\n    return 1 / world.rank\\n"
        linecache.cache["<cell 3>"] = len(cell), None, cell.splitlines(True), "<cell 3>"
        exec(compile(cell, "<cell 3>", "exec"))
        try:
            collectives.launch(work, 1, "shm")
        except ZeroDivisionError as error:
            print(*error.__notes__)
    """)
    assert '"<cell 3>", line 2, in work\n    return 1 / world.rank' in done.stdout
