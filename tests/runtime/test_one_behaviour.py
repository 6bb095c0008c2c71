"""One table of cases, which lists, groups and meshes must all answer alike."""

import numpy as np
import pytest
import torch

import collectives
from collectives import ArgumentError, GradientError, Mesh, MismatchError, UnsupportedError
from collectives.testing import oracle
from tests.groups.ranks import DEADLINE, assert_same, values
from tests.runtime.apis import APIS, on_group, on_list
from tests.support.members import member

LENGTHS = [3, 70_001]  # within a frame and below the pool's threshold; and beyond both


@pytest.fixture(params=APIS, ids=lambda api: api.__name__)
def all_reduce(request):
    return lambda members, op="sum", out=None: request.param(members, op, out)


def pair(length, dtype="float32", seed=0):
    return [values(seed + rank, length, dtype) for rank in range(2)]


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize(
    ("op", "dtype"), [("sum", "float32"), ("mean", "bfloat16"), ("max", "int32"), ("xor", "uint8")]
)
@pytest.mark.parametrize("devices", [("numpy", "numpy"), ("torch:cpu", "jax:cpu:1")], ids=str)
def test_values_and_devices(all_reduce, length, op, dtype, devices):
    arrays = pair(length, dtype)
    for result, device in zip(all_reduce(list(map(member, arrays, devices)), op), devices):
        assert_same(result, oracle.fold(arrays, op), device)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("device", ["numpy", "torch:cpu"])
@pytest.mark.parametrize("layout", ["in place", "dense", "stepped"])
def test_out_is_filled_and_returned(all_reduce, length, device, layout):
    arrays = pair(length)
    out = members = [member(array, device) for array in arrays]
    if layout != "in place":
        out = [member(np.zeros_like(array), device, layout) for array in arrays]
    for result, entry in zip(all_reduce(members, out=out), out):
        assert result is entry
        assert_same(entry, oracle.fold(arrays))


@pytest.mark.parametrize("length", LENGTHS)
def test_an_out_that_overlaps_its_source(all_reduce, length):
    memory = pair(length + 1)
    members, out = [x[:-1] for x in memory], [x[1:] for x in memory]
    expected = oracle.fold(members)
    all_reduce(members, out=out)
    for entry in out:
        assert_same(entry, expected)


def test_trees_match_by_key_and_a_gap_in_out_is_allocated(all_reduce):
    a, b = pair(3), pair(70_001, "int32")
    out = [{"a": np.zeros(3, "f4"), "b": None} for _ in range(2)]
    results = all_reduce([{"a": a[0], "b": b[0]}, {"b": b[1], "a": a[1]}], out=out)
    for result, given in zip(results, out):
        assert result["a"] is given["a"] and given["b"] is None
        assert_same(result["a"], oracle.fold(a))
        assert_same(result["b"], oracle.fold(b))


@pytest.mark.parametrize("length", LENGTHS)
def test_tied_leaves_in_place_are_reduced_once(all_reduce, length):
    tied = pair(length)
    expected, members = oracle.fold(tied), [{"embed": x, "head": x} for x in tied]
    all_reduce(members, out=members)
    for x in tied:
        assert_same(x, expected)


def test_tied_leaves_whose_results_differ_are_refused_and_not_written(all_reduce):
    members = [{"a": a, "b": b, "c": a.copy()} for a, b in zip(pair(3), pair(3, seed=2))]
    out = [{"a": (x := np.zeros(3, "f4")), "b": x, "c": np.zeros(3, "f4")} for _ in range(2)]
    with pytest.raises(MismatchError, match=r"\['a'\].*\['b'\].* one tensor, but their results"):
        all_reduce(members, out=out)
    assert not any(x.any() for tree in out for x in tree.values())


# Each gives two views of the same elements, which read other values from them.
READ_APART = {
    "conjugate": lambda z: (z, z.conj()),
    "negative": lambda z: (z.imag, z.conj().imag),
    "byte order": lambda z: (z.numpy(), z.numpy().view(z.numpy().dtype.newbyteorder())),
}


@pytest.mark.parametrize("views", READ_APART.values(), ids=READ_APART)
def test_views_that_read_one_memory_apart_are_not_tied(all_reduce, views):
    def trees(number):
        return [dict(zip("ab", views(torch.full((3,), number)))) for _ in range(2)]

    same = [dict.fromkeys("ab", tree["a"]) for tree in trees(1 + 2j)]
    with pytest.raises(ArgumentError, match=r"\['a'\].*\['b'\].* share memory"):
        all_reduce(same, out=trees(0j))
    with pytest.raises(MismatchError, match="one tensor, but their results differ"):
        all_reduce(trees(1 + 2j), out=same)


MEMORY = np.zeros(4, "f4")


@pytest.mark.parametrize(
    ("bad", "kind", "words"),
    [
        ({"b": np.zeros(4, "f4")}, MismatchError, r"\['b'\].*its shape is \(4,\)"),
        ({"b": np.zeros(3)}, MismatchError, r"\['b'\].*its dtype is float64"),
        ({"b": np.broadcast_to(np.float32(0), 3)}, UnsupportedError, r"\['b'\].*read-only"),
        ({"b": "text"}, UnsupportedError, r"\['b'\].*type str"),
        ({"a": MEMORY[:3], "b": MEMORY[1:]}, ArgumentError, r"\['a'\].*\['b'\].* share memory"),
    ],
)
def test_a_bad_out_on_one_member_is_named_before_any_write(all_reduce, bad, kind, words):
    out = [{key: np.zeros(3, "f4") for key in "ab"} for _ in range(2)]
    with pytest.raises(kind, match=words):
        all_reduce([dict.fromkeys("ab", x) for x in pair(3)], out=[out[0], out[1] | bad])
    assert not MEMORY.any() and not any(x.any() for tree in out for x in tree.values())


def test_out_refuses_a_member_that_needs_a_gradient(all_reduce):
    with pytest.raises(GradientError, match="out= does not support"):
        all_reduce([torch.ones(2, requires_grad=True)] * 2, out=[torch.zeros(2), torch.zeros(2)])


def test_a_trace_has_the_call(all_reduce):
    with collectives.trace() as calls:
        all_reduce(pair(3))
    assert {(call.operation, call.route, call.host_bytes) for call in calls} == {
        ("all_reduce", "native", 0)
    }


def _gradients_on_list(xs, op, weights, upstream):
    results = collectives.dispatch.all_reduce(xs, op, weights=weights)
    return torch.autograd.grad(results, xs, upstream)


def _on_ranks(reduce):
    def gradients(xs, op, weights, upstream):
        def rank(world):
            x = xs[world.rank]
            result = reduce(world, x, op, weights and weights[world.rank])
            return torch.autograd.grad(result, x, upstream[world.rank])[0]

        return collectives.launch(rank, 2, timeout=DEADLINE)

    return gradients


def _reduce_on_mesh(world, x, op, weight):
    return collectives.from_shards([x], Mesh(2, group=world), f"P[{op}]").redistribute("R").shards


_gradients_on_group = _on_ranks(lambda world, x, op, weight: world.all_reduce(x, op, weight=weight))


@pytest.mark.parametrize(
    "gradients", [_gradients_on_list, _gradients_on_group, _on_ranks(_reduce_on_mesh)], ids=range(3)
)
@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("sum", [[11, 22], [11, 22]]),
        ("mean", [[5.5, 11], [5.5, 11]]),
        ("prod", [[33, 44], [11, 110]]),
        ("max", [[0, 22], [11, 0]]),
    ],
)
def test_gradients(gradients, op, expected):
    xs = [torch.tensor(x, requires_grad=True) for x in ([1.0, 5], [3.0, 2])]
    upstream = [torch.tensor([1.0, 2]), torch.tensor([10.0, 20])]
    assert [each.tolist() for each in gradients(xs, op, None, upstream)] == expected


@pytest.mark.parametrize("gradients", [_gradients_on_list, _gradients_on_group])
@pytest.mark.parametrize("upstream", [np.inf, np.nan])
def test_a_member_of_weight_zero_has_a_gradient_of_zero(gradients, upstream):
    xs = [torch.ones(1, requires_grad=True) for _ in range(2)]
    counted, ignored = gradients(xs, "mean", [1, 0], [torch.tensor([upstream])] * 2)
    assert ignored.tolist() == [0] and not counted.isfinite()


@pytest.mark.parametrize("api", [on_list, on_group])
def test_python_numbers_in_place(api):
    members = [{"n": 2**70, "x": np.ones(1)}, {"n": 1, "x": np.ones(1)}]
    api(members, "sum", members)
    assert members == [{"n": 2**70 + 1, "x": 2}] * 2
