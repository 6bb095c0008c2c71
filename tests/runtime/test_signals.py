"""An exception from a signal handler reaches the caller, and later calls are right."""

import contextlib
import itertools
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import array_api_strict as xp
import numpy as np
import pytest
import torch

import collectives
from collectives import CollectiveError, Mesh, dispatch, distribute, hookimpl
from collectives.plugins.registry import Registry
from collectives.runtime import replay
from collectives.runtime.cache import BoundedCache
from tests.plugins.boxes import Box, BoxBackend, Offer
from tests.support.interrupts import handling, interrupt_at, signal_at
from tests.support.scripts import run_python
from tests.support.soak import always

KINDS = [KeyboardInterrupt, SystemExit, KeyError, RuntimeError, TimeoutError, TypeError]
POOL = ("collectives.engines.host.pool",)
LARGE = 40_000  # float32s, which the pool lends

in_python = collectives.Dispatcher()  # a replay has few points to be interrupted at
in_python._call = partial(in_python._planner.call, None)


def outcomes(kind, make_work, more_than=3, **where):
    """Interrupts new work at each of its points in turn."""
    for point in itertools.count():
        if (outcome := interrupt_at(point, kind, make_work(), **where)) is None:
            assert point > more_than
            return
        yield outcome


def doubled(length, start=0):
    x = np.arange(start, start + length, dtype=np.float32)
    return in_python.all_reduce([x, x])


def assert_doubled(results, length, start=0):
    for result in results:
        np.testing.assert_array_equal(result, 2 * np.arange(start, start + length))


@pytest.fixture
def small_pool():
    before = collectives.pool.limit
    collectives.pool.release()
    collectives.pool.limit = 4 * 4 * LARGE
    yield collectives.pool
    collectives.pool.limit = before


@pytest.mark.parametrize("change", ["call", "limit", "release"])
def test_the_pool_survives(small_pool, change):
    def make_work():
        small_pool.limit = 4 * 4 * LARGE
        for length in LARGE + 1, LARGE + 2:
            assert_doubled(doubled(length), length)
        assert 4 * LARGE < small_pool.size <= small_pool.limit
        if change == "limit":
            return partial(setattr, small_pool, "limit", 1)
        return lambda: (
            change == "release" and small_pool.release(),
            doubled(LARGE),
            doubled(LARGE),
        )

    assert set(outcomes(KeyboardInterrupt, make_work, within=POOL)) == {"raised"}


def test_a_handler_that_makes_a_call_gets_memory_of_its_own(small_pool):
    inner, outer = [], []
    with handling(lambda *_: inner.extend(doubled(LARGE, start=7))):
        for point in itertools.count():
            inner.clear(), outer.clear(), doubled(LARGE)
            if not signal_at(point, lambda: outer.extend(doubled(LARGE)), POOL):
                break
            assert_doubled(inner, LARGE, start=7)
            assert_doubled(outer, LARGE)
    assert point > 3


def test_a_cache_survives():
    cache, keys = BoundedCache(entries=3, weight=6), itertools.count()

    def make_work():
        put = [next(keys) for _ in range(5)]
        for key in put:
            cache.put(key, str(key), weight=2)
        assert [key for key in range(put[-1] + 1) if cache.get(key)] == put[-3:]
        return partial(cache.put, next(keys), "heavy", weight=4)

    assert set(outcomes(KeyError, make_work)) == {"raised"}


def empty_registry():
    registry = Registry()
    registry._discovered = True  # so that it reads no entry points
    return registry


@pytest.mark.parametrize("kind", KINDS)
def test_a_plugin_that_is_interrupted_as_it_wakes_loads_later(kind):
    class Dormant(Offer):
        @hookimpl
        def collectives_framework(self):
            return "a_framework_that_is_not_imported"

    wakes = []

    def make_work():
        assert not wakes or wakes[-1]().owner(Box([1])).name == "box"
        registry = empty_registry()
        registry.register(Dormant(BoxBackend()), None)
        wakes.append(partial(registry.wake, lambda plugin: True))
        return wakes[-1]

    assert set(outcomes(kind, make_work, within=("collectives.plugins.registry",))) == {"raised"}


@pytest.mark.parametrize("removing", [False, True])
def test_a_plugin_is_registered_whole_or_not_at_all(removing):
    registry = empty_registry()

    def make_work():
        assert len(registry.plugins()) == ("box" in registry.catalog.backends)
        if registry.plugins():
            registry.unregister("boxes")
        register = partial(registry.register, Offer(BoxBackend()), "boxes")
        if not removing:
            return register
        register()
        return partial(registry.unregister, "boxes")

    within = ("collectives.plugins.registry", "collectives.plugins.catalog")
    assert set(outcomes(RuntimeError, make_work, within=within)) == {"raised"}


def _once(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise TimeoutError


def _tidy(number, frame):
    del number, frame
    raise TimeoutError


def _any_arguments(kind, *_):
    raise kind


@pytest.mark.parametrize("handler", [_once, _tidy, partial(_any_arguments, TimeoutError)])
def test_any_handler_is_told_from_a_plugins_own_failure(handler):
    class Slow:
        @hookimpl
        def collectives_backends(self):
            signal.raise_signal(signal.SIGUSR1)

    with handling(handler), pytest.raises(TimeoutError):
        collectives.register(Slow())


def list_call(make, ops=in_python):
    members = [make([1.0, 2.0]), make([10.0, 20.0])]

    def make_work():
        total = ops.all_reduce(members)[1]
        assert np.from_dlpack(total["w"] if isinstance(total, dict) else total).tolist() == [11, 22]
        return partial(ops.all_reduce, members)

    return make_work


def mesh_call():
    x = distribute(np.arange(4).reshape(2, 2), Mesh(2, ["numpy"] * 2), "S[0]")

    def make_work():
        assert [shard.tolist() for shard in x.redistribute("S[1]").shards] == [
            [[0], [2]],
            [[1], [3]],
        ]
        return partial(x.redistribute, "S[1]")

    return make_work


CALLS = {
    "numpy": lambda: list_call(np.array),
    "torch": lambda: list_call(torch.tensor),
    "tree": lambda: list_call(lambda values: {"w": np.array(values)}),
    "array_api": lambda: list_call(xp.asarray),
    "mesh": mesh_call,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CALLS)
def test_a_call_in_one_process_loses_no_interrupt(name, kind):
    assert set(outcomes(kind, CALLS[name]())) == {"raised"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", [np.array, torch.tensor, xp.asarray])
def test_nor_does_a_replay(make, kind):
    assert set(outcomes(kind, list_call(make, dispatch), more_than=2)) == {"raised"}


def _message(world, x, receiver):
    if world.rank == receiver:
        return world.recv(1 - receiver, out=x)
    return world.send(x, receiver)


ON_RANKS = {
    "all_reduce": lambda world, x, _: world.all_reduce(x, out=x),
    "async": lambda world, x, _: world.all_reduce({"w": x}, async_op=True).result(10),
    "send": lambda world, x, _: _message(world, x, receiver=1),
    "recv": lambda world, x, _: _message(world, x, receiver=0),
    "redistribute": lambda world, _, sharded: sharded.redistribute("R"),
}


@pytest.mark.parametrize(
    ("name", "kind", "replaying"),
    always(
        [(name, RuntimeError, True) for name in ON_RANKS]
        + [(name, RuntimeError, False) for name in ("all_reduce", "recv")],
        itertools.product(ON_RANKS, [RuntimeError, KeyboardInterrupt], [False, True]),
    ),
)
def test_a_call_on_ranks_loses_no_interrupt(name, kind, replaying, tmp_path, monkeypatch):
    """Rank 0 is the main thread, since only that runs handlers."""
    if not replaying:
        monkeypatch.setattr(replay, "native", None)

    def take_part(rank, attempt):
        """In a new group each time, since an interrupt may end it."""
        with collectives.connect(tmp_path / "meeting", rank, 2, timeout=10) as world:
            for point in itertools.count():
                outcome = "not reached"
                with contextlib.suppress(Leave), world.new_group([0, 1]) as group:
                    x = np.array([1.0, 2.0]) + rank
                    sharded = distribute(x, Mesh(2, group=group), "S[0]")
                    (call := partial(ON_RANKS[name], group, x, sharded))()
                    world.barrier()
                    outcome = attempt(point, call)
                    raise Leave
                if world.broadcast(outcome != "raised"):
                    break
        return point, outcome

    def as_peer(point, call):
        with contextlib.suppress(CollectiveError):
            call()

    with ThreadPoolExecutor(1) as threads:
        peer = threads.submit(take_part, 1, as_peer)
        point, outcome = take_part(0, lambda point, call: interrupt_at(point, kind, call))
        peer.result(20)
    assert outcome is None, f"{outcome} at point {point}"
    assert point > (2 if replaying else 10)


class Leave(Exception):
    """Leaves a group without waiting for its calls."""


def test_a_group_closes_after_a_non_blocking_call_was_interrupted(tmp_path):
    run_python(
        f"""
        import faulthandler, itertools, collectives
        from tests.support.interrupts import interrupt_at

        for point in itertools.count():
            world = collectives.connect(f"{tmp_path}/{{point}}", 0, 1)
            world.barrier(async_op=True).result()
            outcome = interrupt_at(point, KeyboardInterrupt, lambda: world.barrier(async_op=True))
            faulthandler.dump_traceback_later(3, exit=True)
            world.close()
            faulthandler.cancel_dump_traceback_later()
            if outcome is None:
                break
        """,
        PYTHONPATH=str(Path(__file__).parents[2]),
    )
