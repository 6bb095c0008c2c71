"""Each mistake is a clear error, on every rank, and leaves the group usable."""

import pickle

import numpy as np
import pytest
import torch

import collectives
from collectives import (
    ArgumentError,
    CollectiveError,
    Mesh,
    MismatchError,
    OutOfRangeError,
    Shard,
    ShardSpec,
    UnsupportedError,
    constant,
    distribute,
    from_shards,
    global_map,
    local_map,
    plan_redistribute,
)
from tests.sharding.reference import on_ranks

WHOLE = np.ones((4, 6), np.float32)
BAD_PLACEMENTS = [
    ("S[0]", ArgumentError, r"has 1 placements, but Mesh\(2, 2.* has 2 axes"),
    ("R, S[2]", OutOfRangeError, "splits dim 2, but the tensor has 2 dims"),
    ("S[0, (1, 2)], R", ArgumentError, "add up to 3, but dim 0 has length 4"),
    ("S[0], S[0, (1, 2)]", ArgumentError, "add up to 3, but block 0 of dim 0 has length 2"),
    ("S[0, (1, 2, 1)], R", ArgumentError, "has 3 sizes, but its mesh axis has 2 positions"),
    ("P, P[max]", ArgumentError, "mix Partials of sum and max"),
    ("P[xor], R", UnsupportedError, "'xor' is not defined for float32"),
    ([0, None], UnsupportedError, "placements must be text"),
]


def local(*shape):
    return Mesh(shape, ["numpy"] * int(np.prod(shape)))


def on_every_rank(call, error, text, size=4):
    def run(world):
        with pytest.raises(error, match=text):
            call(world)
        return world.all_reduce(1)

    assert on_ranks(run, size) == [size] * size


@pytest.mark.parametrize(("placements", "error", "text"), BAD_PLACEMENTS)
@pytest.mark.parametrize("culprits", [(2,), (0, 1, 2, 3)])
@pytest.mark.parametrize("entry", ["distribute", "root", "redistribute", "from_shards"])
def test_bad_placements_on_some_ranks(placements, error, text, culprits, entry):
    def call(world):
        mesh = Mesh((2, 2), group=world)
        given = placements if world.rank in culprits else "S[0], S[0]"
        if entry == "redistribute":
            return distribute(WHOLE, mesh, "R, S[1]").redistribute(given)
        if entry == "from_shards":
            return from_shards([WHOLE[:2] if "R" in given else WHOLE[:1]], mesh, given)
        return distribute(WHOLE, mesh, given, root=0 if entry == "root" else None)

    if entry in ("root", "from_shards") and len(culprits) == 1:
        error, text = CollectiveError, f"{text}|ranks 0, 1 and 3 asked for .* but rank 2"
    on_every_rank(call, error, text)


def test_a_bad_argument_reaches_ranks_that_repeat_a_single_collective():
    def call(world):
        x = distribute(WHOLE, Mesh(2, group=world), "S[0]")
        x.redistribute("R")
        x.redistribute("R, R" if world.rank else "R")

    on_every_rank(call, ArgumentError, "redistribute: .*has 2 placements", 2)


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_ranks_that_ask_for_different_things(shape):
    def call(world):
        x = distribute(WHOLE, Mesh(shape, group=world), "P" * len(shape))
        x.redistribute(("R" if world.rank else "S[0]") * len(shape))

    on_every_rank(call, MismatchError, "rank 0 .* but ranks 1, 2 and 3")


@pytest.mark.parametrize("warm", [False, True])
def test_ranks_that_gather_tensors_in_different_orders(warm):
    def call(world):
        mesh = Mesh(2, group=world)
        tensors = [distribute(np.ones(length), mesh, "S[0]") for length in (4, 6)]
        for x in tensors * warm:
            x.full()
        tensors[world.rank].full()

    on_every_rank(call, MismatchError, r"join to shape \(5,\)", 2)


def test_ranks_that_list_a_mesh_in_different_orders():
    def call(world):
        distribute(WHOLE, Mesh(2, group=world, ranks=[world.rank, 1 - world.rank]), "S[0]")

    on_every_rank(call, MismatchError, r"ranks=0, 1\), but rank 1 .* ranks=1, 0\)", 2)


def test_a_tensor_that_has_left_its_group():
    x = on_ranks(lambda world: pickle.dumps(distribute(WHOLE, Mesh(2, group=world), "R")), 2)[0]
    for use in (collectives.ShardedTensor.full, local_map(abs, "R"), global_map(abs, "R")):
        with pytest.raises(ArgumentError, match="Give it group="):
            use(pickle.loads(x))


def test_ranks_that_distribute_different_tensors():
    def call(world):
        distribute(WHOLE[: 3 + world.is_main], Mesh(4, group=world), "S[1]")

    on_every_rank(call, MismatchError, r"rank 0 asked for float32\[4, 6\].* float32\[3, 6\]")


@pytest.mark.parametrize(
    ("odd", "placements", "text"),
    [
        ([WHOLE[:3]], "R, S[1]", r"position 3 \(rank 3\) holds float32\[3, 6\].*along dim 0"),
        ([WHOLE[:3]], "S[0], R", "equal along dim 0"),
        ([WHOLE[:, :1]], "P, P", "equal along dim 1"),
        ([WHOLE[0]], "S[0], S[0]", "number of dims"),
        ([WHOLE.astype(int)], "R, R", r"int64\[4, 6\].*share a dtype"),
        ([WHOLE], "S[0, (3, 5)], R", r"the shards make up float32\[8, 6\] \(S\[0\], R\)"),
        ([WHOLE, WHOLE], "R, R", "there are 2 shards, but 1 positions"),
        (WHOLE, "R, R", "must come in a list"),
        ([1.0], "R, R", "Python number"),
    ],
)
def test_shards_that_do_not_fit_together(odd, placements, text):
    def call(world):
        from_shards(odd if world.rank == 3 else [WHOLE], Mesh((2, 2), group=world), placements)

    on_every_rank(call, CollectiveError, f"from_shards: .*{text}")


def test_ranks_outside_the_group():
    on_every_rank(lambda world: Mesh(2, group=world, ranks=[0, 4]), OutOfRangeError, "0 to 3")
    on_every_rank(
        lambda world: distribute(WHOLE, Mesh(4, group=world), "R", root=4),
        OutOfRangeError,
        "root is 4, but the ranks are 0 to 3",
    )


def test_meshes_of_different_groups():
    def call(world):
        x = distribute(WHOLE, Mesh(2, group=world), "R")
        x.redistribute("R", mesh=Mesh(2, group=world.new_group([1, 0])))

    on_every_rank(call, ArgumentError, "not of the same group", 2)


@pytest.mark.parametrize("apply", [local_map, global_map])
def test_a_function_that_fails_on_one_rank(apply):
    def call(world):
        x = distribute(WHOLE, Mesh(4, group=world), "R")
        apply(lambda a: a * (1 // (world.rank - 1)), "R")(x)

    on_every_rank(call, (ZeroDivisionError, MismatchError), "division or modulo by zero")


def shrunk():
    x = distribute(torch.ones(4), Mesh(2, ["torch:cpu"] * 2), "S[0]")
    x.redistribute("R")
    x.shards[1].resize_(1)
    return x.redistribute("R")


def spec(shape=(4,), dtype="int8", placements="S[0]"):
    return ShardSpec(shape, dtype, local(2), placements)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: Mesh(()), "one or more positive sizes"),
        (lambda: Mesh((2, 0)), "positive sizes"),
        (lambda: Mesh((-1, -1), ["numpy"]), "of which one may be -1"),
        (lambda: Mesh((2, -1)), "needs devices or ranks"),
        (lambda: Mesh((2, -1), ["numpy"] * 3), "does not fit 3 devices"),
        (lambda: Mesh(1, []), "does not fit 0 devices"),
        (lambda: Mesh(2, "numpy"), "must be a list"),
        (lambda: Mesh(1, ["cuda:0"]), "ambiguous"),
        (lambda: Mesh(2.0), "must be a list"),
        (lambda: Mesh(2, ranks=[0, -1]), "negative"),
        (lambda: Mesh(2, group="world"), "must be a collectives.Group"),
        (lambda: Mesh((2, 2), names=("a", "a")), "2 distinct"),
        (lambda: Mesh(2, names=["a b"]), "identifier"),
        (lambda: Mesh(2, names="dp").lines("tp"), "no axis named 'tp'"),
        (lambda: Mesh(2).lines(0, -1), "twice"),
        (lambda: Mesh(2).axis(1), "axes 0 to 0"),
        (lambda: Mesh(2).subgroup(0), "has no group"),
        (lambda: spec().slices(), "Say which"),
        (lambda: spec().slices(-1), "must be 0 to 1"),
        (lambda: spec(()), "Use R or P"),
        (lambda: spec((1 << 62,)), "too large"),
        (lambda: Shard(0.5), "must be an integer"),
        (lambda: distribute(WHOLE, Mesh(2), "R"), "planning alone"),
        (lambda: distribute(WHOLE, Mesh(2, ranks=[0, 1]), "R"), "Give it group="),
        (lambda: distribute(WHOLE, (2, 2), "R"), "must be a collectives.Mesh"),
        (lambda: distribute(WHOLE, local(2), "R", root=1), "has no group"),
        (lambda: distribute(3.0, local(2), "R"), r"constant\(\)"),
        (lambda: distribute(np.ones(2), Mesh(1, ["jax:cpu"]), "R"), "jax_enable_x64"),
        (lambda: distribute(WHOLE, local(2), "R").redistribute("R", "cpu"), "collectives.Mesh"),
        (
            lambda: from_shards([WHOLE, torch.ones(4, 6)], local(2), "R"),
            "that position is on numpy",
        ),
        (lambda: from_shards([WHOLE] * 2, local(2), "S0", shape=(4, 6)), r"make up float32\[8, 6"),
        (shrunk, r"position 1 is float32\[1\], but float32\[4\] \(S\[0\]\) has float32\[2\]"),
        (lambda: constant(300, spec()), "cannot be cast to int8"),
        (lambda: constant("1", spec()), "not a number"),
        (lambda: constant(np.array(1j), spec()), "cannot be cast"),
        (lambda: constant([1, 2], spec()), "does not broadcast"),
        (lambda: constant(1, "int8[4]"), "must be a ShardSpec"),
        (lambda: constant(1, spec([], "float8_e8m0fnu", "P")), "has no zero"),
        (lambda: plan_redistribute(spec(), spec((5,))), r"int8\[4\], but the target is int8\[5\]"),
        (lambda: plan_redistribute({"a": spec()}, {"b": spec()}), "same keys"),
        (lambda: plan_redistribute([spec()], ["R"]), r"got str at \[0\]"),
        (lambda: local_map(abs, "R")(WHOLE), "no argument is a sharded tensor"),
        (lambda: local_map(abs, "R", "R")(constant(1, spec())), "1 arguments"),
        (lambda: local_map(divmod, "S0")(constant(1, spec()), 2), "2 results"),
        (lambda: local_map(divmod, "R", ["R", "R"])(constant(1, spec()), 2), "is a int"),
        (
            lambda: global_map(max, "R")(constant(1, spec()), distribute(WHOLE, local(1), "R")),
            "meshes",
        ),
        (lambda: local_map(lambda a: [a], "R")(constant(1, spec())), "a result is of type list"),
        (lambda: global_map(lambda a: 1, "R")(constant(1, spec())), "a result is of type int"),
        (
            lambda: local_map(lambda a: (a,) * len(a), ["R", "R"])(constant(1, spec([3]))),
            "gave 2 results, then 1",
        ),
        (lambda: constant([None, 1], spec([2], "float32")), "not a number"),
        (lambda: distribute(None, local(2), "R"), "name its root="),
        (lambda: np.asarray(constant(1, spec())), r"Use its full\(\)"),
        (collectives.ShardedTensor, "made by distribute"),
    ],
)
def test_in_one_process(call, text):
    with pytest.raises(CollectiveError, match=text):
        call()
