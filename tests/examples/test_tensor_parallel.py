"""The example of testing parallel code, and the fixtures that it uses."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import collectives
from tests.support.scripts import run_python

ROOT = Path(__file__).parents[2]


def test_the_example_and_the_manuals_tests_pass_in_a_project_of_their_own(tmp_path):
    shutil.copy(ROOT / "examples/test_tensor_parallel.py", tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL)
    (tmp_path / "test_manual.py").write_text("\n".join(blocks))
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{6 + 7} passed" in done.stdout


def test_the_plugin_loads_nothing_until_it_is_used():
    source = """
        import sys, collectives.testing.fixtures
        print(sorted(name for name in sys.modules if name.startswith(("collectives", "numpy"))))
    """
    loaded = ["collectives", "collectives.testing", "collectives.testing.fixtures"]
    assert run_python(source).stdout.strip() == str(loaded)


def test_ranks_that_call_differently_fail_the_test(run_ranks):
    def job(world):
        pair = world.new_group([0, 1])
        return pair and pair.all_gather(np.ones(3, "f4")).size

    run = run_ranks(job, 3)
    assert (run.results, run.received) == ([6, 6, None], [12, 12, 0])
    with pytest.raises(AssertionError, match=r"rank 2 called \[\], but rank 0 called \['all_g"):
        _ = run.operations


def test_a_ranks_failed_assert_reaches_the_test(run_ranks):
    def job(world):
        assert world.rank != 1, "the second rank"
        world.barrier()

    with pytest.raises(AssertionError, match="the second rank"):
        run_ranks(job, 2)


def test_a_rank_that_returns_early_fails_the_test_before_any_timeout(run_ranks):
    with pytest.raises(collectives.PeerError):
        run_ranks(lambda world: world.rank or world.barrier(), 2, timeout=None)


def test_calls_that_move_data_are_recorded(run_ranks):
    def job(world):
        world.barrier()
        world.split(0).all_gather(np.ones(1))
        world.all_reduce(np.ones(1), async_op=True).result()

    assert run_ranks(job, 2).operations == ["all_gather", "all_reduce"]


def test_a_deadlock_fails_at_the_timeout(run_ranks):
    with pytest.raises(collectives.PeerError):
        run_ranks(lambda world: world.send(np.ones(1), 1 - world.rank), 2, timeout=0.2)


def test_the_same_test_runs_on_processes(run_ranks):
    run = run_ranks(lambda world: world.all_reduce(np.ones(2)).tolist(), 2, "shm", timeout=60)
    assert (run.results, run.operations) == ([[2, 2]] * 2, ["all_reduce"])
    assert run.traces[1][0].engine == "shm"


def test_the_tests_own_calls_are_recorded(collective_calls):
    collectives.dispatch.all_gather([np.ones(1)])
    collective_calls.clear()
    collectives.dispatch.all_reduce([np.ones(1)])
    assert [call.operation for call in collective_calls] == ["all_reduce"]
