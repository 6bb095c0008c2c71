"""`init`, `connect` and `wrap`: worlds of processes that something else started."""

import atexit
import os
import traceback
from typing import Protocol

from collectives.core.errors import ArgumentError, OutOfRangeError, UnsupportedError
from collectives.core.locks import fork_safe_lock
from collectives.core.request import parse_int
from collectives.groups.communicator import DEFAULT_TIMEOUT, parse_timeout
from collectives.groups.group import Group, communicator_of
from collectives.groups.leaving import leave
from collectives.launcher import environment
from collectives.launcher.addresses import parse_address
from collectives.launcher.jax_job import address_in, jax_job
from collectives.launcher.outcomes import launched, uncaught_error
from collectives.launcher.select_transport import AUTO, select_transport
from collectives.plugins.transport import Meeting, Transport
from collectives.runtime.runner import entry_point
from collectives.transports import shm
from collectives.transports.lookup import find_transport, known_transports
from collectives.transports.threads import Hub, ThreadLink

_SHM = shm.SharedMemory.name
_open_worlds: list[tuple[int, Group]] = []  # with the process that joined each
_keeping = fork_safe_lock()
_initial: Group | None = None


class Store(Protocol):
    """A `torch.distributed.Store`."""

    def num_keys(self) -> int: ...


@entry_point
def init(transport: str = "auto", timeout: float | None = DEFAULT_TIMEOUT) -> Group:
    """The world of the processes that `torchrun`, `mpiexec` or `launch` started.

    Failing those, it is the world of torch's default process group, or else of the job of
    `jax.distributed.initialize`. A process that is alone gets a world of one. One of several that
    cannot be joined gets an error. Until that world is closed, later calls return it, whatever
    their arguments, unless a lone process has joined a job since.

    >>> with collectives.init() as world:
    ...     world.rank, world.size
    (0, 1)
    """
    global _initial
    name, timeout = parse_transport(transport), parse_timeout(timeout)
    if world := launched.get():
        return world
    if _initial and _initial.transport == "threads" and environment.in_framework_job():
        _initial = None  # it is from before the job was set up
    if _initial is None or communicator_of(_initial).ended:
        _initial = _from_environment(name, timeout)
    return _initial


def adopt(world: Group) -> None:
    """Have `init` return this world on every thread. For a process that `launch` started."""
    global _initial
    _initial = world


def _from_environment(name: str, timeout: float | None) -> Group:
    started_alone = environment.is_alone()
    for transport in [] if started_alone else _candidates(name):
        if link := transport.from_environment(timeout):
            return _kept(select_transport(link, transport, name, timeout))
    handle = environment.torch_world()
    for transport in [] if handle is None else _candidates(name):
        if link := transport.wrap(handle, timeout):
            return _kept(select_transport(link, transport, name, timeout))
    environment.refuse_unjoined_job(name)
    if job := jax_job():
        with address_in(job, name in (AUTO, _SHM), timeout) as address:
            return connect(address, job.process_id, job.num_processes, timeout, name)
    if not started_alone:
        environment.refuse_unjoined_launch(name)
    return _kept(Group(ThreadLink(Hub(1), 0), "threads", timeout))


@entry_point
def connect(
    address: "str | os.PathLike[str] | Store",
    rank: int,
    size: int,
    timeout: float | None = DEFAULT_TIMEOUT,
    transport: str = "auto",
) -> Group:
    """Wait for `size` processes to call this with one `address`, and return their world.

    At `"host:port"`, rank 0 listens, and the ranks may be anywhere. A file path joins processes of
    one user on one machine, and a torch `Store` any that share it. `timeout` bounds the wait for
    them, and then each wait within a call. No framework's global state is touched, so each
    process may have a world of its own besides.
    """
    rank, size, timeout = parse_int(rank, "rank"), parse_int(size, "size"), parse_timeout(timeout)
    if size < 1:
        raise ArgumentError(f"size is {size}, but there must be at least one rank.")
    if not 0 <= rank < size:
        raise OutOfRangeError(f"rank is {rank}, but the ranks are 0 to {size - 1}.")
    name = parse_transport(transport)
    for candidate in [] if isinstance(address, str | os.PathLike) else _candidates(name):
        if link := candidate.meet_in_store(address, rank, size, timeout):
            return _kept(select_transport(link, candidate, name, timeout))
    return meet(Meeting(rank, size, timeout, *parse_address(address)), name)


def meet(meeting: Meeting, name: str) -> Group:
    """`connect`, once its arguments are parsed."""
    timeout, port = meeting.timeout, meeting.port
    address = meeting.address if port is None else f"{meeting.address}:{port}"
    if port is None and (name == _SHM or (name == AUTO and not shm.unavailable())):
        return _kept(Group(shm.SharedMemory().open(meeting), _SHM, timeout))
    refusals = []
    for candidate in _candidates(name):
        try:
            link = candidate.open(meeting)
        except UnsupportedError as refusal:
            refusals.append(str(refusal))
        else:
            return _kept(select_transport(link, candidate, name, timeout))
    raise UnsupportedError("\n  ".join([f"the ranks cannot meet at {address!r}:", *refusals]))


@entry_point
def wrap(
    handle: object, timeout: float | None = DEFAULT_TIMEOUT, transport: str | None = None
) -> Group:
    """A world of the ranks of a torch `ProcessGroup` or an mpi4py communicator. All call it.

    It has connections of its own, so its calls, its failures and its closing leave `handle` usable.
    It stays on the handle's engine, unless `transport` is another's name, or "auto" as in `init`.
    """
    timeout = parse_timeout(timeout)
    name = None if transport is None else parse_transport(transport)
    for candidate in known_transports() if name is None else _candidates(name):
        if link := candidate.wrap(handle, timeout):
            if name is None:
                return _kept(Group(link, candidate.name, timeout))
            return _kept(select_transport(link, candidate, name, timeout))
    if name not in (None, AUTO, _SHM):
        raise UnsupportedError(f"'{name}' cannot join the ranks of {handle!r}. Try 'auto'.")
    raise UnsupportedError(
        f"handle is {handle!r}, but must be a torch ProcessGroup or an mpi4py communicator that "
        "this process is a member of."
    )


def parse_transport(transport: object) -> str:
    if isinstance(transport, str) and transport.strip().lower() == AUTO:
        return AUTO
    return find_transport(transport).name


def _candidates(name: str) -> list[Transport]:
    """Those that the ranks may meet on. For `shm`, they first meet on another."""
    others = [transport for transport in known_transports() if transport.name != _SHM]
    return others if name in (AUTO, _SHM) else [find_transport(name)]


def _kept(world: Group) -> Group:
    """See that the world is closed at exit, so that its peers hear why this rank left."""
    with _keeping:
        _open_worlds[:] = [entry for entry in _open_worlds if _is_open(entry[1])]
        _open_worlds.append((os.getpid(), world))
    atexit.unregister(_close_worlds)  # to run before the handlers of what has been imported since
    atexit.register(_close_worlds)
    return world


def _is_open(world: Group) -> bool:
    return not all(each.ended for each in communicator_of(world).with_subgroups())


@atexit.register
def _close_worlds() -> None:
    uncaught = uncaught_error()
    for process, world in reversed(_open_worlds):
        if process == os.getpid():
            unheard = leave(communicator_of(world), uncaught)
            if unheard and uncaught is None:  # of a non-blocking call that nobody waited for
                traceback.print_exception(unheard[0])
    for transport in known_transports() if uncaught else []:
        transport.abort()
