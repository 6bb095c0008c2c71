"""The plugin for every array that speaks DLPack and the array API standard, and has no other."""

from collectives import Backend, hookimpl
from collectives_array_api.backend import ArrayApiBackend


@hookimpl
def collectives_backends() -> list[Backend]:
    return [ArrayApiBackend()]
