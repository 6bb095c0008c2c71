"""The backend `"collectives"` of `torch.distributed`.

Every `import torch` calls `register`, so this module imports nothing until a group is made.
"""

import contextlib
from typing import Any

__all__ = ["register"]

NAME = "collectives"


class _Plugins(dict[str, Any]):
    """torch's table of outside backends, whose `keys` leave ours out.

    If they list any, torch gives a group such as "cpu:gloo" no name and no default backend.
    """

    def keys(self) -> Any:
        return {name: None for name in self if name != NAME.upper()}.keys()


def register() -> None:
    """Make the name known to torch. Only with TORCH_DEVICE_BACKEND_AUTOLOAD=0 need you call it."""
    with contextlib.suppress(Exception):  # an error here would fail `import torch` itself
        from torch.backends import cuda
        from torch.distributed import Backend

        devices = ["cpu", "cuda"] if cuda.is_built() else ["cpu"]
        Backend.register_backend(NAME, _create, extended_api=True, devices=devices)
        Backend._plugins = _Plugins(Backend._plugins.items())


def _create(options: Any, pg_options: object) -> object:
    from collectives_c10d.process_group import create

    return create(options, pg_options)
