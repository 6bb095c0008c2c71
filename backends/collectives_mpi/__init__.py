"""The MPI plugin. Importing `mpi4py.MPI` starts MPI, so that waits until a link is asked for."""

from collectives import Transport, hookimpl


@hookimpl
def collectives_transports() -> list[Transport]:
    from collectives_mpi.transport import Mpi

    return [Mpi()]
