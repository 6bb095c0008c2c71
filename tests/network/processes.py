"""Processes that run the functions that a test sends them, and the launchers that start them.

mpiexec and torchrun listen on every interface, and torch's store asks the DNS for the name of even
a loopback peer. So they run in network namespaces that have nothing but loopback.
"""

import contextlib
import copy
import functools
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Client, Connection
from pathlib import Path

import cloudpickle
import pytest

from collectives import PeerError

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
MOST_RANKS = 5
PATIENCE = 90
PROMPTLY = 20  # seconds: far below the worlds' timeout of 60, and long enough on a loaded machine
_ISOLATE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
_ISOLATE += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


class state:
    """What a process keeps between functions. A class is pickled by name, not copied."""


@functools.cache
def can_isolate():
    if not (shutil.which("unshare") and shutil.which("ip")):
        return False
    return subprocess.run([*_ISOLATE, "true"], capture_output=True, timeout=30).returncode == 0


def isolated(command):
    if not can_isolate():
        pytest.skip("needs unshare, iproute2 and the right to make a network namespace")
    return [*_ISOLATE, *map(str, command)]


def mpiexec(size, *arguments):
    command = ["-n", str(size), sys.executable, *map(str, arguments)]
    if can_isolate():
        return isolated([BIN / "mpiexec", *command])
    # This launcher has no sockets, and these settings keep MPICH itself to shared memory.
    return ["env", "UCX_TLS=self,sm", "FI_PROVIDER=shm", str(BIN / "mpiexec.gforker"), *command]


def torchrun(size, *arguments):
    options = [f"--nproc-per-node={size}", "--master-addr=127.0.0.1", "--master-port=29500"]
    return isolated([sys.executable, "-m", "torch.distributed.run", *options, *arguments])


@contextlib.contextmanager
def running(command, **options):
    """A process that is asked to end, and then made to, if it outlives the block."""
    process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, text=True, **options)
    with process:
        try:
            yield process
        finally:
            process.terminate()  # a launcher then ends its ranks
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


def finished(command):
    """The exit status and output of a command."""
    with running(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        output, _ = process.communicate(timeout=PATIENCE)
    return process.returncode, output


def communicator(size):
    """The first ranks of an MPI job. Only they call this."""
    from mpi4py.MPI import COMM_WORLD

    return COMM_WORLD.Create_group(COMM_WORLD.group.Incl(range(size)))


def tcp_sockets():
    """Those of this process."""
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            each = socket.socket(fileno=int(name))
            try:
                if each.family != socket.AF_UNIX and each.proto == socket.IPPROTO_TCP:
                    yield each
            finally:
                each.detach()


def listening():
    """The hosts at which this process listens."""
    option = socket.SOL_SOCKET, socket.SO_ACCEPTCONN
    return {each.getsockname()[0] for each in tcp_sockets() if each.getsockopt(*option)}


def blamed(errors):
    assert all(isinstance(error, PeerError) for error in errors), errors
    return [error.ranks for error in errors]


class Processes:
    def __init__(self, pipes):
        """Each pipe starts with the rank and the process id of its other end."""
        greeted = sorted((*_receive(pipe), pipe) for pipe in pipes)
        _, self.pids, self._pipes = zip(*greeted)
        self.ranks, self._busy = range(len(pipes)), set()

    def first(self, size):
        """The same processes, of which only so many take part."""
        assert size <= len(self._pipes)
        fewer = copy.copy(self)
        fewer.ranks = range(size)
        return fewer

    def start(self, fn, ranks=None):
        for rank in self.ranks if ranks is None else ranks:
            assert rank not in self._busy, f"rank {rank} has not finished an earlier function"
            self._busy.add(rank)
            self._pipes[rank].send_bytes(cloudpickle.dumps(fn))

    def outcomes(self, ranks=None, within=PATIENCE):
        """What each returned or raised."""
        ranks = self.ranks if ranks is None else ranks
        outcomes = [_receive(self._pipes[rank], within) for rank in ranks]
        self._busy.difference_update(ranks)
        return outcomes

    def attempt(self, fn, ranks=None, within=PATIENCE):
        self.start(fn, ranks)
        return self.outcomes(ranks, within)

    def run(self, fn, ranks=None):
        """`fn(rank)` of each process."""
        outcomes = self.attempt(fn, ranks)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return outcomes

    def signal(self, rank, number):
        os.kill(self.pids[rank], number)

    def hang_up(self):
        for pipe in self._pipes:
            pipe.close()


def _receive(pipe, within=PATIENCE):
    assert pipe.poll(within), f"no answer within {within} s"
    return pickle.loads(pipe.recv_bytes())


def serve(pipe, rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pipe.send_bytes(pickle.dumps((rank, os.getpid())))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            job = pipe.recv_bytes()
            try:
                outcome = pickle.loads(job)(rank)
            except BaseException as error:
                error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
                outcome = error
            pipe.send_bytes(cloudpickle.dumps(outcome))


@contextlib.contextmanager
def _reception():
    """A path for processes to call, and a function that waits for so many of them."""

    def admit(size):
        processes = Processes([Connection(listener.accept()[0].detach()) for _ in range(size)])
        stack.callback(processes.hang_up)
        return processes

    with contextlib.ExitStack() as stack:
        path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "socket")
        listener = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
        listener.settimeout(PATIENCE)
        yield path, admit


@contextlib.contextmanager
def launched(size, commands):
    """The `size` processes of launchers. `commands` gets the script for them to run."""
    with _reception() as (path, admit), contextlib.ExitStack() as stack:
        scripts = commands("-m", "tests.network.rank", path)
        launchers = [stack.enter_context(running(command)) for command in scripts]
        processes = admit(size)
        yield processes
        processes.hang_up()
        assert [launcher.wait(PATIENCE) for launcher in launchers] == [0] * len(launchers)


def under_mpiexec(size, over_tcp=False):
    """Over TCP, MPICH treats each rank as a machine of its own."""
    tcp = ["env", "MPIR_CVAR_NOLOCAL=1", "MPIR_CVAR_CH4_NETMOD=ofi", "FI_PROVIDER=tcp"]
    if over_tcp:
        isolated([])  # or skip
    return launched(size, lambda *script: [tcp * over_tcp + mpiexec(size, *script)])


def under_torchrun(size):
    return launched(size, lambda *script: [torchrun(size, *script)])


@contextlib.contextmanager
def nursery():
    """A process that has imported torch and done nothing else, so that copies of it are cheap."""
    modules = "torch collectives.groups collectives.testing collectives.runtime.trees"
    python = ["env", "RANK=0", "OMP_NUM_THREADS=1", sys.executable]
    python = isolated(python) if can_isolate() else python

    def prepare(rank):
        del os.environ["RANK"]
        list(map(__import__, modules.split()))

    with launched(1, lambda *script: [[*python, *script]]) as parent:
        parent.run(prepare)
        yield parent


@contextlib.contextmanager
def forked(parent, size):
    """Copies of a `nursery`, which share its network."""

    def end(_):
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    with _reception() as (path, admit):
        (pids,) = parent.run(lambda _: [_fork(path, rank) for rank in range(size)])
        try:
            yield admit(size)
        finally:
            parent.run(end)


def _fork(path, rank):
    if pid := os.fork():
        return pid
    try:
        serve(Client(path), rank)
    finally:
        os._exit(0)
