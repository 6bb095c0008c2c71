"""What the environment says of a launch, so that no process of one ever runs alone unawares."""

import os

from collectives.core.errors import UnsupportedError

_TORCHRUN = (
    "It needs torch, and all of RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, which torchrun sets."
)
_MPIEXEC = "It needs mpi4py, on the same MPI library as the launcher."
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
}
# Launchers that tell a process its rank, but not how many there are.
_RANKS = {"PMIX_RANK": _MPIEXEC, "PALS_RANKID": _SCHEDULER, "RANK": _TORCHRUN}


def is_alone() -> bool:
    """Whether a launcher says that it started this process and no other."""
    sizes = [os.environ.get(name) for name, way_out in _SIZES.items() if way_out is not _SCHEDULER]
    return set(filter(None, sizes)) == {"1"}


def refuse_unjoined_launch(transport: str) -> None:
    """Raise if this process is one of several. For when no transport has joined them."""
    sizes = [name for name in _SIZES if os.environ.get(name)]
    if "SLURM_STEP_NUM_TASKS" in sizes and "SLURM_NTASKS" in sizes:
        sizes.remove("SLURM_NTASKS")  # it counts the whole job, of which this is one step
    evidence = [name for name in sizes if os.environ[name] != "1"]
    evidence += [name for name in _RANKS if os.environ.get(name, "0") not in ("", "0")]
    if evidence:
        name, which = evidence[0], "no transport" if transport == "auto" else f"'{transport}'"
        raise UnsupportedError(
            f"{name}={os.environ[name]} says that this process is one of several, but {which} "
            f"{'can' if transport == 'auto' else 'cannot'} join them. {(_SIZES | _RANKS)[name]} "
            f"To run alone on purpose, unset {name}."
        )
