"""Members that are trees."""

import collections
import types

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from collectives import CollectiveError, Dispatcher, MismatchError, dispatch
from collectives.runtime import buckets, trees
from tests.support.calls import FOLDS, OPERATIONS, arguments, as_list, expected_results, receiving
from tests.support.members import MIXES, assert_results, member, random_bits, random_values

Pair = collections.namedtuple("Pair", "first second")
Swapped = collections.namedtuple("Swapped", "second first")
LEAVES = {
    "weight": ("float32", (6, 3)),
    "bias": ("float32", (3,)),
    "half": ("bfloat16", (3, 1)),
    "bytes": ("int8", (9,)),
    "wave": ("complex64", (3,)),
    "large": ("float32", (3, 30_000)),
}
WAYS = {
    "mixed": (dispatch, MIXES["mixed"]),
    "lax": (Dispatcher(engines=["lax", "device"]), MIXES["jax-many"]),
    "device": (Dispatcher(engines=["device"]), MIXES["torch"]),
}


def check_trees(ops, operation, devices, leaves, use_out=False, **options):
    """Members list their keys in different orders. `leaves` has each key's arrays."""
    trees = [
        collections.OrderedDict(
            (key, member(leaves[key][i], device)) for key in np.roll([*leaves], i).tolist()
        )
        for i, device in enumerate(devices)
    ]
    given = arguments(operation, trees, devices)
    expected = {
        key: expected_results(operation, arrays, devices, options) for key, arrays in leaves.items()
    }
    places = receiving(operation, devices, options)
    if use_out:
        out = [
            {
                key: None if "jax" in place else member(np.zeros_like(expected[key][i]), place)
                for key in leaves
            }
            for i, place in enumerate(places)
        ]
        options["out"] = out if len(places) > 1 else out[0]
    results = as_list(operation, getattr(ops, operation)(*given, **options))
    for key in leaves:
        column = [result and result[key] for result in results]
        assert_results(column, expected[key], places, any_nan=operation in FOLDS)
        if use_out:
            assert all(x[key] is None or x[key] is y for x, y in zip(out, column))
    return ops.explain(operation, *given, **options), results


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_operation(rng, way, operation):
    ops, devices = WAYS[way]
    make = random_values if operation in FOLDS else random_bits
    leaves = {
        key: [make(rng, shape, dtype) for _ in devices] for key, (dtype, shape) in LEAVES.items()
    }
    how, _ = check_trees(ops, operation, devices, leaves)
    check_trees(ops, operation, devices, leaves, use_out=True)
    # The large leaf travels alone. A move packs the rest together, and a fold those of one dtype.
    calls = 1 if way == "mixed" else 5 if operation in FOLDS else 2
    assert [step.action for step in how.steps].count(operation) == calls


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("operation", "options"),
    [
        ("all_gather", {"dim": -1}),
        ("gather", {"root": 1, "dim": -1}),
        ("all_to_all", {"split_dim": -1, "concat_dim": -1}),
        ("all_to_all", {"split_dim": 0, "concat_dim": 1}),
    ],
)
def test_ragged_leaves(rng, way, operation, options):
    ops, devices = WAYS[way]
    leaves = {
        dtype: [random_bits(rng, (2, length), dtype) for length in lengths]
        for dtype, lengths in {"bool": [1, 0, 4], "float16": [3, 5, 0], "int32": [2, 2, 1]}.items()
    }
    check_trees(ops, operation, devices, leaves, **options)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("operation", "options"),
    [
        ("all_gather", {"stack": True}),
        ("shift", {"wrap": False}),
        ("all_reduce", {"op": "mean", "weights": [1, 0, 3]}),
    ],
)
def test_scalar_leaves(rng, way, operation, options):
    ops, devices = WAYS[way]
    leaves = {key: [random_values(rng, (), "float32") for _ in devices] for key in "abc"}
    check_trees(ops, operation, devices, leaves, **options)


@pytest.mark.parametrize("operation", ["all_reduce", "gather", "scatter"])
def test_many_leaves(rng, operation):
    leaves = {str(i): [random_bits(rng, (i % 7,), "int16") for _ in range(3)] for i in range(150)}
    check_trees(dispatch, operation, MIXES["mixed"], leaves, use_out=True)


def test_buckets_are_bounded_and_their_results_own_their_memory(rng, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 100)
    leaves = {str(i): [random_values(rng, (10,), "float32") for _ in range(3)] for i in range(7)}
    how, results = check_trees(Dispatcher(engines=["device"]), "all_reduce", MIXES["torch"], leaves)
    assert [step.action for step in how.steps].count("pack") == 3
    assert {x.untyped_storage().nbytes() for tree in results for x in tree.values()} == {40}


class Frozen(collections.abc.Mapping):
    def __init__(self, items):
        self._items = dict(items)

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


def test_each_result_keeps_its_members_containers_and_key_order():
    trees = [
        {"b": Pair(1, [2, None]), "a": 10},
        collections.OrderedDict(a=20, b=Swapped(second=(4, None), first=3)),
        Frozen({"b": types.MappingProxyType({"second": [6, None], "first": 5}), "a": 30}),
    ]
    plain, ordered, frozen = dispatch.all_reduce(trees)
    assert list(plain.items()) == [("b", Pair(9, [12, None])), ("a", 60)]
    assert list(ordered.items()) == [("a", 60), ("b", Swapped((12, None), 9))]
    assert [type(x) for x in (plain, ordered, frozen, frozen["b"], ordered["b"])] == [
        dict, collections.OrderedDict, Frozen, types.MappingProxyType, Swapped
    ]  # fmt: skip
    assert list(frozen["b"].items()) == [("second", [12, None]), ("first", 9)]


def test_dicts_that_differ_only_in_order():
    results = dispatch.all_reduce([{"a": 1, "b": 10}, {"b": 20, "a": 2}])
    assert [list(tree.items()) for tree in results] == [
        [("a", 3), ("b", 30)],
        [("b", 30), ("a", 3)],
    ]


def test_trees_without_leaves():
    assert dispatch.all_reduce([{}, {}]) == [{}, {}]
    assert dispatch.all_gather([{"a": None}] * 2, out=[{"a": None}, None]) == [{"a": None}] * 2
    assert dispatch.shift([{"a": 1}], wrap=False) == [None]


def model(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
    layers[2].weight = layers[0].weight
    layers[1].num_batches_tracked += 10 * seed
    return torch.nn.Sequential(*layers)


@pytest.mark.parametrize("ops", [dispatch, Dispatcher(engines=["device"])])
def test_state_dicts_load_and_tied_weights_are_reduced_once(ops):
    models = [model(1), model(2)]
    total = (models[0][0].weight + models[1][0].weight).detach()
    states = [each.state_dict() for each in models]
    merged, mean = model(3), ops.reduce(states, "mean")
    merged.load_state_dict(mean)
    assert mean._metadata == states[0]._metadata
    assert torch.equal(merged[2].weight, total / 2)
    assert merged[1].num_batches_tracked == 15
    assert ops.all_reduce(states, out=states) is states
    assert all(torch.equal(each[2].weight, total) for each in models)


def test_leaves_tied_in_one_member_only():
    tied, other = np.float32([1]), np.float32([5])
    trees = [{"a": tied, "b": tied, "c": other}, {key: jnp.float32([2]) for key in "abc"}]
    results = dispatch.all_reduce(trees, out=[trees[0], None])
    assert (tied, other, results[1]["a"], results[1]["b"]) == (3, 7, 3, 3)
    trees[1]["b"] = jnp.float32([4])
    with pytest.raises(MismatchError, match=r"out\[0\]\['a'\] and out\[0\]\['b'\] are one tensor"):
        dispatch.all_reduce(trees, out=[trees[0], None])
    assert (tied, other) == (3, 7)


def test_a_members_leaves_may_lie_on_different_devices():
    places = {"lax": MIXES["jax-many"], "host": MIXES["torch"], "mixed": MIXES["mixed"]}
    trees = [
        {key: member(np.float32([i]), places[key][i]) for key in places} | {"step": i}
        for i in range(3)
    ]
    results = dispatch.all_reduce(trees)
    for key, devices in places.items():
        assert_results([tree[key] for tree in results], [np.float32([3])] * 3, devices)
    how = dispatch.explain("all_reduce", trees)
    assert (how.route, how.engine) == ("emulated", "host+lax")


GOOD = {"a": np.zeros(2), "z": {"w": np.zeros(3)}}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": np.ones(2), "z": {}}, r"member 0 has a value at \['z'\]\['w'\], but member 1"),
        ({**GOOD, "extra": 1}, r"member 1 has a value at \['extra'\], but member 0"),
        ({**GOOD, "extra": None}, r"member 1 has None at \['extra'\]"),
        ({**GOOD, "z": {"w": None}}, r"a value at \['z'\]\['w'\], but member 1 has None there"),
        ({**GOOD, "z": np.ones(3)}, r"\['z'\]\['w'\]"),
        (np.ones(2), r"member 0 has a value at \['a'\]"),
        ({"a": np.ones(2), "z": {"w": np.ones(4)}}, r"\['z'\]\['w'\]: member 1 .*\(4,\).*\(3,\)"),
        ({"a": np.ones(2), "z": {"w": torch.ones(3)}}, r"\['z'\]\['w'\]: .*float32.*float64"),
    ],
)
def test_mismatches_give_the_path_before_any_write(other, message):
    with pytest.raises(MismatchError, match=message):
        dispatch.all_reduce([GOOD, other], out=[GOOD, None])
    assert not GOOD["a"].any()


def test_a_missing_gradient_is_named_on_either_member():
    unused, used = {"w": None}, {"w": torch.ones(1)}
    with pytest.raises(MismatchError, match=r"member 0 has None there.*zeros"):
        dispatch.all_reduce([unused, used])
    with pytest.raises(MismatchError, match=r"member 1 has None there.*zeros"):
        dispatch.all_reduce([used, unused])


MODEL = torch.nn.Linear(1, 1)


@pytest.mark.parametrize(
    ("member", "advice"),
    [
        (MODEL, r"Linear. Pass its state_dict\(\)"),
        (MODEL.parameters(), "generator. Make a plain list"),
        (MODEL.state_dict().values(), "odict_values. Make a plain list"),
        ({"steps": range(2)}, "range. Make a plain list"),
    ],
)
def test_what_is_no_tree_is_refused_with_what_to_pass(member, advice):
    with pytest.raises(TypeError, match=advice):
        dispatch.broadcast(member, ["torch:cpu"])


def test_bad_leaves_and_bad_out_give_the_path():
    with pytest.raises(CollectiveError, match=r"member 1 at \['z'\]\['w'\]: .*type object"):
        dispatch.all_reduce([GOOD, {**GOOD, "z": {"w": object()}}])
    with pytest.raises(MismatchError, match=r"result has a value at \['z'\]\['w'\], but out\[0\]"):
        dispatch.all_reduce([GOOD], out=[{"a": np.zeros(2)}])
    with pytest.raises(MismatchError, match=r"out\['a'\]: its shape"):
        dispatch.reduce([GOOD], out={"a": np.zeros(5), "z": None})


def test_depth_and_cycles():
    deep = 1
    for _ in range(100):
        deep = [deep]
    assert dispatch.reduce([deep]) == deep
    with pytest.raises(CollectiveError, match="member 0 is nested more than 100 deep"):
        dispatch.reduce([[deep]])
    cycle = {"leaves": [0.0] * 100_000}
    cycle["self"] = cycle["again"] = Frozen({"up": cycle})
    with pytest.raises(CollectiveError, match="member 1 contains itself"):
        dispatch.reduce([1, cycle])


@pytest.mark.parametrize(
    ("op", "numbers", "expected"),
    [
        ("sum", [1, 2], 3),
        ("sum", [1, 2.5], 3.5),
        ("sum", [2**63, 2**64, True], 3 * 2**63 + 1),
        ("prod", [2, 1j], 2j),
        ("mean", [1, 2], 1.5),
        ("mean", [2, 2], 2.0),
        ("max", [3, 2.5], 3.0),
        ("min", [0.0, -0.0], -0.0),
        ("min", [1, float("nan"), 0], float("nan")),
        ("any", [False, True], True),
        ("xor", [6, 3], 5),
    ],
)
def test_python_numbers_behave_as_in_python(op, numbers, expected):
    assert repr(dispatch.all_reduce(numbers, op)) == repr([expected] * len(numbers))


def test_python_numbers_in_moves():
    assert repr(dispatch.shift([1, 2.5, 2**70])) == repr([2**70, 1, 2.5])
    assert dispatch.gather([1, 2.5], stack=True).tolist() == [1, 2.5]
    (tree,) = dispatch.broadcast({"step": 7, "w": np.float32([1])}, ["jax:cpu:1"])
    assert repr(tree["step"]) == "7"
    assert dispatch.broadcast(7, ["torch:cpu"]) == [torch.tensor(7)]
    with pytest.raises(CollectiveError, match="does not fit in an int64"):
        dispatch.gather([2**70], stack=True)


def test_python_numbers_in_place():
    trees = [{"loss": 1.0, "w": np.ones(1)}, {"loss": 3, "w": np.ones(1)}]
    assert dispatch.all_reduce(trees, out=trees) is trees
    assert trees == [{"loss": 4.0, "w": 2}] * 2
    with pytest.raises(CollectiveError, match=r"out\[0\]\['first'\] is a Python number"):
        dispatch.all_reduce([Pair(1, 2)], out=[Pair(1, None)])


def test_bool_leaves_pass_through_a_mean_if_all_agree():
    trees = [
        {"a": np.float32([i]), "flag": True, "mask": member([True, False], device)}
        for i, device in enumerate(MIXES["mixed"])
    ]
    mean = dispatch.reduce(trees, "mean")
    assert (mean["a"], mean["flag"], mean["mask"].tolist()) == (1, True, [True, False])
    trees[2]["mask"] = np.array([True, True])
    with pytest.raises(MismatchError, match=r"member 2 differs .*\['mask'\]"):
        dispatch.reduce(trees, "mean", out=trees[0])
    assert trees[0]["a"] == 0
    assert dispatch.reduce(trees, "mean", weights=[1, 1, 0], root=2)["mask"].tolist() == [
        True,
        False,
    ]


def test_members_cannot_share_the_dict_that_takes_their_numbers():
    out = [{"n": 0}] * 2
    with pytest.raises(
        CollectiveError, match=r"out\[0\]\['n'\] and out\[1\]\['n'\] are in one dict"
    ):
        dispatch.shift([{"n": 1}, {"n": 2}], out=out)
    assert out[0] == {"n": 0}


def test_numbers_in_place_list_the_paths_once(monkeypatch):
    """Once for each number took quadratic time."""
    asked, paths_of = [], trees.paths_of
    monkeypatch.setattr(trees, "paths_of", lambda each: asked.append(each) or paths_of(each))
    counts = [dict.fromkeys(range(100), rank) for rank in (1, 2)]
    dispatch.all_reduce(counts, out=counts)
    assert counts == [dict.fromkeys(range(100), 3)] * 2
    assert len(asked) == 1
