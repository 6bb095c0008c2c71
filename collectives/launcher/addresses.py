"""The addresses that `connect` takes: `"host:port"`, or a file path."""

import os
import re
import socket

from collectives.core.errors import ArgumentError, UnsupportedError

_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[^\]/]+)\]|(?P<host>[^:/\[\]]*)):(?P<port>[0-9]+)")
_EVERY_INTERFACE = re.compile(r"[0.:]*|\*")
_BARE_HOST = re.compile(r"localhost|[0-9]+(\.[0-9]+){3}")  # as a path, it would only time out


def parse_address(address: object) -> tuple[str, int | None]:
    """A host and its port, or an absolute path and None."""
    if not isinstance(address, str | os.PathLike) or not os.fspath(address):
        raise UnsupportedError(
            f"address must be 'host:port' or a file path, or for gloo or NCCL a torch Store, but "
            f"is {address!r}."
        )
    if not isinstance(address, str) or not _names_a_host(address):
        return os.path.abspath(os.fsdecode(address)), None
    match = _HOST_AND_PORT.fullmatch(address.strip().removeprefix("tcp://"))
    if not match or not 0 < int(match["port"]) < 1 << 16:
        raise ArgumentError(
            f"address is {address!r}, but must be 'host:port' or '[IPv6 address]:port', with a "
            "port from 1 to 65535. For a file of that name, put './' before it."
        )
    host = match["v6"] or match["host"]
    if _EVERY_INTERFACE.fullmatch(host):
        raise ArgumentError(
            f"address is {address!r}, which names no one interface. Give the address at which "
            "the other ranks reach rank 0, or 127.0.0.1 if all are on one machine."
        )
    return host, int(match["port"])


def address_towards(host: str, port: int) -> str:
    """This machine's address on the route to `host`. No packet is sent."""
    try:
        family, kind, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise ArgumentError(f"there is no route to {host}: {error}.") from None


def _names_a_host(address: str) -> bool:
    if _BARE_HOST.fullmatch(address.strip()):
        return True
    return "://" in address or (":" in address and "/" not in address)
