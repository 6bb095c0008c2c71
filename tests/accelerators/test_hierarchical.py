"""Mixed lists on simulated accelerators: the right values, for as few bytes as `explain` says."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import collectives
from collectives import Declined, Engine, as_dtype, dispatch, to_device
from collectives.core.operations import OPERATIONS
from collectives.testing import oracle
from tests.plugins.boxes import Offer
from tests.support.accelerator import Accelerator


@pytest.fixture(scope="module")
def registered():
    with Accelerator("gpu") as a, Accelerator("tpu") as b, Accelerator("bare", local=False) as c:
        yield a, b, c


@pytest.fixture
def sims(registered):
    for sim in registered:
        sim.reset()
    return registered


def eight(sims, rows, dtype="float32"):
    """Four members on each of two accelerators."""
    return [
        sims[i // 4].tensor(np.array(row, as_dtype(dtype)), i % 4) for i, row in enumerate(rows)
    ]


def transfers(sims):
    return sum(len(sim.downloads) for sim in sims), sum(len(sim.uploads) for sim in sims)


def values(tensor):
    return tensor if isinstance(tensor, np.ndarray) else Accelerator.values(tensor)


@pytest.mark.parametrize(
    ("operation", "options", "downloads", "uploads"),
    [
        ("all_reduce", {}, 2, 2),
        ("all_reduce", {"op": "max"}, 2, 2),
        ("all_reduce", {"op": "mean", "weights": range(8)}, 2, 2),
        ("all_reduce", {"dtype": "float64"}, 2, 2),
        ("all_reduce", {"deterministic": True}, 8, 8),
        ("all_reduce", {"route": "emulated"}, 8, 8),
        ("reduce", {"root": 6}, 2, 1),
        ("reduce_scatter", {}, 2, 8),
        ("all_gather", {}, 8, 2),
        ("all_to_all", {}, 8, 8),
        ("shift", {}, 8, 8),
    ],
)
def test_transfers(sims, operation, options, downloads, uploads):
    members = eight(sims, np.ones((8, 16)))
    getattr(dispatch, operation)(members, **options)
    assert transfers(sims) == (downloads, uploads)
    counted = sum(sim.host_bytes for sim in sims)
    assert dispatch.explain(operation, members, **options).host_bytes == counted


def test_a_broadcast_uploads_only_to_other_backends(sims):
    gpu, tpu, _ = sims
    dispatch.broadcast(gpu.tensor(np.ones(4), 2), gpu.devices() + tpu.devices())
    assert (gpu.downloads, gpu.uploads, tpu.uploads) == ([32], [], [32])


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_list_on_one_accelerator_never_touches_the_host(sims, operation):
    members = eight(sims, np.ones((4, 8)))
    one = OPERATIONS[operation].senders == "one"
    arguments = (members[0], sims[0].devices()) if one else (members,)
    getattr(dispatch, operation)(*arguments)
    assert dispatch.explain(operation, *arguments).host_bytes == sims[0].host_bytes == 0


@pytest.mark.parametrize("deterministic", [False, True])
def test_all_downloads_start_before_any_is_waited_for(sims, deterministic):
    sims[1].events = sims[0].events
    dispatch.all_reduce(eight(sims, np.ones((8, 2))), deterministic=deterministic)
    count = 8 if deterministic else 2
    assert sims[0].events == ["start"] * count + ["wait"] * count


@pytest.mark.parametrize(
    ("dtype", "op", "rows", "want"),
    [
        ("float16", "mean", [40000] * 8, 40000),
        ("float16", "sum", [40000] * 4 + [-40000] * 3 + [-39968], 32),
        ("float16", "prod", [256] * 4 + [1 / 256] * 4, 1),
        ("bfloat16", "sum", [256, 1, 1, 1, 1, 0, 0, 0], 260),
        ("float8_e4m3fn", "mean", [448] * 8, 448),
        ("int8", "mean", [100, 90] * 4, 95),
    ],
)
def test_narrow_types_do_not_overflow_on_the_way(sims, dtype, op, rows, want):
    assert [values(x) for x in dispatch.all_reduce(eight(sims, rows, dtype), op)] == [want] * 8


def test_deterministic_gives_the_order_of_the_members(sims):
    members = eight(sims, [1e8, 0, 0, 0, 1, 1, 1, 0])
    members[3], members[7] = members[7], sims[0].tensor(np.float32(-1e8))
    assert values(dispatch.all_reduce(members)[0]) == 3
    assert values(dispatch.all_reduce(members, deterministic=True)[0]) == 0


def test_members_of_weight_zero_are_ignored_in_either_level(sims):
    members = eight(sims, [np.nan] * 4 + [2, np.inf, 8, np.nan])
    results = dispatch.all_reduce(members, "mean", weights=[0, 0, 0, 0, 2, 0, 1, 0])
    assert list(map(values, results)) == [4] * 8


def test_members_are_not_reduced_into_something_larger(sims):
    members = [*eight(sims, np.ones((2, 10)), "float8_e5m2"), np.ones(10, as_dtype("float8_e5m2"))]
    dispatch.all_reduce(members)
    assert sims[0].downloads == [10, 10]


def test_a_plugins_engine_serves_as_the_first_level(sims):
    bare = sims[2]

    class OnChip(Engine):
        name, backends, operations, reductions = "on-chip", ["bare"], ["reduce"], ["sum"]

        def prepare(self, call):
            if call.leaf.dtype != np.float32:
                return Declined("it only adds float32")
            index = call.leaf.targets[0].device.index
            return lambda tensors: [bare.tensor(sum(map(values, tensors)), index)]

    collectives.register(plugin := Offer(OnChip()))
    try:
        for dtype in "float32", "float64":
            members = [*(bare.tensor(np.ones(1, dtype), i) for i in range(3)), np.ones(1, dtype)]
            assert dispatch.all_reduce(members)[-1] == 4
    finally:
        collectives.unregister(plugin)
    assert bare.downloads == [4, 8, 8, 8]


def test_leaves_whose_sources_lie_apart_each_fan_out_their_own_way(sims):
    tree = {"near": sims[0].tensor([1], 3), "far": np.array([2])}
    for result in dispatch.broadcast(tree, [*sims[0].devices()[:2], "numpy"]):
        assert (values(result["near"]), values(result["far"])) == (1, 2)


PLACES = ["numpy", "bare:chip:0", "bare:chip:1", *(f"{x}pu:chip:{i}" for x in "gt" for i in (0, 1))]
DTYPES = ["float32", "bfloat16", "float16", "int32", "int8", "complex64"]


@st.composite
def calls(draw):
    """Trees whose leaves each have a dtype and places of their own, and exact small values."""
    operation, count = draw(st.sampled_from(list(OPERATIONS))), draw(st.integers(2, 6))
    row, options = OPERATIONS[operation], {}
    places = st.lists(st.sampled_from(PLACES), min_size=count, max_size=count)
    usual, dtypes = draw(places), draw(st.lists(st.sampled_from(DTYPES), min_size=1, max_size=4))
    if row.combine == "fold":
        ordered = [] if "complex64" in dtypes else ["min", "max"]
        options["op"] = draw(st.sampled_from(["sum", "prod", "mean", *ordered]))
        if options["op"] == "mean" and draw(st.booleans()):
            options["weights"] = [2, 0, 1, 0.5, 3, 0][:count]
    if row.rooted:
        options["root"] = draw(st.integers(0, count - 1))
    if row.combine == "join" and not row.splits:
        options["stack"] = draw(st.booleans())
    if operation in ("reduce_scatter", "all_gather", "gather", "scatter"):
        options["dim"] = draw(st.integers(0, 1))
    random, leaves = np.random.default_rng(draw(st.integers(0, 99))), []
    for dtype in dtypes:
        shape = (count, draw(st.integers(0, 7)), 2)
        arrays = list(random.integers(1, 4, shape).astype(as_dtype(dtype)))
        leaves.append((arrays, draw(st.just(usual) | places)))
    return operation, options, usual, leaves


@settings(max_examples=250)
@given(calls(), st.booleans(), st.booleans())
def test_any_call_gives_the_oracles_values_for_the_bytes_explained(
    registered, call, cast, in_place
):
    operation, options, devices, leaves = call
    row = OPERATIONS[operation]
    trees = [list(tree) for tree in zip(*(map(to_device, *leaf) for leaf in leaves))]
    more = {"dtype": "complex128"} if cast and options.get("op") not in ("min", "max") else {}
    if in_place and not more and operation == "all_reduce":
        more["out"] = trees
    arguments = (trees[0], devices) if row.senders == "one" else (trees,)
    for sim in registered:
        sim.reset()
    results = getattr(dispatch, operation)(*arguments, **options, **more)
    explanation = dispatch.explain(operation, *arguments, **options, **more)
    assert explanation.host_bytes == sum(sim.host_bytes for sim in registered)

    results = {options["root"]: results} if row.rooted else dict(enumerate(results))
    for k, (arrays, places) in enumerate(leaves):
        arrays = [array.astype(more.get("dtype", array.dtype)) for array in arrays]
        given = (arrays[0], devices) if row.senders == "one" else (arrays,)
        want = getattr(oracle, operation)(*given, **options)
        for member, tree in results.items():
            home = (devices if row.senders == "one" else places)[member]
            assert str(collectives.device_of(tree[k])) == home
            expected = want if row.rooted else want[member]
            assert values(tree[k]).dtype == expected.dtype
            # NumPy divides a complex number by multiplying, which may change the last bit.
            wide = [x.astype(np.complex128) for x in (values(tree[k]), expected)]
            np.testing.assert_allclose(*wide, rtol=2e-7, strict=True)
