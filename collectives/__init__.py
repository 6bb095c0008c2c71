"""One set of collective operations for torch, JAX, NumPy and any framework that a plugin adds."""

import importlib as _importlib
import typing as _typing

__version__ = "0.1.0"

# Each name is imported when it is first used, so a program pays only for the parts that it uses.
_HOMES = {
    "runtime.plan": "Explanation Step",
    "runtime.tracing": "CallRecord Trace trace",
    "core.call": "Call Leaf",
    "core.dtypes": "as_dtype",
    "core.errors": (
        "ArgumentError CollectiveError GradientError MismatchError OutOfRangeError "
        "PeerError PluginError RouteError UnsupportedError"
    ),
    "core.reductions": "ReduceOp",
    "core.rules": "split_sizes",
    "core.specs": "Device TensorSpec",
    "core.weights": "Weights",
    "engines.host.pool": "pool",
    "lists.dispatcher": "Dispatcher dispatch emulated",
    "lists.protocol": "CollectiveOps",
    "lists.tensors": "empty to_device",
    "plugins.backend": "Backend DirectAccess Memory",
    "plugins.devices": "device_of devices",
    "plugins.engine": "Declined Engine",
    "plugins.hooks": "hookimpl",
    "plugins.local": "Autograd Local",
    "plugins.registry": "register unregister",
    "plugins.shards": "HeldShards",
    "plugins.transforms": "TracedCall Transforms",
    "plugins.transport": "Link LinkRunner Meeting Parcels SideChannel Transport",
    "groups": "Group",
    "launcher": "Worker Workers connect init launch wrap",
    "sharding": (
        "Mesh MeshStep Partial Placements Redistribution Replicate Shard ShardSpec ShardedTensor "
        "constant distribute format_specs from_shards global_map local_map parse_specs "
        "plan_redistribute"
    ),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

if _typing.TYPE_CHECKING:
    from collectives.core.call import Call as Call
    from collectives.core.call import Leaf as Leaf
    from collectives.core.dtypes import as_dtype as as_dtype
    from collectives.core.errors import ArgumentError as ArgumentError
    from collectives.core.errors import CollectiveError as CollectiveError
    from collectives.core.errors import GradientError as GradientError
    from collectives.core.errors import MismatchError as MismatchError
    from collectives.core.errors import OutOfRangeError as OutOfRangeError
    from collectives.core.errors import PeerError as PeerError
    from collectives.core.errors import PluginError as PluginError
    from collectives.core.errors import RouteError as RouteError
    from collectives.core.errors import UnsupportedError as UnsupportedError
    from collectives.core.reductions import ReduceOp as ReduceOp
    from collectives.core.rules import split_sizes as split_sizes
    from collectives.core.specs import Device as Device
    from collectives.core.specs import TensorSpec as TensorSpec
    from collectives.core.weights import Weights as Weights
    from collectives.engines.host.pool import pool as pool
    from collectives.groups import *  # noqa: F403
    from collectives.launcher import *  # noqa: F403
    from collectives.lists.dispatcher import Dispatcher as Dispatcher
    from collectives.lists.dispatcher import dispatch as dispatch
    from collectives.lists.dispatcher import emulated as emulated
    from collectives.lists.protocol import CollectiveOps as CollectiveOps
    from collectives.lists.tensors import empty as empty
    from collectives.lists.tensors import to_device as to_device
    from collectives.plugins.backend import Backend as Backend
    from collectives.plugins.backend import DirectAccess as DirectAccess
    from collectives.plugins.backend import Memory as Memory
    from collectives.plugins.devices import device_of as device_of
    from collectives.plugins.devices import devices as devices
    from collectives.plugins.engine import Declined as Declined
    from collectives.plugins.engine import Engine as Engine
    from collectives.plugins.hooks import hookimpl as hookimpl
    from collectives.plugins.local import Autograd as Autograd
    from collectives.plugins.local import Local as Local
    from collectives.plugins.registry import register as register
    from collectives.plugins.registry import unregister as unregister
    from collectives.plugins.shards import HeldShards as HeldShards
    from collectives.plugins.transforms import TracedCall as TracedCall
    from collectives.plugins.transforms import Transforms as Transforms
    from collectives.plugins.transport import Link as Link
    from collectives.plugins.transport import LinkRunner as LinkRunner
    from collectives.plugins.transport import Meeting as Meeting
    from collectives.plugins.transport import Parcels as Parcels
    from collectives.plugins.transport import SideChannel as SideChannel
    from collectives.plugins.transport import Transport as Transport
    from collectives.runtime.plan import Explanation as Explanation
    from collectives.runtime.plan import Step as Step
    from collectives.runtime.tracing import CallRecord as CallRecord
    from collectives.runtime.tracing import Trace as Trace
    from collectives.runtime.tracing import trace as trace
    from collectives.sharding import *  # noqa: F403
else:
    __all__ = sorted(_HOME_OF)

    def __getattr__(name: str) -> object:
        if name in ("layers", "sync", "testing"):
            return _importlib.import_module(f"{__name__}.{name}")
        if name not in _HOME_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = _importlib.import_module(f"{__name__}.{_HOME_OF[name]}")
        globals()[name] = value = getattr(home, name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "layers", "sync", "testing"]
