"""Finds an address at which the processes of `jax.distributed` can meet, through its store."""

import contextlib
import itertools
import json
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from collectives.plugins.transport import Link
from collectives.transports import shm

_LONGEST_SECONDS = 2**31 // 1000  # JAX's store takes milliseconds
_meetings = itertools.count()


def jax_job() -> Any:
    """JAX's record of its job, if that has several processes.

    `jax.process_count()` would start JAX's backends, and wait for the other processes.
    """
    distributed = sys.modules.get("jax._src.distributed")
    state = distributed and distributed.global_state
    return state if state and state.num_processes > 1 and state.client else None


@contextlib.contextmanager
def address_in(job: Any, wants_shm: bool, timeout: float | None) -> Iterator[str]:
    """A path if all processes can share memory, and else a port on the coordinator's host."""
    prefix, rank = f"collectives/{next(_meetings)}", job.process_id

    def read(key: str, owner: int) -> Any:
        try:
            seconds = min(timeout or _LONGEST_SECONDS, _LONGEST_SECONDS)
            text = job.client.blocking_key_value_get(f"{prefix}/{key}", int(1000 * seconds) + 1)
        except RuntimeError as error:
            raise Link.missing([owner], seconds) from error
        return json.loads(text)

    with tempfile.TemporaryDirectory(prefix="collectives-") as own_folder:
        if rank == 0:
            offer = [own_folder, _free_port(), _machine()]
            job.client.key_value_set(f"{prefix}/offer", json.dumps(offer))
        folder, port, machine = read("offer", 0)
        near = (
            wants_shm and not shm.unavailable() and machine == _machine() and Path(folder).is_dir()
        )
        job.client.key_value_set(f"{prefix}/{rank}", json.dumps(near))
        all_near = all([read(str(peer), peer) for peer in range(job.num_processes)])  # noqa: C419
        yield folder if all_near else f"{job.coordinator_address.rpartition(':')[0]}:{port}"


def _machine() -> str:
    """Hosts may share a name and a file system, but not a boot."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{boot.read_text()} {os.geteuid()}" if boot.exists() else ""


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
