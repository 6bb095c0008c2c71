"""One set of collective operations for torch, JAX, NumPy and any framework that a plugin adds."""

import importlib as _importlib
import typing as _typing

from collectives.calls.plan import Explanation, Step
from collectives.calls.tracing import CallRecord, Trace, trace
from collectives.core.call import Call, Leaf
from collectives.core.dtypes import as_dtype
from collectives.core.errors import (
    ArgumentError,
    CollectiveError,
    GradientError,
    MismatchError,
    OutOfRangeError,
    PeerError,
    PluginError,
    RouteError,
    UnsupportedError,
)
from collectives.core.reductions import ReduceOp
from collectives.core.rules import split_sizes
from collectives.core.specs import Device, TensorSpec
from collectives.core.weights import Weights
from collectives.engines.host.pool import pool
from collectives.lists.dispatcher import Dispatcher, dispatch, emulated
from collectives.lists.protocol import CollectiveOps
from collectives.lists.tensors import empty, to_device
from collectives.plugins.backend import Backend, Memory
from collectives.plugins.devices import device_of, devices
from collectives.plugins.engine import Declined, Engine
from collectives.plugins.hooks import hookimpl
from collectives.plugins.local import Autograd, Local
from collectives.plugins.registry import register, unregister

if _typing.TYPE_CHECKING:
    from collectives.groups import *  # noqa: F403
    from collectives.sharding import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Groups and sharding load on first use, which keeps `import collectives` quick."""
        for package in () if name.startswith("_") else ("groups", "sharding"):
            module = _importlib.import_module(f"{__name__}.{package}")
            if name in module.__all__:
                return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Autograd",
    "Backend",
    "Call",
    "CallRecord",
    "CollectiveError",
    "CollectiveOps",
    "Declined",
    "Device",
    "Dispatcher",
    "Engine",
    "Explanation",
    "GradientError",
    "Leaf",
    "Local",
    "Memory",
    "MismatchError",
    "OutOfRangeError",
    "PeerError",
    "PluginError",
    "ReduceOp",
    "RouteError",
    "Step",
    "TensorSpec",
    "Trace",
    "UnsupportedError",
    "Weights",
    "as_dtype",
    "device_of",
    "devices",
    "dispatch",
    "empty",
    "emulated",
    "hookimpl",
    "pool",
    "register",
    "split_sizes",
    "to_device",
    "trace",
    "unregister",
]
