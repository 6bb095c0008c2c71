"""Processes that run the functions that a test sends them, and the launchers that start them.

mpiexec and torchrun listen on every interface, so they run in a network namespace of their own.
"""

import contextlib
import functools
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
PATIENCE = 90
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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listening():
    """The (host, port) of each TCP socket on which this process listens."""
    found = set()
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            each = socket.socket(fileno=int(name))
            try:
                internet = each.family in (socket.AF_INET, socket.AF_INET6)
                if internet and each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    found.add(each.getsockname()[:2])
            finally:
                each.detach()
    return found


class Processes:
    def __init__(self, pipes):
        """Each pipe starts with the rank and the process id of its other end."""
        greeted = sorted((*_receive(pipe), pipe) for pipe in pipes)
        _, self.pids, self._pipes = zip(*greeted)
        self.ranks = range(len(pipes))

    def start(self, fn, ranks=None):
        for rank in self.ranks if ranks is None else ranks:
            self._pipes[rank].send_bytes(cloudpickle.dumps(fn))

    def outcomes(self, ranks=None, within=PATIENCE):
        """What each returned or raised."""
        return [_receive(self._pipes[r], within) for r in (self.ranks if ranks is None else ranks)]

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
def forked(size):
    """New processes at little cost: copies of one that has imported torch and done nothing else."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "pytest", "collectives.groups", "collectives.testing"])
    pipes, children = [], []
    try:
        for rank in range(size):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            with theirs:
                children.append(context.Process(target=serve, args=(theirs, rank)))
                children[-1].start()
        yield Processes(pipes)
    finally:
        for child, pipe in zip(children, pipes):
            child.kill()
            child.join()
            pipe.close()


@contextlib.contextmanager
def launched(size, commands):
    """The `size` processes of launchers. `commands` gets the script for them to run."""
    with contextlib.ExitStack() as stack:
        path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "socket")
        listener = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
        listener.settimeout(PATIENCE)
        launchers = [
            stack.enter_context(running(command))
            for command in commands("-m", "tests.network.rank", path)
        ]
        processes = Processes([Connection(listener.accept()[0].detach()) for _ in range(size)])
        stack.callback(processes.hang_up)
        yield processes
        processes.hang_up()
        assert [launcher.wait(PATIENCE) for launcher in launchers] == [0] * len(launchers)


def under_mpiexec(size):
    return launched(size, lambda *script: [mpiexec(size, *script)])
