"""The program of a process that `RankProcesses` starts."""

import contextlib
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn, cast

from collectives.groups.group import Group
from collectives.launcher import shipping
from collectives.launcher.joining import adopt
from collectives.launcher.outcomes import Outcome, failed, perform, stand_in

_POLL_SECONDS = 0.2


def serve(descriptor: int) -> None:
    """Join the world, and run the launcher's jobs until it has no more."""
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    signal.signal(signal.SIGINT, lambda *_: None)  # on Ctrl-C, it is the parent that ends the ranks
    parent, sys.argv, meeting, timeout, pickled = pickle.loads(pipe.recv_bytes())
    launcher = _Launcher(pipe, parent, os.path.dirname(meeting.address))
    try:
        transport = pickle.loads(pickled)
        world = Group(transport.open(meeting), transport.name, timeout)
    except Exception as error:
        launcher.report(failed(meeting.rank, error))
        return
    adopt(world)
    vars(sys.modules["__main__"])["__getattr__"] = launcher.definition
    with world:
        while pickled := launcher.next_job():
            packed, last = pickle.loads(pickled)
            launcher.report(perform(partial(_unpack_and_run, packed), world, last))


def _unpack_and_run(packed: bytes, world: Group) -> object:
    return cast(Callable[[Group], object], shipping.unpack(packed))(world)


class _Launcher:
    """A rank's line to its launcher. The process ends as soon as the launcher is gone."""

    def __init__(self, pipe: Connection, pid: int, folder: str) -> None:
        self._pipe, self._pid, self._folder = pipe, pid, folder
        self._inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._turn = threading.RLock()
        self._at_work: int | None = None  # this process's id, while the launcher waits for it
        for watch in self._listen, self._watch_parent:
            threading.Thread(target=watch, daemon=True).start()

    def next_job(self) -> bytes:
        job = self._inbox.get()
        self._at_work = os.getpid() if job else None
        return job

    def definition(self, name: str) -> object:
        """A class or function of the script that came with no job, as a pickle may name."""
        found = None
        if self._at_work == os.getpid() and not name.startswith("__"):
            with self._turn:
                if self._at_work:
                    self._pipe.send_bytes(pickle.dumps(name))
                    found = shipping.unpack(self._inbox.get())
        if found is None:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return found

    def report(self, outcome: Outcome) -> None:
        error = outcome.error
        summary = None if error is None else f"{type(error).__name__}: {error}"
        plain = outcome._replace(value=summary, error=None)
        try:
            pickled = shipping.pack_reply((outcome.value, error))
        except Exception as problem:
            pickled = pickle.dumps((None, stand_in(plain, problem)))
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        with self._turn:
            self._at_work = None
            self._pipe.send_bytes(pickle.dumps((plain, pickled)))

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._inbox.put(self._pipe.recv_bytes())
        self._end()

    def _watch_parent(self) -> None:
        """A process that the launcher has forked keeps the pipe open after the launcher's death."""
        while os.getppid() == self._pid:
            time.sleep(_POLL_SECONDS)
        self._end()

    def _end(self) -> NoReturn:
        shutil.rmtree(self._folder, ignore_errors=True)  # nobody else will tidy up
        os._exit(1)
