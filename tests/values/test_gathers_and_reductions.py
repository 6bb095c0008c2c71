"""Leaves that hold no numbers, padding, idle members, and numbers beside tensors."""

import enum
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from collectives import ArgumentError, CollectiveError, MismatchError, dispatch, to_device
from tests.values.carrying import content, on_ranks


def on_lists(operation, members, *args, **kwargs):
    return [getattr(dispatch, operation)(members, *args, **kwargs) for _ in range(3)][-1]


def on_groups(operation, members, *args, async_op=False, **kwargs):
    def work(world):
        call = partial(getattr(world, operation), members[world.rank], *args, **kwargs)
        try:
            return [call(async_op=True).result() if async_op else call() for _ in range(3)][-1]
        except CollectiveError as error:
            world.barrier()
            return error

    results = on_ranks(work, len(members))
    if isinstance(results[0], CollectiveError):
        assert {type(each) for each in results} == {type(results[0])}
        raise results[0]
    return results


@pytest.fixture(
    params=[on_lists, on_groups, partial(on_groups, async_op=True)], ids=["lists", "ranks", "async"]
)
def call(request):
    return request.param


class Mode(enum.Enum):
    A, B = "a", "b"


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        ("all_reduce", [[3, 3]] * 2),
        ("all_gather", [[1, 1, 2, 2]] * 2),
        ("reduce_scatter", [[3]] * 2),
    ],
)
def test_what_holds_no_numbers_stays_as_each_gave_it(call, operation, expected):
    nothing = np.zeros(3, jax.dtypes.float0)
    statics = [
        ["a", b"a", jax.nn.relu, Mode.A, torch.float32, nothing],
        ["b", b"", partial(max, 0), Mode.B, np.dtype("i1"), nothing],
    ]
    members = [{"w": np.full(2, i + 1), "rest": rest} for i, rest in enumerate(statics)]
    results = call(operation, members)
    assert [result["w"].tolist() for result in results] == expected
    for result, own in zip(results, statics):
        assert all(a is b for a, b in zip(result["rest"], own, strict=True))


def test_in_place_beside_static_leaves():
    def member(rank):
        return {"w": np.ones(2), "names": ("a", str(rank)), "n": 1}

    members = [member(0), member(1)]
    dispatch.all_reduce(members, out=members)
    on_group = on_ranks(lambda world: world.all_reduce(x := member(world.rank), out=x))
    for results in members, on_group:
        expected = [{"w": np.full(2, 2.0), "names": ("a", r), "n": 2} for r in "01"]
        assert content(results) == content(expected)


def test_a_key_passes_through_a_reduction_if_all_agree(call):
    members = [{"w": jnp.ones(1) * i, "key": jax.random.key(5)} for i in range(3)]
    expected = {"w": jnp.ones(1), "key": jax.random.key(5)}
    assert content(call("all_reduce", members, "mean")) == content([expected] * 3)
    stacked = call("all_gather", members, stack=True)[0]["key"]
    assert content(stacked) == content(jnp.stack([expected["key"]] * 3))
    members[2]["key"] = jax.random.key(6)
    with pytest.raises(MismatchError, match=r"2 differs from \w+ 0 in the PRNG key at \['key'\]"):
        call("all_reduce", members, "mean")


def test_what_may_hold_numbers_is_not_passed_over(call):
    for value in torch.nn.Linear(1, 1), {1, 2}, object():
        with pytest.raises(CollectiveError, match="no backend takes"):
            call("all_reduce", [{"x": value}] * 2)
    with pytest.raises(MismatchError, match="1 is a number"):
        call("all_reduce", [{"x": "1"}, {"x": 1}])


@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "jax:cpu:1"])
@pytest.mark.parametrize(
    ("shapes", "options", "expected"),
    [
        ([(1, 2), (1, 3)], {}, [[1, 2, -100], [11, 12, 13]]),
        ([(2, 1), (1, 2)], {"dim": -1}, [[1, 11, 12], [2, -100, -100]]),
        ([(2,), (0,), (1,)], {"stack": True}, [[1, 2], [-100, -100], [21, -100]]),
        ([(1, 0), (0,), (1, 1)], {}, [[-100], [21]]),
        ([(1, 1), (0, 5)], {}, [[1]]),
        ([(1, 2), (1, 2)], {}, [[1, 2], [11, 12]]),
    ],
)
def test_padding(call, device, shapes, options, expected):
    members = [
        to_device(np.arange(np.prod(shape), dtype="i4").reshape(shape) + 1 + 10 * i, device)
        for i, shape in enumerate(shapes)
    ]
    for result in call("all_gather", members, pad=-100, **options):
        assert content(result) == content(to_device(np.int32(expected), device))


def test_each_leaf_may_have_its_own_padding(call):
    members = [
        {"ids": np.full((1, n), 7), "mask": np.ones((1, n), bool), "id": "x"} for n in (1, 2)
    ]
    members[1] = dict(reversed(members[1].items()))
    for result in call("all_gather", members, pad={"ids": -100, "mask": False, "id": None}):
        assert result["ids"].tolist() == [[7, -100], [7, 7]]
        assert result["mask"].tolist() == [[True, False], [True, True]]
    with pytest.raises(ArgumentError, match="pad is -100, which bool cannot hold"):
        call("all_gather", members, pad=-100)
    with pytest.raises(MismatchError, match="pass pad=0"):
        call("all_gather", members)


def test_members_are_cast_before_they_are_padded(call):
    members = [torch.ones(1, n, dtype=torch.uint8) for n in (1, 2)]
    for result in call("all_gather", members, pad=-100, dtype="int32"):
        assert result.tolist() == [[1, -100], [1, 1]]
    for result in call("all_gather", [jnp.ones((0, 2)), np.ones((1, 2))], dtype="float32"):
        assert result.tolist() == [[1, 1]]


def test_no_leaf_loses_rows_that_the_others_keep(call):
    members = [{"ids": np.ones((1, n)), "label": np.ones(1)} for n in (2, 0)]
    with pytest.raises(MismatchError, match="pass pad=0"):
        call("all_gather", members)
    assert call("all_gather", members, pad=0)[0]["ids"].tolist() == [[1, 1], [0, 0]]


def test_padding_has_a_gradient():
    weights = torch.arange(6.0).reshape(2, 3)

    def member(rank):
        return torch.ones(1, 2 + rank, requires_grad=True)

    def on_rank(world):
        whole = world.all_gather(x := member(world.rank), pad=5, grad="replicated")
        return torch.autograd.grad((whole * weights).sum(), x)[0].tolist()

    members = [member(0), member(1)]
    on_list = torch.autograd.grad((dispatch.gather(members, pad=5) * weights).sum(), members)
    assert [each.tolist() for each in on_list] == on_ranks(on_rank) == [[[0, 1]], [[3, 4, 5]]]


def test_padding_inside_a_jitted_list():
    padded = jax.jit(lambda a, b: dispatch.gather([a, b], pad=9))(
        jnp.ones((1, 1)), jnp.ones((1, 2))
    )
    assert padded.tolist() == [[1, 9], [1, 1]]
    assert jax.grad(lambda a: dispatch.gather([a, None]).sum())(jnp.ones(1)).tolist() == [1]


@pytest.mark.parametrize(
    "idle", [None, torch.tensor([]), np.zeros((4, 0, 2), bool), np.zeros((0, 3), "f8")], ids=str
)
@pytest.mark.parametrize("place", [0, 1])
def test_an_idle_member_adds_nothing(call, idle, place):
    members = [whole := torch.arange(6).reshape(2, 3)] * 2
    members[place] = idle
    for result in call("all_gather", members):
        assert content(to_device(result, "torch:cpu")) == content(whole)


def test_idle_ranks_come_and_go():
    def work(world):
        results = []
        for idle in None, 0, 1, None, 2, 2, None:
            x = None if world.rank == idle else {"ids": np.full((1, 2), world.rank), "task": "t"}
            whole, sizes = world.all_gather(x, return_sizes=True)
            assert whole["task"] == (x and "t")
            results.append((whole["ids"][:, 0].tolist(), sizes["ids"]))
        with pytest.raises(ArgumentError, match="None on every rank"):
            world.gather(None)
        return results

    everyone, without_2 = ([0, 1, 2], [1, 1, 1]), ([0, 1], [1, 1, 0])
    some = [([1, 2], [0, 1, 1]), ([0, 2], [1, 0, 1])]
    assert on_ranks(work, 3) == [[everyone, *some, everyone, without_2, without_2, everyone]] * 3


def test_an_idle_rank_takes_part_in_backward():
    def work(world):
        x = torch.ones((0,) if world.rank else (2, 2), requires_grad=True)
        return torch.autograd.grad(world.all_gather(x).sum(), x)[0].tolist()

    assert on_ranks(work) == [[[2, 2], [2, 2]], []]


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ([torch.tensor(1.5), 0.0], [torch.tensor(1.5), 1.5]),
        ([2, jnp.bfloat16(1), 0.5], [3.5, jnp.bfloat16(3.5), 3.5]),
        ([np.int8(100), True, -128], [np.int8(-27), -27, -27]),
    ],
)
def test_a_number_takes_the_dtype_of_the_tensors(call, members, expected):
    assert content(call("all_reduce", members)) == content(expected)


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ([np.int8(1), 300], "300 does not fit in int8"),
        ([np.uint8(1), -1], "-1 does not fit in uint8"),
        ([1e10, np.float16(1)], "does not fit in float16"),
        ([torch.tensor(1.0).to(torch.float8_e4m3fn), -np.inf], "does not fit"),
        ([np.int32(1), 0.5], "must share a dtype"),
        ([np.ones(2, "f4"), 0.0], "nothing is broadcast"),
    ],
)
def test_a_number_that_does_not_fit(call, members, words):
    with pytest.raises(CollectiveError, match=words):
        call("all_reduce", members)
