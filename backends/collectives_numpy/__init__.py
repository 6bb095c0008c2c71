"""The NumPy plugin."""

from collectives import Backend, hookimpl
from collectives_numpy.backend import NumpyBackend


@hookimpl
def collectives_backends() -> list[Backend]:
    return [NumpyBackend()]
