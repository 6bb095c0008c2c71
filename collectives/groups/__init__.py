"""Groups of ranks: each holds one member, and they agree on every call.

A call starts in `operations` or `group`, and takes its turn in `lanes` (with `snapshots` of its
arguments, if it does not block). A collective goes on in `session`, and a message in `messages`.
These draw on `agreeing/`, then `moving/`, over the `Link` that `connection` guards; `gradients`
ties results to the tape.

Links come from `threads`, `shm/` (with its C++ in `native/`) or a plugin, as `transports` finds
them. Worlds come from `launching/` and `workers`, or from `joining` and its helpers `addresses`,
`environment` and `settling`.
"""

from collectives.groups.group import Group
from collectives.groups.joining import connect, init, wrap
from collectives.groups.launching.crew import launch
from collectives.groups.workers import Worker, Workers

__all__ = ["Group", "Worker", "Workers", "connect", "init", "launch", "wrap"]
