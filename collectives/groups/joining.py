"""`connect`: joins processes that were started apart."""

import os

from collectives.core.errors import ArgumentError, OutOfRangeError, UnsupportedError
from collectives.core.request import parse_int
from collectives.groups.connection import DEFAULT_TIMEOUT, parse_timeout
from collectives.groups.group import Group
from collectives.groups.transports import find_transport
from collectives.plugins.transport import Meeting


def connect(
    address: "str | os.PathLike[str]",
    rank: int,
    size: int,
    timeout: float | None = DEFAULT_TIMEOUT,
    transport: str = "auto",
) -> Group:
    """Wait for `size` processes to call this with one `address`, and return their world.

    A file path joins processes of one user on one machine, on `shm` unless told otherwise.
    `timeout` bounds the wait for them, and then each wait within a call.
    """
    rank, size, timeout = parse_int(rank, "rank"), parse_int(size, "size"), parse_timeout(timeout)
    if size < 1:
        raise ArgumentError(f"connect: size is {size}, but there must be at least one rank.")
    if not 0 <= rank < size:
        raise OutOfRangeError(f"connect: rank is {rank}, but the ranks are 0 to {size - 1}.")
    if not isinstance(address, str | os.PathLike) or not os.fspath(address):
        raise UnsupportedError(f"connect: address must be a file path, but is {address!r}.")
    chosen = find_transport("shm" if transport == "auto" else transport)
    meeting = Meeting(rank, size, timeout, os.path.abspath(address))
    return Group(chosen.open(meeting), chosen.name, timeout)
