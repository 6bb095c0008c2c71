"""Ranks as new Python processes. None is forked, and none imports the caller's main module.

Functions and results are pickled between this process and its own children, over a socket pair.
"""

import contextlib
import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait

import cloudpickle

from collectives.core.errors import PeerError, UnsupportedError
from collectives.engines.host.cpus import usable_cpus
from collectives.groups.group import Group
from collectives.launcher import shipping
from collectives.launcher.outcomes import DIED, Outcome, stand_in
from collectives.plugins.transport import Meeting, Transport

_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "import collectives.launcher.rank_main as _rank; _rank.serve(int(sys.argv[1]))"
)
_LEAST_START_SECONDS = 120.0  # a short timeout is meant for calls, not for importing a framework
_POLL_SECONDS = 0.2
_EXIT_SECONDS = 2.0


class RankProcesses:
    def __init__(self, size: int, transport: Transport, timeout: float | None) -> None:
        self._folder = tempfile.mkdtemp(prefix="collectives-")
        self._children: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        self._busy: set[int] = set()
        to_meet = timeout and max(timeout, _LEAST_START_SECONDS)
        environment = _environment(size, transport)
        try:
            for rank in range(size):
                meeting = Meeting(rank, size, to_meet, os.path.join(self._folder, "meeting"))
                settings = os.getpid(), sys.argv, meeting, timeout, cloudpickle.dumps(transport)
                self._spawn(environment).send_bytes(cloudpickle.dumps(settings))
        except BaseException:
            self.stop(0)
            raise

    def _spawn(self, environment: dict[str, str]) -> Connection:
        ours, theirs = Pipe()
        self._pipes.append(ours)
        with theirs:
            command = [sys.executable, "-c", _BOOT, str(theirs.fileno()), *map(str, sys.path)]
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=environment, pass_fds=[theirs.fileno()]
            )
            self._children.append(child)
        return ours

    def pack(self, job: Callable[[Group], object]) -> bytes:
        try:
            return shipping.pack(job)
        except Exception as error:
            raise UnsupportedError(
                f"fn cannot be sent to another process: {error}. Make such objects inside it."
            ) from error

    def start(self, packed: bytes, last: bool) -> None:
        pickled = pickle.dumps((packed, last))
        self._busy = set(range(len(self._pipes)))
        for pipe in self._pipes:
            with contextlib.suppress(OSError):  # a death is reported as its outcome
                pipe.send_bytes(pickled)

    def next_outcome(self, timeout: float | None) -> Outcome:
        deadline = None if timeout is None else time.monotonic() + timeout
        while deadline is None or time.monotonic() < deadline:
            wait([self._pipes[rank] for rank in self._busy], _POLL_SECONDS)
            for rank in sorted(self._busy):
                # A process that the rank has forked may keep its pipe open after its death.
                exited = self._children[rank].poll() is not None
                if (readable := self._pipes[rank].poll()) or exited:
                    if outcome := self._read(rank) if readable else self._death(rank):
                        self._busy.remove(rank)
                        return outcome
        raise queue.Empty

    def _read(self, rank: int) -> Outcome | None:
        """None if the rank only asked for one of the script's definitions."""
        try:
            message = pickle.loads(self._pipes[rank].recv_bytes())
            if isinstance(message, str):
                self._pipes[rank].send_bytes(shipping.pack_definition(message))
                return None
        except (EOFError, OSError):
            return self._death(rank)
        outcome, pickled = message
        try:
            value, error = pickle.loads(pickled)
        except Exception as problem:
            value, error = None, stand_in(outcome, problem)
        return Outcome(rank, value, error, outcome.order, outcome.traceback)

    def _death(self, rank: int) -> Outcome:
        child = self._children[rank]
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_EXIT_SECONDS)
        status = child.returncode
        how = f"exited with status {status}"
        if status is not None and status < 0:
            how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        error = PeerError(f"rank {rank} {how} before its function returned.", [rank])
        return Outcome(rank, None, error, (DIED, time.monotonic()))

    def stop(self, patience: float) -> None:
        try:
            idle = [rank for rank in range(len(self._children)) if rank not in self._busy]
            for rank in idle:
                with contextlib.suppress(OSError):
                    self._pipes[rank].send_bytes(b"")
            deadline = time.monotonic() + max(patience, _EXIT_SECONDS)
            for rank in idle:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._children[rank].wait(max(0.0, deadline - time.monotonic()))
        finally:
            for child in self._children:
                child.kill()
            for child in self._children:
                child.wait()
            for pipe in self._pipes:
                pipe.close()
            shutil.rmtree(self._folder, ignore_errors=True)


def _environment(size: int, transport: Transport) -> dict[str, str]:
    """The ranks share the cores and stay on loopback, unless the caller's variables differ."""
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cpus() // size))}
    return {**defaults, **transport.launch_environment, **os.environ}
