"""Arithmetic on sharded tensors: what moves, the dtypes, Partials, and what is refused."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import collectives
from collectives import (
    ArgumentError,
    Mesh,
    MismatchError,
    OutOfRangeError,
    ShardedTensor,
    ShardSpec,
    UnsupportedError,
    distribute,
    from_shards,
)
from collectives.sharding.rules import RULES, place
from tests.advice.following import follow
from tests.sharding.reference import counting, on_ranks, values

PAIR = Mesh(2, ["numpy"] * 2)
MIXED = Mesh(3, ["numpy", "torch:cpu", "jax:cpu:1"])
BINARY = [operator.add, operator.sub, operator.mul, operator.truediv, operator.matmul]


def terms(placement, *rows, dtype="float32"):
    return from_shards([np.array(row, dtype) for row in rows], PAIR, placement)


def assert_is(x, expected):
    """Each shard has the dtype that `x` claims, and the whole has these values."""
    assert from_shards(x.shards, x.mesh, x.placements).spec == x.spec
    np.testing.assert_array_equal(values(x.full()), expected)


@pytest.mark.parametrize(
    ("name", "given", "needed", "result"),
    [
        ("add", {(8, 8): "S[0]", (8,): "R"}, ["S[0]", "R"], "S[0]"),
        ("add", {(8, 8): "S[1]", (8,): "R"}, ["S[1]", "S[0]"], "S[1]"),
        ("add", {(8, 8): "P", (8,): "R"}, ["P", "P"], "P"),
        ("add", {(8, 8): "S[0]", (8,): "S[0]"}, ["S[0]", "R"], "S[0]"),
        ("add", {(8, 8): "R", (1, 8): "S[0]"}, ["R", "R"], "R"),
        (
            "add",
            {(8,): "S[0]", (3, 8): "S[1, sizes=(8, 0)]"},
            ["S[0, sizes=(8, 0)]", "S[1, sizes=(8, 0)]"],
            "S[1, sizes=(8, 0)]",
        ),
        ("multiply", {(8, 8): "P", (8,): "R"}, ["P", "R"], "P"),
        ("multiply", {(8, 8): "P", (8,): "P"}, ["P", "R"], "P"),
        ("matmul", {(4, 8): "R", (8, 6): "S[0]"}, ["S[1]", "S[0]"], "P"),
        ("matmul", {(64, 8): "S[0]", (8, 6): "S[1]"}, ["S[0]", "R"], "S[0]"),
        ("matmul", {(4, 8): "S[0]", (8, 64): "S[1]"}, ["R", "S[1]"], "S[1]"),
        ("matmul", {(8,): "R", (2, 8, 6): "S[2]"}, ["R", "S[2]"], "S[1]"),
        ("map", {(1, 8): "P"}, ["S[1]"], "S[1]"),
        ("map", {(): "P"}, ["R"], "R"),
        ("T", {(2, 4, 6): "P[max]"}, ["P[max]"], "P[max]"),
    ],
)
def test_the_rules_need_no_tensors(name, given, needed, result):
    specs = [ShardSpec(shape, "f32", Mesh(2), its) for shape, its in given.items()]
    targets, made = place(RULES[name], specs, np.dtype("float32"))
    assert [str(each.placements) for each in [*targets, made]] == [*needed, result]


def test_a_mesh_of_many_axes_is_placed_in_bounded_time():
    mesh = Mesh((1,) * 40 + (2,))
    specs = [ShardSpec((4, 4), "f32", mesh, f"S[{dim}] " * 41) for dim in (0, 1)]
    (a, b), result = place(RULES["add"], specs, np.dtype("float32"))
    assert a == b == result


def traced_mlp(mesh):
    x, up, down, bias = (counting(s, "float64") - 9 for s in [(5, 3), (3, 7), (7, 3), (3,)])
    inputs = distribute(x, mesh, "S[0], R")
    weights = distribute(up, mesh, "R, S[1]"), distribute(down, mesh, "R, S[0]")
    with collectives.trace() as before:
        y = (inputs @ weights[0]).map(abs) @ weights[1] + bias
    with collectives.trace() as after:
        reduced = y.redistribute("S[0], R")
    assert_is(reduced, abs(x @ up) @ down + bias)
    assert_is(y.T.sum(1), (abs(x @ up) @ down + bias).T.sum(1))
    return str(y.placements), [r.operation for r in before], [r.operation for r in after]


def test_a_column_then_row_parallel_mlp_moves_nothing_until_its_one_reduction():
    found = [traced_mlp(Mesh((2, 2), ["numpy", "torch:cpu"] * 2))]
    found += on_ranks(lambda world: traced_mlp(Mesh((2, 2), group=world)), 4)
    assert found == [("S[0], P", [], ["all_reduce"])] * 5


def test_a_trace_shows_the_move_that_an_operator_inserts():
    a, b = distribute(np.ones((64, 4)), PAIR, "S[0]"), distribute(np.ones((4, 2)), PAIR, "S[1]")
    with collectives.trace() as records:
        a @ b
    assert [(r.operation, r.bytes) for r in records] == [("all_gather", 4 * 2 * 8)]


@pytest.mark.parametrize("op", ["sum", "mean", "max", "min", "prod"])
@pytest.mark.parametrize("dtype", ["float64", "int64"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + 3,
        lambda x: 3 - x,
        lambda x: x * -2,
        lambda x: x + x,
        lambda x: x * x,
        lambda x: x @ x,
        lambda x: x / 2,
        lambda x: 12 / x,
        lambda x: x + np.array([1, 2]),
        lambda x: x * 0.5 + 1,
        lambda x: -x.sum(0),
        lambda x: x.mean(0),
        lambda x: x.T.astype("int16"),
    ],
)
def test_every_kind_of_partial(op, dtype, fn):
    rows = ([1.75, -5.5], [2.75, 8]) if dtype == "float64" else ([1, -5], [2, 8])
    x = terms(f"P[{op}]", *rows, dtype=dtype)
    assert_is(fn(x), fn(x.full()))


def test_a_partial_is_reduced_before_it_is_widened():
    x = terms("P", [100], [100], dtype="int8")
    assert_is(x.astype("int32"), [-56])
    assert_is(x.sum(), -56)
    assert_is(x + np.zeros(1, "int32"), [-56])


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize(
    "fn", [lambda x: x / 0, lambda x: x * np.inf, lambda x: x / np.zeros(1, "float32")]
)
def test_terms_do_not_turn_an_infinity_into_nan(fn):
    assert_is(fn(terms("P", [3], [-1])), [np.inf])


INTEGERS = [
    lambda x: x / x,
    lambda x: x * 0.5,
    lambda x: x.sum(0),
    lambda x: x + x.astype("float16"),
    lambda x: x @ x.astype("float32"),
    lambda x: x * 1j,
]


@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "jax:cpu:0"])
@pytest.mark.parametrize("fn", INTEGERS[:3])
def test_the_dtype_is_the_frameworks_own(device, fn):
    whole = collectives.to_device(np.array([100, 90, 80], "int8"), device)
    result, expected = fn(distribute(whole, Mesh(2, [device] * 2), "S[0]")), fn(whole)
    assert result.dtype == collectives.as_dtype(expected.dtype)
    assert_is(result, values(expected))


def test_mixed_frameworks_take_the_widest_dtype_that_all_can_hold():
    whole = np.array([4, 16, 64, 4], "int32")
    functions = [*INTEGERS, lambda x: x.mean(), lambda x: x.map(lambda v: v / 2)]
    expected = [fn(whole) for fn in functions[:-1]] + [whole / 2]

    def dtypes(mesh, device="numpy"):
        x = distribute(collectives.to_device(whole, device), mesh, "S[0]")
        results = [fn(x) for fn in functions]
        for pair in zip(results, expected):
            assert_is(*pair)
        return " ".join(each.dtype.name for each in results)

    narrow = "float32 float32 int32 float16 float32 complex64 float32 float32"
    assert dtypes(MIXED) == narrow
    found = on_ranks(lambda world: dtypes(Mesh(3, group=world), MIXED.devices[world.rank]), 3)
    assert found == [narrow] * 3
    wide = dtypes(Mesh(2, ["torch:cpu", "numpy"]))
    assert wide == "float64 float64 int64 float64 float64 complex128 float64 float64"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "uint16", "complex64"])
def test_uncommon_dtypes_stay_as_they_are(dtype):
    x = distribute(counting((4,), dtype), MIXED, "S[0]")
    result = (x * 2 + x) @ distribute(np.eye(4).astype(x.dtype), MIXED, "S[0]")
    assert result.dtype == x.dtype
    assert_is(result, np.array([3, 6, 9, 12]).astype(x.dtype))


def test_a_mean_of_halves_does_not_overflow():
    assert_is(distribute(np.full(8, 2.0**15, "float16"), MIXED, "S[0]").mean(0), 2.0**15)


def test_bools():
    whole = np.array([[True, False, True], [False, False, False], [True, True, False]])
    x = distribute(whole, MIXED, "S[1]")
    for fn in (lambda x: x @ x.T, lambda x: x + x.T, lambda x: x * 2 - True, lambda x: x.sum(1)):
        assert_is(fn(x), fn(whole))


def test_numpy_scalars_count_as_python_numbers():
    x = distribute(np.ones(3, "float32"), MIXED, "S[0]")
    assert (np.sqrt(4.0) * x / np.int64(2)).dtype == np.float32


def test_sums_over_several_dims_or_none():
    x = distribute(whole := counting((3, 2, 4), "float32"), MIXED, "S[0]")
    for dim in (None, (0, -1), ()):
        assert_is(x.sum(dim), whole.sum(dim))
    assert (x.ndim, x.T.shape, x.sum().ndim) == (3, (4, 2, 3), 0)


@pytest.mark.parametrize("device", MIXED.devices)
def test_a_whole_tensor_on_the_left(device):
    whole = np.array([1, 2, 4], "float32")
    left, x = collectives.to_device(whole, device), distribute(whole, MIXED, "S[0]")
    for fn in BINARY:
        result = fn(left, x)
        assert type(result) is ShardedTensor
        assert_is(result, fn(whole, whole))


def test_a_library_with_no_local_methods_computes_through_numpy():
    xp = pytest.importorskip("array_api_strict")
    mesh = Mesh(2, [collectives.device_of(xp.asarray(0))] * 2)
    x = distribute(whole := counting((3, 2), "float64"), mesh, "S[0]")
    assert_is((x.T @ x).mean(0) + 1, (whole.T @ whole).mean(0) + 1)


def test_a_map_into_another_framework_comes_back_to_its_position():
    x = distribute(np.array([1, 4, 9], "float32"), MIXED, "S[0]")
    assert_is(x.map(lambda v: np.sqrt(np.asarray(v))), [1, 2, 3])


def test_autocast_does_not_change_the_shards_dtype():
    x = distribute(torch.ones(2, 2), Mesh(2, ["torch:cpu"] * 2), "S[0]")
    with torch.autocast("cpu"):
        assert_is(x @ x, np.full((2, 2), 2))


def test_a_rank_whose_operands_are_of_two_frameworks():
    def run(world):
        mesh, w = Mesh(2, group=world), torch.ones(4, requires_grad=True)
        data = distribute(np.arange(4, dtype="float32"), mesh, "S[0]")
        (data @ distribute(w, mesh, "S[0]")).full().backward()
        return w.grad.tolist(), type((torch.ones(4) + data).shards[0])

    assert on_ranks(run, 2) == [([0, 1, 2, 3], np.ndarray)] * 2


@pytest.mark.parametrize("transform", [jax.grad, lambda f: jax.jit(jax.grad(f))])
def test_jax_tracers_meet_shards_on_several_devices(transform):
    mesh, whole = Mesh(2, ["jax:cpu:0", "jax:cpu:1"]), counting((4, 2), "float32")
    x = distribute(whole, mesh, "S[0]")
    gradient = transform(lambda w: ((x * 2) @ w).map(jnp.square).sum().full())(jnp.ones(2))
    np.testing.assert_array_equal(gradient, 8 * whole.T @ whole.sum(1))


def test_ranks_outside_the_mesh_wait_for_nobody():
    def run(world):
        mesh, last = Mesh(2, group=world, ranks=[1, 0]), Mesh(1, group=world, ranks=[2])
        x = distribute(np.arange(3), mesh, "S[0]")
        untold = distribute(np.ones(3) if mesh.positions else None, mesh, "R")
        results = [x @ x + 1, x.map(abs), x / 2, (x * untold).T]
        assert results[0].shape == ()
        return [each.redistribute("R", last).shards for each in results]

    found = on_ranks(run, 3)[2]
    assert [shard.tolist() for (shard,) in found] == [6, [0, 1, 2], [0, 0.5, 1], [0, 1, 2]]


@pytest.mark.parametrize(
    ("fn", "error", "text"),
    [
        (lambda x: x + np.ones(2), MismatchError, r"add: the shapes \(3,\) and \(2,\) do not"),
        (lambda x: x @ np.ones((2, 3)), MismatchError, "inner lengths are 3 and 2"),
        (lambda x: x @ 2, MismatchError, "no 0-d operand"),
        (lambda x: x * distribute(np.ones(3, "f"), MIXED, "R"), MismatchError, "different meshes"),
        (lambda x: x + jax.random.key(0), UnsupportedError, "can only be moved"),
        (lambda x: x + "1", TypeError, "unsupported operand"),
        (lambda x: x - [1, 2, 3], TypeError, "unsupported operand"),
        (lambda x: np.exp(x), TypeError, "does not support ufuncs"),
        (lambda x: x.sum(1), OutOfRangeError, "dim is 1, but the tensor has 1 dims"),
        (lambda x: x.mean((0, -1)), ArgumentError, "one dim twice"),
        (lambda x: x.map(3), UnsupportedError, "must be a function"),
        (lambda x: x.map(np.sum), MismatchError, "must be elementwise"),
        (lambda x: x.map(list), UnsupportedError, "the result of fn"),
        (lambda x: x.astype("text"), UnsupportedError, "not supported"),
        (lambda x: (x * 1j).astype("float64"), UnsupportedError, "imaginary part"),
        (lambda x: -x.astype("bool"), UnsupportedError, "bools have no minus"),
        (lambda x: x.astype("uint8") + 256, ArgumentError, "does not fit in uint8"),
        (lambda x: x * 10**400, ArgumentError, "does not fit in float64"),
    ],
)
def test_what_is_refused(fn, error, text):
    with pytest.raises(error, match=text):
        fn(distribute(np.ones(3), PAIR, "S[0]"))


def test_the_advice_of_errors_works():
    x = distribute(np.array([True, False]), PAIR, "S[0]")
    z, small = x * (2 + 1j), x.astype("uint8")
    follow(lambda: -x, "`(.*)`", lambda code: -eval(code, {"x": x}), [-1, 0])
    follow(
        lambda: z.astype("f32"), "`(.*)`", lambda code: eval(code, {"x": z}).astype("f32"), [2, 0]
    )
    follow(lambda: small + 256, "with astype", lambda: small.astype("int16") + 256, [257, 256])
    other = distribute(np.ones(2), Mesh(1, ["numpy"]), "R")
    follow(lambda: x + other, "Redistribute", lambda: x + other.redistribute("R", PAIR), [2, 1])


def test_what_fails_on_one_rank_raises_on_all():
    def run(world):
        whole = jnp.ones(2) if world.rank else np.ones(2, "float32")
        x = distribute(whole, Mesh(2, group=world), "S[0]")
        with pytest.raises(collectives.CollectiveError, match="JAX would narrow float64"):
            x.astype("float64")
        with pytest.raises(Exception, match="division by zero"):
            x.map(lambda v: v * (1 / world.rank))
        return (x + 1).full().tolist()

    assert on_ranks(run, 2) == [[2, 2]] * 2


def test_a_number_that_does_not_fit_a_partial_raises_on_all_ranks_at_once():
    def run(world):
        x = distribute(np.ones(2, "int8"), Mesh(2, group=world), "P")
        with pytest.raises(ArgumentError, match="does not fit in int8"):
            x + 300
        return (x + 1).full().tolist()

    assert on_ranks(run, 2) == [[2, 2]] * 2


def test_numbers_at_the_edge_of_a_dtype_give_one_value_in_every_framework():
    scaled = distribute(np.full(3, 1024, "float16"), MIXED, "S[0]") / 2**16
    assert_is(scaled, [2**-6] * 3)
    assert_is(scaled * 2**16, [1024] * 3)
    assert_is(distribute(np.ones(3, "uint32"), MIXED, "S[0]") + 2**31, [2**31 + 1] * 3)


def test_a_duration_is_no_number():
    with pytest.raises(UnsupportedError, match="can only be moved"):
        distribute(np.ones(2), PAIR, "R") + np.timedelta64(2, "ns")


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_torch_halves_become_complex64():
    x = distribute(torch.ones(2).half(), Mesh(2, ["torch:cpu"] * 2), "S[0]") * 2j
    assert x.dtype == np.complex64
    assert_is(x, [2j, 2j])


def test_jax_gives_its_own_dtypes_under_set_mesh():
    x = distribute(np.array([1, 2], "int32"), Mesh(2, ["jax:cpu:0", "jax:cpu:1"]), "S[0]")
    with jax.set_mesh(jax.make_mesh((2,), ("a",))):
        total, half = x.sum(), x / 2
    assert (total.dtype, half.dtype) == (np.int32, np.float32)
    assert_is(total, 3)


def test_jax_gradients_outside_jit_after_a_reduction_over_several_devices():
    mesh = Mesh(2, ["jax:cpu:0", "jax:cpu:1"])

    def loss(w):
        return (distribute(w, mesh, "S[0]").sum() * distribute(w, mesh, "R") + w).sum().full()

    assert jax.grad(loss)(jnp.ones(2)).tolist() == [5, 5]
