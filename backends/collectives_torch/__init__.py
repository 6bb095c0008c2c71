"""The torch plugin. torch is imported only once the program has imported it, or names it."""

from collectives import Backend, Engine, Transport, hookimpl


@hookimpl
def collectives_framework() -> str:
    return "torch"


@hookimpl
def collectives_backends() -> list[Backend]:
    from collectives_torch.backend import TorchBackend

    return [TorchBackend()]


@hookimpl
def collectives_engines() -> list[Engine]:
    from collectives_torch.nccl import NcclEngine

    return [NcclEngine()]


@hookimpl
def collectives_transports() -> list[Transport]:
    from collectives_torch.transports import Gloo, Nccl

    return [Gloo(), Nccl()]
