"""Small calls of a known kind run in C++, at any shapes, with the bits and errors of Python."""

import itertools
import random
import sys
import threading
import time
import weakref
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch

import collectives
from collectives import ArgumentError, Dispatcher, MismatchError, UnsupportedError
from collectives.runtime import replay
from collectives.testing import oracle
from tests.groups.ranks import DEADLINE, LARGE, Ranks, assert_same, assert_usable, error_of, values
from tests.groups.test_random_calls import FOLDS, MOVES, cut, draw_options, expected_of
from tests.support.soak import always

pytestmark = pytest.mark.skipif(replay.native is None, reason="the replay is off")

DTYPES = ("float32", "bfloat16", "int8", "int64", "complex64")
DEVICES = ("numpy", "torch:cpu", "jax:cpu:1")


@pytest.fixture(scope="module", params=["threads", "shm"])
def started(request):
    with Ranks(request.param) as ranks:
        yield ranks


@contextmanager
def replayed(expected=True):
    """Every call that Python makes has an Invocation."""
    described = []
    sys.setprofile(
        lambda frame, *_: described.append(frame.f_code.co_qualname == "Invocation.__init__")
    )
    try:
        yield
    finally:
        sys.setprofile(None)
    assert any(described) != expected


def shapes_of_one_kind(seed, size):
    """A call's name, dtype and options, then its options and members at several shapes."""
    chance = random.Random(seed)
    name, dtype, dims = chance.choice(FOLDS + MOVES), chance.choice(DTYPES), chance.choice([2, 3])
    options = draw_options(chance, name, size, 1)
    if dtype == "complex64" and options.get("op") == "max":
        options["op"] = "sum"
    for _ in range(5):
        shape, xs = [chance.choice([0, 1, 1, 2, 5, 9]) for _ in range(dims)], []
        for _ in range(size):
            if "gather" in name and not options["stack"]:
                shape[options["dim"]] = chance.randrange(5)
            elif name == "all_to_all" and "sizes" in options:
                shape[0] = chance.randrange(7)
            xs.append(values(chance.getrandbits(32), tuple(shape), dtype))
        if "sizes" in options:
            rows = [cut(chance, len(x), size) for x in xs]
            options["sizes"] = rows if name == "all_to_all" else rows[0]
        yield name, dict(options), xs


def device_for(chance, xs):
    return chance.choice(DEVICES[:2] if xs[0].dtype == "int64" else DEVICES)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_every_operation_on_lists_at_new_shapes(size):
    for seed in range(150):
        dispatch, chance = Dispatcher(["host"]), random.Random(seed)
        for turn, (name, options, xs) in enumerate(shapes_of_one_kind(seed, size)):
            if turn == 0:
                devices = [device_for(chance, xs) for _ in xs]
                into = chance.random() < 0.4 and DEVICES[2] not in devices and "wrap" not in options
            expected = [expected_of(name, xs, options, member) for member in range(size)]
            given = [list(map(collectives.to_device, xs, devices))]
            if name in ("broadcast", "scatter"):
                given = [given[0][options.pop("root")], devices]
            root, out = options.get("root"), None
            if into:
                out = [
                    x is None or collectives.empty(x.shape, x.dtype, to)
                    for x, to in zip(expected, devices)
                ]
                out = out if root is None else out[root]
            gaps = [x is None for x in expected]
            with (
                nullcontext()
                if all(gaps) or (any(gaps) and DEVICES[2] in devices)
                else replayed(turn > 0)
            ):
                result = getattr(dispatch, name)(*given, **options, out=out)
            assert out is None or result is out
            results = dict(enumerate(result)) if root is None else {root: result}
            for member, each in results.items():
                assert_same(each, expected[member], devices[member])


def calls_at_new_shapes(world, seeds, mixing):
    rank = world.rank
    for seed in seeds:
        own = random.Random(f"{seed} on {rank}")
        for turn, (name, options, xs) in enumerate(shapes_of_one_kind(seed, world.size)):
            if turn == 0:
                device = device_for(own, xs)
                into = own.random() < 0.4 and device != DEVICES[2]
            expected, out = expected_of(name, xs, options, rank), None
            if into and expected is not None:
                out = collectives.empty(expected.shape, expected.dtype, device)
            if "sizes" in options and name != "reduce_scatter":
                mine = options["sizes"][rank] if name == "all_to_all" else options["sizes"]
                options["sizes"] = mine if options.get("root", rank) == rank else None
            x, call = collectives.to_device(xs[rank], device), getattr(world, name)
            for _ in range(1 + 2 * mixing):  # a repeat lets Python guess, while a peer moves on
                in_python, blocking = own.random() < 0.4, own.random() < 0.8 or not mixing
                way = collectives.trace() if in_python else nullcontext()
                with way if mixing else replayed() if turn else nullcontext():
                    result = call(x, **options, out=out, async_op=not blocking)
                result = result if blocking else result.result(DEADLINE)
                assert out is None or result is out
                assert_same(result, expected, device)


@pytest.mark.parametrize(
    ("size", "mixing"), always([(2, False), (3, True)], itertools.product([2, 3], [False, True]))
)
def test_every_operation_on_ranks_at_new_shapes(started, size, mixing):
    started(size).run(lambda world: calls_at_new_shapes(world, range(60), mixing))


def test_a_rank_with_no_replay_keeps_step_when_only_its_peer_has_new_shapes(started):
    def check(world):
        for length in (2, 3, 0, 3, LARGE, LARGE, 4, LARGE, 4):
            xs = [values(0, 5), values(1, length)]
            with collectives.trace() if world.is_main else nullcontext():
                result, sizes = world.all_gather(xs[world.rank], return_sizes=True)
            assert_same(result, np.concatenate(xs))
            assert sizes == [5, length]
            assert_same(world.broadcast(xs[1] if world.rank else None, root=1), xs[1])

    started(2).run(check)


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


def read_only(x):
    x.flags.writeable = False
    return x


FAULTS = {
    "a shape": ("all_reduce", {"x": ones(3, 2)}, MismatchError, "has shape"),
    "another dim": ("all_gather", {"x": ones(2, 3)}, MismatchError, "except along dim 0"),
    "a dtype": ("all_reduce", {"x": ones(2, 2, dtype="i4")}, MismatchError, "is int32"),
    "an op": ("all_reduce", {"op": "max"}, MismatchError, "op=max"),
    "a bool as a root": ("reduce", {"root": False}, UnsupportedError, "must be an integer"),
    "the shape of out": ("all_reduce", {"out": ones(2, 3)}, MismatchError, "its shape is"),
    "a read-only out": (
        "all_reduce",
        {"out": read_only(ones(2, 2))},
        UnsupportedError,
        "read-only",
    ),
    "a sum of sizes": ("all_to_all", {"sizes": [2, 1]}, ArgumentError, "adds up to 3"),
    "a negative size": ("all_to_all", {"sizes": [3, -1]}, ArgumentError, "negative"),
    "too many sizes": ("all_to_all", {"sizes": [1, 1, 0]}, ArgumentError, "3 entries"),
    "other sizes": ("reduce_scatter", {"sizes": [2, 0]}, MismatchError, "sizes="),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_one_rank_is_the_same_error_on_all_and_writes_nothing(started, fault):
    name, odd, kind, words = FAULTS[fault]

    def check(world):
        usual = {"x": ones(2, 2)} | ({"sizes": [1, 1]} if "sizes" in odd else {})
        usual |= {"root": 0} if "root" in odd else {}
        if name == "all_reduce":
            usual["out"] = ones(2, 2)
        call = getattr(world, name)
        call(**usual)
        with replayed():
            call(**usual)
        usual.get("out", ones()).fill(7)
        assert words in str(error_of(lambda: call(**usual | (odd if world.rank else {})), kind))
        assert np.all(usual.get("out", 7) == 7)
        assert_usable(world)

    started(2).run(check)


NUMBERS = [
    ("sum", [0.1, 0.2, 0.3]),
    ("sum", [1, 2.5, True]),
    ("sum", [-0.0, -0.0, -0.0]),
    ("sum", [np.inf, -np.inf, 1.0]),
    ("sum", [2**62, 2**62, 1]),
    ("sum", [1, 2, 2**70]),
    ("mean", [1, 2, 4]),
    ("mean", [2**53 + 1, 1, 1]),
    ("prod", [2**39, 2**39, 3]),
    ("min", [0.0, -0.0, 1.0]),
    ("max", [1.0, np.nan, 2.0]),
    ("xor", [5, 3, -1]),
    ("any", [False, True, False]),
    ("all", [False, True, False]),
]


def test_python_numbers_are_as_in_python(started):
    with collectives.trace():
        expected = [repr(collectives.dispatch.reduce(xs, op)) for op, xs in NUMBERS]

    def results(reduce):
        for op, xs in NUMBERS:
            reduce([type(x)(1) for x in xs], op)  # which records the kind
            yield repr(reduce(xs, op))

    assert list(results(Dispatcher().reduce)) == expected
    on_ranks = started(3).run(lambda w: list(results(lambda xs, op: w.all_reduce(xs[w.rank], op))))
    assert on_ranks == [expected] * 3


def test_numbers_with_no_tensor_beside_them_are_replayed(started):
    def check(world):
        rank = world.rank
        for turn in range(3):
            with replayed() if turn else nullcontext():
                loss = world.all_reduce(turn + rank + 0.5, "mean")
                stop = world.all_reduce(rank == turn, "any")
                metrics = world.all_reduce({"loss": 0.25 * turn, "seen": rank + turn})
                step = world.broadcast(turn if rank else None, root=1)
            assert repr((loss, stop, step)) == repr((turn + 1.0, turn < 2, turn))
            assert repr(metrics) == repr({"loss": 0.5 * turn, "seen": 2 * turn + 1})

    started(2).run(check)


def test_dicts_keep_their_order_and_ties_are_left_to_python(started):
    def check(world):
        for turn in range(3):
            tree = {"loss": turn + 0.5, "n": world.rank, "w": torch.ones(turn + 1)}
            with replayed() if turn else nullcontext():
                total = world.all_reduce(dict(reversed(tree.items())) if world.rank else tree)
            assert list(total) == list(tree)[:: -1 if world.rank else 1]
            assert (total["loss"], total["n"], total["w"].sum()) == (2 * turn + 1, 1, 2 * turn + 2)
        for turn in range(3):
            tree = {"a": (a := ones(2)), "b": a if turn == 2 else ones(2)}
            with replayed(turn == 1):
                assert world.all_reduce(tree, out=tree) is tree
            assert tree["a"].tolist() == tree["b"].tolist() == [2, 2]

    started(2).run(check)


def test_a_list_in_place_and_with_overlaps():
    dispatch, memory = Dispatcher(), np.arange(6.0)
    xs = [np.ones(3), np.ones(3)]
    dispatch.all_reduce(xs, out=xs)
    with replayed():
        assert dispatch.all_reduce(xs, out=xs)[1].tolist() == [4] * 3
    with replayed(False):
        dispatch.all_reduce([memory[:3], xs[1]], out=[memory[1:4], xs[1]])
    assert memory.tolist() == [0, 4, 5, 6, 4, 5]
    with pytest.raises(ArgumentError, match="share memory"):
        dispatch.all_reduce(xs, out=[memory[:3], memory[2:5]])


@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_a_leaf_outlives_its_place_in_the_dict_while_the_call_waits(make):
    dropped, alive = threading.Event(), []

    def step(world):
        def drop():
            leaf = weakref.ref(tree.pop("a"))
            alive.append(leaf() is not None)
            dropped.set()

        tree = {"a": make(50)}
        world.all_reduce(tree, out=tree)
        threading.Timer(0.5, drop).start() if world.is_main else dropped.wait(DEADLINE)
        with replayed():
            world.all_reduce(tree, out=tree)

    collectives.launch(step, 2, timeout=DEADLINE)
    assert alive == [True]


def test_stacking_past_the_most_dims_is_left_to_python_on_every_rank(started):
    def check(world):
        shape = (1,) * replay.native.MOST_DIMS
        for _ in range(3):
            out = np.empty((2, *shape)) if world.is_main else None
            with replayed(False):
                world.gather(np.full(shape, world.rank + 1.0), stack=True, out=out)
        return world.is_main and out.ravel().tolist()

    assert started(2).run(check) == [[1, 2], False]


def test_settings_that_change_during_a_non_blocking_call_hold_after_it():
    def check(world):
        x, kinds = np.ones(2) if world.is_main else None, []
        for name, value in ("device", "torch:cpu"), ("algorithm", "all_to_all_v"):
            time.sleep(0.3 * world.is_main)
            future = world.broadcast(x, async_op=True)
            time.sleep(0.1)
            setattr(world, name, value)
            future.result()
            kinds.append(type(world.broadcast(x)))
        return kinds

    assert collectives.launch(check, 2, "shm", DEADLINE) == [[np.ndarray] * 2, [torch.Tensor] * 2]


def test_an_engine_that_may_want_other_shapes_is_still_offered_them():
    class Picky(collectives.Engine):
        name, operations, reductions, backends = "picky", ["all_reduce"], ["sum"], ["numpy"]

        def prepare(self, call):
            wanted = call.leaf.sources[0].shape == (3,)
            return (lambda xs: [-x for x in xs]) if wanted else collectives.Declined("not 3")

    class Plugin:
        @collectives.hookimpl
        def collectives_engines(self):
            return [Picky()]

    dispatch, plugin = Dispatcher(), Plugin()
    dispatch.all_reduce([ones(3)])
    collectives.register(plugin)
    try:
        assert [dispatch.all_reduce([ones(n)])[0][0] for n in (3, 2, 2, 3)] == [-1, 1, 1, -1]
    finally:
        collectives.unregister(plugin)


def test_a_new_default_device_or_algorithm_holds_at_once(started):
    def check(world):
        x = ones(2) if world.is_main else None
        for device in ("numpy", "numpy", "torch:cpu", "torch:cpu", "numpy"):
            world.device = device
            value = world.broadcast(x), world.send(x, 1) if world.is_main else world.recv(0)
            assert world.is_main or {str(collectives.device_of(each)) for each in value} == {device}
        world.algorithm = "all_to_all_v"
        with replayed(False):
            world.broadcast(x)
        world.algorithm = "auto"

    started(2).run(check)


def test_messages_of_any_length_keep_their_order_and_tags():
    lengths = [3, 0, 400, 500, 5000, 16_383, 16_384, 40_000, 200_000, 7, 7]

    def check(world):
        for turn, length in enumerate(lengths * 2):
            x, own = values(turn, length), random.Random(f"{turn} on {world.rank}")
            with collectives.trace() if own.random() < 0.3 else nullcontext():
                if world.is_main:
                    world.send(x, 1, tag=1), world.send(-x, 1, tag=2), world.send(x + 1, 1, tag=1)
                    continue
                out = np.empty_like(x) if own.random() < 0.5 else None
                assert_same(world.recv(0, tag=2, out=out), -x)
                assert_same(world.recv(0, tag=1, out=out), x)
                assert_same(world.recv(0, tag=1), x + 1)
        for turn in range(3):
            x = values(turn, 5000 + turn)
            if world.is_main:
                with replayed() if turn else nullcontext():
                    world.send(x, 1)
            world.barrier()
            if world.rank:
                error_of(lambda: world.recv(0, out=np.empty(3, "f4")), MismatchError)
            world.send(x, 1) if world.is_main else assert_same(world.recv(0), x)
            world.barrier()
            if world.rank:
                with replayed():
                    result = world.recv(0)
                assert_same(result, x)

    collectives.launch(check, 2, "shm", DEADLINE)


def test_the_oracle_agrees_on_a_ragged_all_to_all_of_many_ranks():
    def check(world):
        for seed in range(3):
            chance = random.Random(seed)
            sizes = [[chance.randrange(3) for _ in range(20)] for _ in range(20)]
            xs = [values(rank, sum(row)) for rank, row in enumerate(sizes)]
            with replayed(seed > 0):
                result = world.all_to_all(xs[world.rank], sizes=np.array(sizes[world.rank]))
            assert_same(result, oracle.all_to_all(xs, sizes=sizes)[world.rank])

    collectives.launch(check, 20, timeout=DEADLINE)
