"""What the environment says of a launch, so that no process of one ever runs alone unawares."""

import os

from collectives.core.errors import UnsupportedError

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
}
# Launchers that tell a process its rank, but not how many there are.
_RANKS = {"PMIX_RANK": _MPIEXEC, "PALS_RANKID": _SCHEDULER, "RANK": _TORCHRUN}


def is_alone() -> bool:
    """Whether torchrun or mpiexec started this process and no other, whatever job it is within.

    A bare WORLD_SIZE=1 proves nothing: container images set it.
    """
    environ = os.environ
    if environ.get("TORCHELASTIC_RUN_ID"):
        return environ.get("WORLD_SIZE") == "1"
    sizes = {environ.get(name) for name, way_out in _SIZES.items() if way_out is _MPIEXEC}
    return sizes - {None, ""} == {"1"} and environ.get("WORLD_SIZE", "") in ("", "1")


def refuse_unjoined_launch(transport: str) -> None:
    """Raise if this process is one of several. For when no transport has joined them."""
    sizes = [name for name in _SIZES if os.environ.get(name)]
    if "SLURM_STEP_NUM_TASKS" in sizes and "SLURM_NTASKS" in sizes:
        sizes.remove("SLURM_NTASKS")  # it counts the whole job, of which this is one step
    evidence = [name for name in sizes if os.environ[name] != "1"]
    evidence += [name for name in _RANKS if os.environ.get(name, "0") not in ("", "0")]
    if evidence:
        name, way_out = evidence[0], (_SIZES | _RANKS)[evidence[0]]
        who = "no transport can" if transport == "auto" else f"'{transport}' cannot"
        if transport != "auto":
            way_out = f"Try transport='auto'. {way_out}"
        raise UnsupportedError(
            f"{name}={os.environ[name]} says that this process is one of several, but {who} join "
            f"them. {way_out} To run alone on purpose, unset {name}."
        )
