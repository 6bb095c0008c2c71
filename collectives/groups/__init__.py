"""Groups of ranks: each rank holds one member, and all agree on every call."""

from collectives.groups.group import Group

__all__ = ["Group"]
