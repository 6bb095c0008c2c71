"""The `mpi` transport: the ranks that `mpiexec` started, or those of a communicator."""

import importlib.util
import os
import sys
from types import ModuleType

from collectives import Link, Meeting, Transport, UnsupportedError

# MPICH and its kin, Open MPI, MVAPICH, and any launcher that speaks PMIx.
_LAUNCH_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMIX_RANK")


class Mpi(Transport):
    name = "mpi"
    priority = -20

    def open(self, meeting: Meeting) -> Link:
        raise UnsupportedError(
            "the transport 'mpi' cannot meet at an address. Start the program with mpiexec, and "
            "call collectives.init(transport='mpi')."
        )

    def from_environment(self, timeout: float | None) -> Link | None:
        if not any(map(os.environ.get, _LAUNCH_VARIABLES)):
            return None
        if not importlib.util.find_spec("mpi4py"):
            return None
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise UnsupportedError(f"mpi4py cannot load an MPI library: {error}") from error
        _require_running(MPI)
        # An MPI that is not the launcher's own makes each process a world of one.
        return self.wrap(MPI.COMM_WORLD, timeout) if MPI.COMM_WORLD.size > 1 else None

    def wrap(self, handle: object, timeout: float | None) -> Link | None:
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi is None or not isinstance(handle, mpi.Comm):
            return None
        _require_running(mpi)
        if not handle or handle.Is_inter():
            raise UnsupportedError("the communicator must be an intracommunicator, and not null.")
        if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
            raise UnsupportedError(
                "MPI was started without MPI_THREAD_MULTIPLE, which non-blocking calls need. Leave "
                "mpi4py.rc.thread_level at 'multiple'."
            )
        from collectives_mpi.link import join

        return join(handle, timeout)

    def abort(self) -> None:
        """End the whole job at exit, if this process has used MPI. For an uncaught error."""
        if link := sys.modules.get("collectives_mpi.link"):
            link.abort_at_exit()


def _require_running(mpi: ModuleType) -> None:
    """Any other call would abort the process."""
    if mpi.Is_finalized() or not mpi.Is_initialized():
        raise UnsupportedError("MPI is not running: call this between MPI.Init and MPI.Finalize.")
