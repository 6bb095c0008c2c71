"""How much a process grows at its peak, as Linux counts it."""

import ctypes
from pathlib import Path

import collectives

MIB = 1 << 20


def resident(field):
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) << 10


def peak_growth(run):
    """In bytes. Idle memory is given back first, or `run` could reuse it and seem to need none."""
    collectives.pool.release()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident("VmRSS")
    run()
    return resident("VmHWM") - before
