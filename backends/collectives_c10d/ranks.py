"""Sets `torch.distributed` up inside a rank of `launch`, even one that is a thread."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Iterator
from datetime import timedelta
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from collectives import Group, UnsupportedError
from collectives_c10d import NAME, register

_TABLES = "pg_map pg_names pg_group_ranks pg_backend_config tags_to_pg pg_to_tag pg_coalesce_state"
_worlds: WeakKeyDictionary[threading.Thread, SimpleNamespace] = WeakKeyDictionary()
_serials = itertools.count(1)


@contextlib.contextmanager
def torch_distributed(world: Group, store_path: str) -> Iterator[None]:
    """Within the block, torch's default process group is `world`. All ranks pass one path."""
    register()
    in_thread = world.transport in ("threads", "simulated")
    with _world_of_its_own(world) if in_thread else contextlib.nullcontext():
        dist.init_process_group(
            NAME,
            timeout=timedelta(seconds=world.timeout or 0),
            world_size=world.size,
            rank=world.rank,
            store=dist.FileStore(store_path, -1),  # type: ignore[attr-defined]
            pg_options=world,
        )
        yield
        if dist.is_initialized():
            dist.destroy_process_group()


@contextlib.contextmanager
def _world_of_its_own(group: Group) -> Iterator[None]:
    own = _own_world()
    if own is None or own.group is not group:  # else it is the one that the group's threads have
        own = _worlds[threading.current_thread()] = SimpleNamespace(group=group)
    vars(own).update({name: {} for name in _TABLES.split()})
    vars(own).update(default_pg=None, group_count=0, comms=[], serial=next(_serials))
    # A GPU's backward work would otherwise run on one thread for all ranks.
    with _patches, torch.autograd.set_multithreading_enabled(False):
        yield


def _own_world() -> SimpleNamespace | None:
    return _worlds.get(threading.current_thread())


class _WorldByThread:
    """Takes the place of torch's one table of process groups. Other threads still see that."""

    def __init__(self, usual: object) -> None:
        vars(self)["_usual"] = usual

    def __getattr__(self, name: str) -> Any:
        return getattr(_own_world() or self._usual, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_own_world() or self._usual, name, value)


def _set_mesh_owner(mesh: DeviceMesh, thread: int | None) -> None:
    """DTensor caches what a rank must do by its mesh, so the ranks' meshes must compare unequal."""
    own = _own_world()
    vars(mesh)["_thread_id"] = own.serial if own else thread


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    def start(thread: threading.Thread) -> None:
        """A thread that a rank starts, as for a checkpoint, must not think that it is alone."""
        if own := _own_world():
            _worlds[thread] = own
        usual_start(thread)

    def new_group(
        size: int, rank: int, ranks: object, backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        own = _own_world()
        if own and own.group.transport == "simulated" and backend != NAME:
            raise UnsupportedError(
                f"a group on '{backend}' would wait outside the library, while no other rank runs. "
                "Name no backend, or use the transport 'threads'."
            )
        return usual_new_group(size, rank, ranks, backend, *args, **kwargs)

    usual_start, usual_new_group = (
        threading.Thread.start,
        distributed_c10d._new_process_group_helper,
    )
    isolate = torch._C._distributed_c10d._set_thread_isolation_mode  # type: ignore[attr-defined]
    owner = property(lambda mesh: vars(mesh).get("_thread_id"), _set_mesh_owner)
    with (
        patch.object(distributed_c10d, "_world", _WorldByThread(distributed_c10d._world)),
        patch.object(distributed_c10d, "_new_process_group_helper", new_group),
        patch.object(DeviceMesh, "_thread_id", owner, create=True),
        patch.object(threading.Thread, "start", start),
        patch.object(sys, "excepthook", sys.excepthook),  # which each `init_process_group` wraps
    ):
        isolate(True)
        try:
            yield
        finally:
            isolate(False)


class _Patches:
    """Keeps torch's globals patched while any rank of this process needs that."""

    def __init__(self) -> None:
        self._lock, self._users, self._stack = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stack.enter_context(_patched())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


_patches = _Patches()
