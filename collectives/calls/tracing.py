"""Lets pickled traces load."""

from collectives.runtime.tracing import CallRecord, Trace

__all__ = ["CallRecord", "Trace"]
