"""Where a world comes from: ranks that are started here, or that something else has started."""

from collectives.launcher.joining import connect, init, wrap
from collectives.launcher.rank_pool import launch
from collectives.launcher.workers import Worker, Workers

__all__ = ["Worker", "Workers", "connect", "init", "launch", "wrap"]
