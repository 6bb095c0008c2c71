"""Advice on starting ranks and making meshes works when it is followed to the letter."""

import os
import socket
import threading
from functools import partial

import jax
import numpy as np
import pytest
import torch

import collectives
from collectives import Mesh, ShardSpec, dispatch, distribute, from_shards, to_device
from collectives.groups.handshake import frames
from collectives.layers import all_reduce_rms_norm
from collectives.sharding import constant
from tests.advice.following import follow, message_of, table
from tests.advice.test_ranks import SUM, mesh, own
from tests.groups.ranks import DEADLINE
from tests.network.conftest import address, parent, port, processes  # noqa: F401

X = np.float32([1, 2])


def on_two(**options):
    return Mesh(2, **options)


def moved(shards):
    spec = partial(ShardSpec, [2], "float32", on_two(devices=["numpy"] * 2))
    return collectives.plan_redistribute(spec("P"), spec("R"))(shards)


def zero_of(dtype):
    return constant(1, ShardSpec([], dtype, on_two(devices=["numpy"] * 2), "P"))


def across_frameworks(x):
    return distribute(x, Mesh(1, ["jax:cpu:0"]), "R").redistribute("R", Mesh(1, ["numpy"])).full()


def normed(scale):
    return all_reduce_rms_norm([np.ones((1, 2), "f4")], [np.ones((1, 2), "f4")], [scale], eps=0)


@table(
    (
        lambda: dispatch.all_reduce([X, {"w": X}]),
        "tensors for both, or trees with the same keys",
        lambda: [dispatch.all_reduce([X, X])[0], dispatch.all_reduce([{"w": X}] * 2)[0]],
        [[2, 4], {"w": [2, 4]}],
    ),
    (
        lambda: dispatch.all_reduce([X], dtype=np.longdouble),
        r"Use bool, .* (float64),",
        lambda dtype: dispatch.all_reduce([X], dtype=dtype),
        [[1, 2]],
    ),
    (
        lambda: to_device(X, "cpu"),
        r"with a framework: '([\w:]+)'.* '([\w:]+)', or use '(\w+)'",
        lambda *devices: [to_device(X, device) for device in devices],
        [[1, 2]] * 3,
    ),
    (
        lambda: dispatch.broadcast(X, []),
        "Name at least one",
        lambda: dispatch.broadcast(X, ["numpy"]),
        [[1, 2]],
    ),
    (
        lambda: distribute(X, on_two(), "S[0]"),
        "Give it devices=",
        lambda: distribute(X, on_two(devices=["numpy"] * 2), "S[0]"),
        [1, 2],
    ),
    (lambda: moved([X, None]), "Pass their shards", lambda: moved([X, X]), [2, 4]),
    (lambda: zero_of("float8_e8m0fnu"), "Cast it", lambda: zero_of("float32"), 1),
    (
        lambda: jax.jit(across_frameworks)(X),
        "outside the transformation",
        lambda: across_frameworks(jax.jit(abs)(X)),
        [1, 2],
    ),
    (
        lambda: normed(X[:1]),
        r"Make the scale (\w+)\[(\d)\]",
        lambda dtype, length: np.unique(normed(np.ones(int(length), dtype))),
        [1, 2],
    ),
)
def test_in_one_process(row):
    follow(*row)


def outside(world, **known):
    return from_shards([] if world.rank else [X], mesh(world, [0]), "R", **known).spec.shape


def partial_max(world, ranks, x):
    over = mesh(world, ranks)
    return from_shards([x] * len(over.positions), over, "P[max]").redistribute("R").full()


def written(world, x, passed):
    """Both ranks write before the call can end, since a callback holds rank 0's queue."""
    gate, both_wrote = world.recv(1 - world.rank, async_op=True), threading.Event()
    if world.rank:
        gate.result()
    ahead = world.barrier(async_op=True)
    if not world.rank:
        ahead.add_done_callback(lambda _: both_wrote.wait(DEADLINE))
    future = world.all_reduce(passed, async_op=True)
    x += 1
    world.send(0, 1 - world.rank, async_op=True).result()
    gate.result()
    both_wrote.set()
    ahead.result()
    return future.result()


GRADIENT = torch.tensor([1.0, 2.0], requires_grad=True)


@table(
    (
        lambda w: w.new_group([0, 0]),
        "Name at least one, and none twice",
        lambda w: w.new_group([1, 0]).all_reduce(own(w)),
        SUM,
    ),
    (
        lambda w: distribute(X, on_two(ranks=[0, 1]), "S[0]"),
        "Give it group=",
        lambda w: distribute(X, on_two(ranks=[0, 1], group=w), "S[0]"),
        [1, 2],
    ),
    (
        lambda w: partial_max(w, [0, 0, 1], GRADIENT),
        "Detach it, or give each rank one position",
        lambda w: [partial_max(w, [0, 0, 1], GRADIENT.detach()), partial_max(w, [0, 1], GRADIENT)],
        [[1, 2]] * 2,
    ),
    (
        lambda w: written(w, x := torch.ones(1), x),
        "or pass a clone",
        lambda w: written(w, x := torch.ones(1), x.clone()),
        [2],
    ),
    (
        lambda w: w.all_reduce([2**800] * 100),
        "or make several calls",
        lambda w: [w.all_reduce([2**800] * 10) for _ in range(10)],
        [[2**801] * 10] * 10,
    ),
    (
        lambda w: w.all_reduce([0.5] * 2000),
        "Put the numbers in an array",
        lambda w: w.all_reduce(np.array([0.5] * 2000)),
        [1] * 2000,
    ),
)
def test_on_ranks(row, monkeypatch):
    wrong, advice, right, expected = row
    monkeypatch.setattr(frames, "MOST_TEXT", 5000)

    def run(world):
        follow(partial(wrong, world), advice, partial(right, world), expected)

    collectives.launch(run, 2, timeout=DEADLINE)


def test_a_rank_outside_a_mesh_is_told_the_shape():
    def run(world):
        if world.rank:
            assert "Pass shape= and dtype=" in message_of(lambda: outside(world))
        else:
            outside(world)
        return outside(world, shape=X.shape, dtype=X.dtype)

    assert collectives.launch(run, 2, timeout=DEADLINE) == [(2,)] * 2


def test_what_cannot_be_sent_to_a_process_is_made_there():
    lock = threading.Lock()
    follow(
        lambda: collectives.launch(lambda world: lock.locked(), 1, "shm"),
        "Make such objects inside it",
        lambda: collectives.launch(lambda world: threading.Lock().locked(), 1, "shm"),
        [False],
    )


def joined(*args, **options):
    with collectives.connect(*args, **{"timeout": DEADLINE} | options) as world:
        return world.all_reduce(1)


def test_meeting_at_a_path(processes, tmp_path):  # noqa: F811
    def run(rank):
        meet = partial(joined, rank=rank, size=2)
        if rank == 0:
            assert "a folder that exists" in message_of(lambda: meet(tmp_path / "no" / "such"))
        assert meet(tmp_path / "such") == 2
        collectives.transports.shm.unavailable = lambda: "it needs Linux"
        wrong, right = (partial(meet, tmp_path / "other", transport=t) for t in ("shm", "gloo"))
        follow(wrong, "Try 'threads' or 'gloo'", right, 2)

    processes(2).run(run)


def test_meeting_at_a_host(processes, port):  # noqa: F811
    def run(rank):
        def meet(host="127.0.0.1", port=port, transport="auto"):
            return joined(f"{host}:{port}", rank, 2, transport=transport)

        follow(partial(meet, "0.0.0.0"), r"or ([\d.]+) if all are on one machine", meet, 2)
        follow(partial(meet, transport=["auto", "gloo"][rank]), "same on every rank", meet, 2)
        collectives.transports.shm.unavailable = lambda: "it needs Linux"
        follow(partial(meet, transport="shm"), r"Try '(\w+)'", lambda t: meet(transport=t), 2)

    processes(2).run(run)


def test_a_port_that_is_taken(processes, port):  # noqa: F811
    def from_variables(rank, port):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
        os.environ.update(MASTER_PORT=str(port))
        with collectives.init(timeout=DEADLINE) as world:
            return world.all_reduce(1)

    def run(rank):
        with socket.create_server(("127.0.0.1", 0)) as taken:
            if rank == 0:
                _, used = taken.getsockname()
                assert "Name a free port" in message_of(lambda: joined(f"127.0.0.1:{used}", 0, 2))
                assert "MASTER_PORT to a free port" in message_of(lambda: from_variables(0, used))
        return joined(f"127.0.0.1:{port}", rank, 2), from_variables(rank, port)

    assert processes(2).run(run) == [(2, 2)] * 2


@pytest.mark.parametrize("backend", ["gloo", "fake"])
def test_a_process_group_is_wrapped_for_a_mesh(processes, tmp_path, backend):  # noqa: F811
    def run(rank):
        import torch.distributed as dist

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group(backend, f"file://{tmp_path}/store", rank=rank, world_size=2)
        if backend == "fake":
            alone = partial(collectives.launch, lambda world: world.all_reduce(1), 1)
            return follow(collectives.init, r"collectives.launch\(fn, 1\)", alone, [1])
        return follow(
            lambda: on_two(group=dist.group.WORLD),
            "Use collectives.wrap",
            lambda: distribute(X, on_two(group=collectives.wrap(dist.group.WORLD)), "S[0]"),
            [1, 2],
        )

    processes(2).run(run)
