"""What the environment says of a launch, so that no process of one ever runs alone unawares."""

import os
import sys

from collectives.core.errors import UnsupportedError
from collectives.launcher.jax_job import jax_job

_TORCHRUN = (
    "Joining needs torch (for 'nccl', with a GPU), and all of RANK, WORLD_SIZE, MASTER_ADDR and "
    "MASTER_PORT, which torchrun sets."
)
_MPIEXEC = "Joining needs mpi4py, on the same MPI library as the launcher."
_SCHEDULER = (
    "Start the ranks with torchrun or mpiexec, or set RANK, WORLD_SIZE, MASTER_ADDR and "
    "MASTER_PORT, or call collectives.connect('host:port', rank, size)."
)
# Where each launcher puts the number of processes, and the way out if they cannot be joined.
_SIZES = {
    "PMI_SIZE": _MPIEXEC,
    "OMPI_COMM_WORLD_SIZE": _MPIEXEC,
    "MV2_COMM_WORLD_SIZE": _MPIEXEC,
    "WORLD_SIZE": _TORCHRUN,
    "SLURM_STEP_NUM_TASKS": _SCHEDULER,
    "SLURM_NTASKS": _SCHEDULER,
    "FLUX_JOB_SIZE": _SCHEDULER,
    "JSM_NAMESPACE_SIZE": _SCHEDULER,
    "PALS_LOCAL_SIZE": _SCHEDULER,
    "HOROVOD_SIZE": _SCHEDULER,
    "MEGASCALE_NUM_SLICES": _SCHEDULER,
}
# Variables with an entry for each host or process, and with the extents of a grid of them.
_LISTS = dict.fromkeys(["TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES"], _SCHEDULER)
_GRIDS = dict.fromkeys(["TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS"], _SCHEDULER)
# Launchers that tell a process its rank, but not how many there are.
_RANKS = {
    "PMIX_RANK": _MPIEXEC,
    "PALS_RANKID": _SCHEDULER,
    "RANK": _TORCHRUN,
    "HOROVOD_RANK": _SCHEDULER,
    "TPU_WORKER_ID": _SCHEDULER,
    "CLOUD_TPU_TASK_ID": _SCHEDULER,
}
_WAYS_OUT = _SIZES | _LISTS | _GRIDS | _RANKS


def is_alone() -> bool:
    """Whether torchrun or mpiexec started this process and no other, whatever job it is within.

    A bare WORLD_SIZE=1 proves nothing: container images set it.
    """
    environ = os.environ
    if environ.get("TORCHELASTIC_RUN_ID"):
        return environ.get("WORLD_SIZE") == "1"
    sizes = {environ.get(name) for name, way_out in _SIZES.items() if way_out is _MPIEXEC}
    return sizes - {None, ""} == {"1"} and environ.get("WORLD_SIZE", "") in ("", "1")


def torch_world() -> object | None:
    """torch's default process group, if the program has set up one of several processes."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        world: object = dist.group.WORLD
        return world
    return None


def in_framework_job() -> bool:
    """Whether the program has told torch or JAX that this process is one of several."""
    return torch_world() is not None or jax_job() is not None


def refuse_unjoined_job(transport: str) -> None:
    """Raise if torch knows of other processes. For when no transport has joined them."""
    if torch_world() is not None:
        rank, size = "torch.distributed.get_rank()", "torch.distributed.get_world_size()"
        way_out = f"Call collectives.connect('host:port', {rank}, {size})."
        alone = "use collectives.launch(fn, 1)"
        raise _unjoined("torch.distributed.init_process_group", transport, way_out, alone)


def refuse_unjoined_launch(transport: str) -> None:
    """Raise if a variable tells of other processes. For when no transport has joined them."""
    values = {name: os.environ.get(name, "").strip() for name in _WAYS_OUT}
    if values["SLURM_STEP_NUM_TASKS"] == "1":
        values["SLURM_NTASKS"] = ""  # it counts the whole job, of which this is one step
    evidence = [name for name in _SIZES if values[name] not in ("", "1")]
    evidence += [name for name in _LISTS if "," in values[name].strip(",")]
    evidence += [name for name in _GRIDS if set(values[name].split(",")) - {"", "1"}]
    evidence += [name for name in _RANKS if values[name] not in ("", "0")]
    if evidence:
        name, alone = evidence[0], f"unset {' '.join(evidence)}"
        raise _unjoined(f"{name}={values[name]}", transport, _WAYS_OUT[name], alone)


def _unjoined(seen: str, transport: str, way_out: str, alone: str) -> UnsupportedError:
    who = "no transport can" if transport == "auto" else f"'{transport}' cannot"
    if transport != "auto":
        way_out = f"Try transport='auto'. {way_out}"
    return UnsupportedError(
        f"{seen} says that this process is one of several, but {who} join them. {way_out} To run "
        f"alone on purpose, {alone}."
    )
