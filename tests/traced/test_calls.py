"""A group's calls under `jit`: values, order, errors, and ranks that are threads."""

import os
import signal
import time
import warnings
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import collectives
from collectives import MismatchError, PeerError, UnsupportedError
from tests.groups.hangs import site
from tests.groups.ranks import DEADLINE, LARGE, Ranks, assert_same, assert_usable, error_of, values
from tests.network.conftest import on_gloo, parent, processes  # noqa: F401
from tests.network.processes import state
from tests.support.scripts import run_python
from tests.support.soak import always

IN_ONE_PROCESS = pytest.mark.parametrize("transport", ["threads", "simulated"])


@pytest.fixture(
    scope="module", params=always(["simulated", "shm"], ["threads", "simulated", "shm"])
)
def ranks(request):
    with Ranks(request.param) as started:
        yield lambda check: started(3).run(check)


def every_call(world, x):
    return [
        world.all_reduce(x, "max"),
        world.all_reduce({"x": x, "rows": [x[0], x[:0]]}, "mean", weight=world.rank),
        world.all_reduce(x, dtype="float32", deterministic=True, async_op=True).result(),
        world.reduce(x, root=1),
        world.reduce_scatter(x, -1),
        world.reduce_scatter(x, sizes=[0, 1, 3]),
        world.all_gather(x, 1),
        world.all_gather(x, stack=True),
        world.gather(x, root=2),
        world.all_to_all(x, 0, 1),
        world.broadcast(x, 1),
        world.scatter(x, root=2),
        world.shift(x, 2),
        world.shift(x, wrap=False),
        world.shift([x], -1, wrap=False, fill=7),
        world.barrier(),
    ]


def assert_same_trees(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected))):
        assert_same(ours, np.asarray(theirs))


@pytest.mark.parametrize("dtype", always(["bfloat16"], ["bfloat16", "int32"]))
def test_every_collective_gives_its_eager_bits(ranks, dtype):
    def check(world):
        xs = [values(world.rank + 5 * k, (4, 5), dtype) for k in range(2)]
        expected, calls = [every_call(world, x) for x in xs], partial(every_call, world)
        jitted = jax.jit(calls)
        assert_same_trees([jitted(x) for x in xs], expected)
        batch = jax.tree.map(lambda *each: np.stack(each), *expected)
        assert_same_trees(jax.jit(jax.vmap(calls, 2))(np.stack(xs, 2)), batch)
        assert_same_trees(jax.vmap(calls)(np.stack(xs)), batch)
        assert_same_trees(jax.lax.map(calls, np.stack(xs)), batch)

    ranks(check)


def test_traced_and_eager_ranks_share_a_large_call(ranks):
    def check(world):
        xs = [values(rank, LARGE) for rank in range(3)]
        call = world.all_reduce if world.rank == 1 else jax.jit(world.all_reduce)
        assert_same(call(xs[world.rank]), xs[0] + xs[1] + xs[2])

    ranks(check)


def test_on_gloo_and_on_a_rank_with_several_devices(on_gloo):  # noqa: F811
    def check(rank):
        import jax

        mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "x")
        x = np.arange(4, dtype="f4") + rank
        spread = jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))
        gradient = jax.jit(jax.grad(lambda x: (state.world.all_reduce(x) ** 2).sum()))
        inside = jax.shard_map(
            state.world.all_reduce,
            mesh=mesh,
            in_specs=jax.P("x"),
            out_specs=jax.P("x"),
            check_vma=False,
        )
        assert "axis_group" in str(error_of(lambda: jax.jit(inside)(spread), UnsupportedError))
        bad = jax.jit(lambda x: state.world.all_reduce(x[: 2 + rank]).sum() * x)
        error_of(lambda: bad(spread), MismatchError)
        return gradient(x).tolist(), gradient(spread).tolist()

    assert on_gloo(2).run(check) == [([4, 12, 20, 28],) * 2] * 2


def test_messages_in_loops_and_batches(ranks):
    def check(world):
        def relay(carry):
            turn, x = carry
            if world.rank:
                x, source = world.recv(None, 4, out={"x": x}, return_source=True)
                x = x["x"] + source
            if world.rank < 2:
                world.send({"x": x * 2}, world.rank + 1, 4)
            return turn + 1, world.broadcast(x, 2)

        def loop(x):
            return jax.lax.while_loop(lambda carry: carry[0] < 2, relay, (0, x))[1]

        return jax.jit(loop)(1).item(), jax.jit(jax.vmap(loop))(jnp.arange(2)).tolist()

    assert ranks(check) == [(21, [5, 21])] * 3


def test_a_shape_that_is_not_known_needs_out(ranks):
    def check(world):
        x, rank, like = (
            jnp.arange(world.rank + 1),
            world.rank,
            partial(jax.ShapeDtypeStruct, dtype="i4"),
        )
        message = str(error_of(lambda: jax.jit(world.all_gather)(x), MismatchError))
        assert "pass out=, as a jax.ShapeDtypeStruct" in message
        gathered, sizes = jax.jit(partial(world.all_gather, out=like((6,)), return_sizes=True))(x)
        assert (gathered.tolist(), sizes.tolist()) == ([0, 0, 1, 0, 1, 2], [1, 2, 3])
        route = partial(world.all_to_all, sizes=[1, 2, 3])
        assert "Pass out=" in str(error_of(lambda: jax.jit(route)(gathered), UnsupportedError))
        assert (
            jax.jit(partial(route, out=like((3 * rank + 3,))))(gathered).tolist() == x.tolist() * 3
        )
        out = None if rank == 2 else {"x": like((3,)), "n": 0}
        sent = jax.jit(
            lambda x: world.broadcast({"x": x, "n": 5} if rank == 2 else None, 2, out=out)
        )(x)
        assert (sent["x"].tolist(), sent["n"].item()) == ([0, 1, 2], 5)

    ranks(check)


def test_an_eager_call_does_not_overtake_a_jitted_one(ranks):
    def check(world):
        @jax.jit
        def late(matrix, x):
            return world.all_reduce(x + 0 * (matrix @ matrix @ matrix).max())

        for step in range(4):
            matrix = jnp.ones((600, 600) if world.rank == step % 3 else (2, 2))
            first = late(matrix @ matrix, jnp.float32(1))  # whose input is not ready yet
            second = world.all_reduce(np.float32(100), async_op=step % 2 == 1)
            assert (second.result() if step % 2 else second, first) == (300, 3)

    ranks(check)


def test_calls_whose_results_are_unused_run_in_order(ranks):
    def check(world):
        def step(x):
            world.all_reduce(x * 2)
            world.barrier()
            world.all_gather(x)

        with collectives.trace() as calls:
            jax.jit(step)(jnp.ones(2)) if world.rank else step(np.ones(2, "f4"))
        return [call.operation for call in calls]

    assert ranks(check) == [["all_reduce", "all_gather"]] * 3


def test_a_call_on_constants_runs_each_time_or_warns(ranks):
    def check(world):
        step = jax.jit(lambda: world.all_reduce({"n": 1, "x": np.float32(0.5)}))
        for number in range(3):
            result = (
                step() if world.is_main else world.all_reduce({"n": number, "x": np.float32(1)})
            )
            assert (result["n"], result["x"]) == (1 + 2 * number, 2.5)
        assert jax.grad(lambda x: x * int(world.all_reduce(1)))(1.0) == 3
        assert "holds it" in str(error_of(jax.jit(lambda: world.all_reduce(2**30)), MismatchError))

    ranks(check)


@pytest.mark.parametrize("x", [np.ones(1), torch.ones(1)], ids=["float64", "torch"])
def test_a_constant_that_jax_cannot_hold_runs_once_and_warns(x):
    with pytest.warns(RuntimeWarning, match="runs once now") as caught:
        collectives.launch(lambda w: jax.jit(lambda: w.all_reduce(x).item())(), 1)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda world: world.all_gather_object(world.rank), [[0, 1], [0, 1]]),
        (lambda world: world.gather_object(world.rank), [[0, 1], None]),
        (lambda world: world.scatter_object([5, 6]), [5, 6]),
        (lambda world: world.recv(0) if world.rank else world.send(None, 1), [None, None]),
    ],
    ids=["all_gather_object", "gather_object", "scatter_object", "send"],
)
def test_a_call_that_is_never_traced_warns_only_where_it_would_go_stale(call, expected):
    def found(transform):
        def work(world):
            results = []
            function = lambda x: results.append(call(world)) or x  # noqa: E731
            (transform(function) if world.is_main else function)(1.0)
            return results[0]

        return collectives.launch(work, 2, "threads", timeout=DEADLINE)

    with pytest.warns(RuntimeWarning, match="runs once now") as caught:
        assert found(jax.jit) == expected
    assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert found(jax.grad) == expected


def with_statics(world, x):
    """A tree in which they come before, between and after the numbers."""
    return {"a": jnp.tanh, "b": x, "c": int, "d": world.rank + 1, "e": [2 * x, np.dtype("i1")]}


@pytest.mark.parametrize(
    "call",
    [
        lambda world, tree: world.all_reduce(tree | {"run": f"{world.rank}"}, "mean"),
        lambda world, tree: world.all_reduce(tree | {"d": np.array(["text"])})["e"],
        lambda world, tree: world.reduce(tree, root=1),
        lambda world, tree: world.all_gather(tree | {"d": "text"}, return_sizes=True)[0],
        lambda world, tree: world.all_gather([len, tree["b"]], return_sizes=True)[1][0],
        lambda world, tree: world.broadcast(tree),
        lambda world, tree: world.shift(tree),
    ],
    ids=["mean", "strings", "reduce", "all_gather", "sizes", "broadcast", "shift"],
)
@pytest.mark.parametrize("jitting", [0, 1])
def test_static_leaves_stay_between_a_jitted_rank_and_an_eager_one(call, jitting):
    def work(world):
        function = lambda x: call(world, with_statics(world, x))  # noqa: E731
        mixed = eqx.filter_jit(function) if world.rank == jitting else function
        for step in range(2):
            x = jnp.arange(4.0) + world.rank + step
            found, expected = (jax.tree.flatten(each(x)) for each in (mixed, function))
            assert found[1] == expected[1]
            assert all(map(np.array_equal, found[0], expected[0]))

    collectives.launch(work, 2, "threads", timeout=DEADLINE)


@pytest.mark.parametrize("name", ["all_to_all", "scatter"])
def test_a_static_leaf_cannot_be_split_under_jit_either(name):
    def work(world):
        jax.jit(lambda x: getattr(world, name)([x, len])[0])(jnp.ones(2))

    with pytest.raises(UnsupportedError, match="cannot be split"):
        collectives.launch(work, 2, "threads", timeout=DEADLINE)


def test_a_jitted_receiver_keeps_the_static_leaves_of_its_out():
    def work(world):
        tree = with_statics(world, jnp.full(2, world.rank + 1.0))
        if world.is_main:
            return world.broadcast(tree)
        return eqx.filter_jit(lambda: world.broadcast(out=tree | {"a": jnp.sin}))()

    got = collectives.launch(work, 2, "threads", timeout=DEADLINE)[1]
    assert (got["a"], got["d"], got["e"][0].tolist()) == (jnp.sin, 1, [2, 2])


def test_results_keep_their_weak_type(ranks):
    def check(world):
        weak, strong = jax.jit(lambda x, y: (world.all_reduce(x), world.all_reduce(y)))(
            1.0, jnp.ones(())
        )
        assert (weak.weak_type, strong.weak_type) == (True, False)

    ranks(check)


def test_a_mismatch_is_raised_by_the_jitted_function_and_the_group_goes_on(ranks):
    def check(world):
        step = jax.jit(lambda x: world.all_reduce(world.all_reduce(x @ x)))
        for _ in range(2):
            bad = jnp.ones((300 + world.rank,) * 2)
            assert "all_reduce: rank 1" in str(error_of(lambda: step(bad @ bad), MismatchError))  # noqa: B023
            assert step(jnp.ones((1, 1))) == 9
        jax.effects_barrier()
        assert_usable(world)

    ranks(check)


def test_a_nan_is_reported_without_making_the_calls_again(ranks):
    def check(world):
        step = jax.jit(lambda x: jnp.log(world.all_reduce(x) * (world.rank - 0.5)))
        with jax.debug_nans(True):
            step(1.0) if world.rank else error_of(lambda: step(1.0), FloatingPointError)
        assert world.all_reduce(np.float32(10)) == 30

    ranks(check)


def test_threads_refuse_a_program_over_several_devices():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "x")
    spread = jax.device_put(np.ones(2, "f4"), jax.NamedSharding(mesh, jax.P("x")))
    with pytest.raises(UnsupportedError, match="Use one device"):
        collectives.launch(lambda world: jax.jit(world.all_reduce)(spread), 2)


def test_a_dead_rank_is_an_error(tmp_path):
    def check(world):
        step = jax.jit(world.all_reduce)
        step(1.0)
        if world.rank:
            os.kill(os.getpid(), signal.SIGKILL)
        (tmp_path / "heard").write_text(str(error_of(lambda: step(1.0), PeerError)))

    with pytest.raises(PeerError, match="killed"):
        collectives.launch(check, 2, "shm", DEADLINE)
    assert "rank 1 died" in (tmp_path / "heard").read_text()


def stuck(world, x):
    return world.recv(1 - world.rank, out=x)


def test_a_hang_report_shows_the_line_that_was_traced():
    start = time.monotonic()
    with pytest.raises(PeerError, match=f"{site(stuck, 'recv')}  recv of the world"):
        collectives.launch(lambda world: jax.jit(partial(stuck, world))(1), 2, "simulated", None)
    assert time.monotonic() - start < DEADLINE


@jax.jit
def shared(x):
    world = collectives.init()
    terms = [jnp.tanh(x @ x * k) for k in range(3)]  # which XLA spreads over its threads
    return sum(world.all_reduce(term * 0 + world.rank)[: world.rank + 1] @ x for term in terms)


@IN_ONE_PROCESS
def test_more_ranks_than_xla_has_threads_share_a_function(transport):
    for size in 7, 2:
        results = collectives.launch(
            lambda w: shared((x := jnp.ones((200, 200))) @ x @ x / 200**2),
            size,
            transport,
            DEADLINE,
        )
        assert [x.shape[0] for x in results] == list(range(1, size + 1))
        assert {x[0, 0].item() for x in results} == {600 * sum(range(size))}


def test_jax_may_be_imported_inside_the_ranks():
    run_python("""
        import collectives

        def step(world):
            import jax
            return jax.jit(world.all_reduce)(world.rank).item()

        assert collectives.launch(step, 3, "simulated") == [3] * 3
    """)
