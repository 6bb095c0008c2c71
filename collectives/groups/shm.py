"""The `shm` transport."""

from collectives.plugins.transport import Transport


class SharedMemory(Transport):
    name = "shm"
