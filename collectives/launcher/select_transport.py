"""Ranks that have met on some transport choose together the one that they will stay on."""

import contextlib
import os
import secrets
import socket

from collectives.core.errors import CollectiveError, MismatchError, UnsupportedError
from collectives.groups.communicator import DEFAULT_TIMEOUT
from collectives.groups.group import Group, communicator_of, provisional
from collectives.plugins.transport import Link, Meeting, Transport
from collectives.transports import shm
from collectives.transports.lookup import known_transports

AUTO = "auto"


def select_transport(link: Link, met_on: Transport, wanted: str, timeout: float | None) -> Group:
    """The world on `wanted`. `AUTO` is `shm` if all can share memory, unless all have better."""
    with contextlib.ExitStack() as on_failure:
        met = on_failure.enter_context(provisional(link, met_on.name, timeout))
        wishes = communicator_of(met).all_gather_ints("init", wanted.encode)
        _require_one_wish(["".join(map(chr, wish)) for wish in wishes])
        # Transports that meet each other differ only in what they add, so the least one counts.
        least = min(_votes(met, met_on.priority))
        insist_on_shm, shared = wanted == shm.SharedMemory.name, None
        if insist_on_shm or (wanted == AUTO and least < shm.SharedMemory.priority):
            shared = _share_memory(met)
        if shared is None and insist_on_shm:
            reason = shm.unavailable() or "they are on several machines, or of several users"
            raise UnsupportedError(f"the ranks cannot all share memory: {reason}. Try 'auto'.")
        on_failure.pop_all()
    if shared is None:
        same = (each for each in [met_on, *known_transports()] if each.priority == least)
        return Group(link, next(same, met_on).name, timeout)
    met.close()
    shared.local_rank = link.rank
    return Group(shared, shm.SharedMemory.name, timeout)


def _require_one_wish(wishes: list[str]) -> None:
    for rank, wish in enumerate(wishes):
        if wish != wishes[0]:
            raise MismatchError(
                f"rank {rank} passed transport={wish!r}, but rank 0 passed {wishes[0]!r}. Pass the "
                "same on every rank."
            )


def _votes(met: Group, value: int) -> list[int]:
    return [vote for (vote,) in communicator_of(met).all_gather_ints("init", lambda: [value])]


def _share_memory(met: Group) -> Link | None:
    """Host names prove nothing, so the test is to map one segment. All succeed, or none does."""
    if not all(_votes(met, int(shm.unavailable() is None))):
        return None
    address = f"\0collectives-{_votes(met, secrets.randbits(62))[0]:x}"
    if len(set(_votes(met, os.geteuid()))) > 1 or not _all_reach(met, f"{address}-probe"):
        return None
    link, seconds = None, met.timeout or DEFAULT_TIMEOUT  # one that fails here tells nobody
    with contextlib.suppress(CollectiveError, OSError):
        link = shm.SharedMemory().open(Meeting(met.rank, met.size, seconds, address))
    with contextlib.ExitStack() as unless_all:
        if link:
            unless_all.callback(link.close)
        if not all(_votes(met, int(link is not None))):
            return None
        unless_all.pop_all()
    return link


def _all_reach(met: Group, address: str) -> bool:
    """Whether rank 0's socket is in reach. A meeting would wait for it, where this does not."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        if met.is_main:
            with contextlib.suppress(OSError):
                probe.bind(address)
        met.barrier()
        # Not rank 0 too: once connected to itself, its socket would refuse the others.
        return all(_votes(met, int(met.is_main or probe.connect_ex(address) == 0)))
