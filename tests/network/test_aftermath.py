"""What follows an error: nothing more is written, and only an uncaught one ends the job."""

import contextlib
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import collectives
from collectives import PeerError
from tests.network.processes import PATIENCE, finished, mpiexec, running, state

LARGE = 1 << 20


def test_an_expected_failure_in_pytest_does_not_abort_an_mpi_job(tmp_path):
    (tmp_path / "test_it.py").write_text("""if True:
        import collectives, pytest
        from mpi4py import MPI
        def test_sum():
            assert collectives.wrap(MPI.COMM_WORLD, 60).all_reduce(1) == 2
        @pytest.mark.xfail
        def test_known_fault():
            assert False
    """)
    arguments = "-m", "pytest", "-q", "-p", "no:cacheprovider", "--rootdir", tmp_path, tmp_path
    status, output = finished(["env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", *mpiexec(2, *arguments)])
    assert (status, output.count("1 passed, 1 xfailed")) == (0, 2), output


NOTED = "try: 1 / 0\nexcept Exception as error: sys.last_value = error\n"


@pytest.mark.parametrize(
    ("ending", "uncaught"),
    [
        ("code.InteractiveInterpreter().runsource('1 / 0')", False),
        (NOTED, False),
        (NOTED + "sys.exit(0)", False),
        ("sys.excepthook = print; 1 / 0", True),
        ("try: 1 / 0\nfinally: print()", True),
        ("try: 1 / 0\nexcept KeyError: pass", True),
        ("try: 1 / 0\nexcept Exception: raise", True),
        ("with open(os.devnull): 1 / 0", True),
    ],
)
def test_peers_hear_only_of_an_error_that_ended_the_program(tmp_path, ending, uncaught):
    start = "import code, collectives, os, sys\ncollectives.connect(sys.argv[1], 1, 2, 60)\n"
    with (
        running([sys.executable, "-c", start + ending, tmp_path / "meeting"]) as peer,
        collectives.connect(tmp_path / "meeting", 0, 2, 60) as world,
    ):
        assert peer.wait(PATIENCE) == uncaught
        with pytest.raises(PeerError, match="ZeroDivisionError" if uncaught else "left the"):
            world.barrier()


def test_an_uncaught_error_ends_an_mpi_job_that_never_met():
    program = (
        "import collectives, time; from mpi4py import MPI;"
        "time.sleep(600) if MPI.COMM_WORLD.rank else collectives.init(timeout=0.2)"
    )
    status, output = finished(mpiexec(2, "-c", program))
    assert status != 0 and "not all ranks" in output


def poll_mpi():
    """MPI moves data only while it is called, as a program that goes on would."""
    from mpi4py import MPI

    for _ in range(300):
        MPI.COMM_WORLD.Iprobe()
        time.sleep(0.001)


@pytest.mark.parametrize("operation", ["all_reduce", "broadcast", "all_gather", "recv"])
def test_a_call_that_is_interrupted_in_mid_payload_never_writes_out_again(on_mpi, operation):
    def work(rank):
        from collectives_mpi.link import MpiLink

        world, wait = state.world, MpiLink._wait
        x = np.arange(LARGE, dtype="float32") + rank
        out = state.out = np.zeros(LARGE * (4 if operation == "all_gather" else 1), "float32")
        calls = {
            "all_reduce": lambda: world.all_reduce(x, out=out),
            "broadcast": lambda: world.broadcast(x, 1, out=out),
            "all_gather": lambda: world.all_gather(x, out=out),
            "recv": lambda: world.send(x, 0) if rank else world.recv(1, out=out),
        }
        if operation == "recv" and rank > 1:
            return None
        waits = []

        def count(*arguments):
            waits.append(None)
            return wait(*arguments)

        def interrupt_the_last(link, requests, *arguments):
            waits.pop()
            if waits:
                return wait(link, requests, *arguments)
            link._unfinished += requests  # as if they had begun, and could not be cancelled
            time.sleep(0.2)
            raise KeyboardInterrupt

        calls[operation]()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(MpiLink, "_wait", count)
            calls[operation]()
            if rank == 0:
                patch.setattr(MpiLink, "_wait", interrupt_the_last)
            with pytest.raises(KeyboardInterrupt) if rank == 0 else contextlib.suppress(PeerError):
                calls[operation]()
        out[:] = -1
        poll_mpi()
        return bool((out == -1).all())

    assert False not in on_mpi(4).run(work)


def test_a_call_that_another_thread_cuts_off_on_gloo_ends_after_the_last_write(on_gloo):
    def receive(rank):
        link, out = state.world._communicator.link, np.zeros(LARGE, np.uint8)
        write = link.write_goodbye
        link.write_goodbye = lambda *arguments: time.sleep(1) or write(*arguments)
        closer = threading.Timer(0.1, link.close)
        closer.start()
        with pytest.raises(PeerError):
            link.exchange([], [(1, out)], 30, 1)
        out[:] = 0
        closer.join()
        return out.any()

    def send(rank):
        time.sleep(0.6)
        state.world._communicator.link.exchange([(0, np.ones(LARGE, np.uint8))], [], 5, 1)

    ranks = on_gloo(2)
    ranks.start(send, [1])
    assert ranks.run(receive, [0]) == [False]


def test_a_forked_child_can_neither_use_nor_close_its_parents_group(joined):
    def work(rank):
        if not (child := os.fork()):
            status = 1
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                with state.world, pytest.raises(PeerError, match="parent of this forked process"):
                    state.world.barrier()
                status = 0
            finally:
                os._exit(status)
        status = os.waitpid(child, 0)[1]
        time.sleep(0.1 * rank)  # so that rank 0 listens for goodbyes
        return status, state.world.all_reduce(rank + 1)

    assert joined(2).run(work) == [(0, 3)] * 2
