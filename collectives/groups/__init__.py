"""Groups of ranks: each holds one member, and they agree on every call."""

from collectives.groups.group import Group
from collectives.groups.joining import connect, init, wrap
from collectives.groups.launching.crew import launch
from collectives.groups.workers import Worker, Workers
from collectives.plugins.transport import Link, LinkRunner, Meeting, Parcels, Transport

__all__ = [
    "Group",
    "Link",
    "LinkRunner",
    "Meeting",
    "Parcels",
    "Transport",
    "Worker",
    "Workers",
    "connect",
    "init",
    "launch",
    "wrap",
]
