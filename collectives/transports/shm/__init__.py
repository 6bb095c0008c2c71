"""The `shm` transport: processes of one user on one Linux machine, over shared memory."""

import sys
from importlib.util import find_spec

from collectives.core.errors import UnsupportedError
from collectives.plugins.transport import Link, Meeting, Transport

MOST_RANKS = 128  # one message must hold a descriptor for each


def unavailable() -> str | None:
    """Why this process cannot use the transport, or None."""
    if sys.platform != "linux":
        return "it needs Linux"
    if not (find_spec("_collectives_shm") and find_spec("_collectives_kernel")):
        return "collectives was installed without a C++17 compiler; reinstall it with one"
    return None


class SharedMemory(Transport):
    name = "shm"

    def open(self, meeting: Meeting) -> Link:
        reason = unavailable()
        if meeting.port is not None:
            reason = "it meets at a file path, not at a host and port"
        if meeting.size > MOST_RANKS:
            reason = f"it takes at most {MOST_RANKS} ranks, not {meeting.size}"
        if reason:
            raise UnsupportedError(
                f"the transport 'shm' cannot be used: {reason}. Try 'threads' or 'gloo'."
            )
        from collectives.transports.shm.link import SharedLink
        from collectives.transports.shm.meeting import meet

        segment, neighbours = meet(meeting)
        return SharedLink(segment, neighbours, meeting.rank, tuple(range(meeting.size)), "")
