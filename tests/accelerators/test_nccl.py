"""The `nccl` engine, and the `device` engine where NCCL cannot give the meaning."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import collectives
from collectives import Dispatcher, as_dtype, dispatch, to_device
from tests.plugins.kit import OPERATIONS_ONLY, assert_conforms

nccl_only = Dispatcher(["nccl"])
DECLINED = (
    *("/gather", "all_to_all", "/scatter", "shift", "nan_wins", "deterministic"),
    *("reductions[uint16", "reductions[uint32", "reductions[uint64", "reductions[float8"),
)


def spread(gpus, shape=(12, 2), dtype="float32"):
    """Distinct small integers, whose sums are exact in any order."""
    base = np.arange(np.prod(shape, dtype=int)).reshape(shape) % 5
    return [to_device(np.asarray(base + i, as_dtype(dtype)), gpu) for i, gpu in enumerate(gpus)]


def values(tensor):
    return to_device(tensor.detach(), "numpy")


def test_nccl_alone_conforms(gpus):
    assert_conforms(gpus, nccl_only, only="members/", skipping=DECLINED)


def test_the_router_conforms_on_distinct_gpus(gpus):
    assert_conforms(gpus, dispatch, only=(*OPERATIONS_ONLY, "members/nan_wins", "repeated/"))


def test_nccl_conforms_with_one_member(gpu):
    skipping = (*DECLINED, "mismatches", "broadcast")
    assert_conforms([gpu], nccl_only, only="members/", skipping=skipping)


def test_a_repeated_gpu_conforms(gpu):
    explanation = dispatch.explain("all_reduce", spread([gpu, gpu]))
    assert (explanation.route, explanation.engine) == ("native", "device")
    assert "two members share a GPU" in explanation.reason
    assert_conforms([gpu] * 3, dispatch, only="members/")


@pytest.mark.parametrize(
    ("operation", "dtype", "options", "engine", "reason"),
    [
        ("all_reduce", "float32", {}, "nccl", ""),
        ("all_reduce", "float16", {"op": "mean"}, "nccl", ""),
        ("all_reduce", "int16", {"op": "max"}, "nccl", ""),
        ("all_reduce", "bool", {"op": "any"}, "nccl", ""),
        ("all_reduce", "complex64", {}, "nccl", ""),
        ("reduce", "bfloat16", {"root": 1}, "nccl", ""),
        ("reduce_scatter", "int64", {}, "nccl", ""),
        ("all_gather", "uint16", {"dim": 1}, "nccl", ""),
        ("all_reduce", "float32", {"op": "max"}, "device", "drop NaN"),
        ("all_reduce", "int32", {"op": "mean"}, "device", "wraps"),
        ("all_reduce", "int32", {"op": "and"}, "device", "bitwise"),
        ("all_reduce", "bool", {"op": "xor"}, "device", "has no 'xor'"),
        ("all_reduce", "complex64", {"op": "prod"}, "device", "complex product"),
        ("all_to_all", "float32", {}, "device", "has no all_to_all"),
        ("all_reduce", "float8_e5m2", {}, "host", "cannot reduce float8_e5m2"),
        ("all_reduce", "float32", {"deterministic": True}, "host", "deterministic"),
    ],
)
def test_the_route(gpus, operation, dtype, options, engine, reason):
    explanation = dispatch.explain(operation, spread(gpus, dtype=dtype), **options)
    assert explanation.engine == engine
    assert reason in explanation.reason
    assert (explanation.host_bytes == 0) == (engine != "host")


def test_one_copy_makes_no_communicator(pretend):
    (source,) = spread(["torch:cuda:0"])
    for gpu in "torch:cuda:0", "torch:cuda:1":
        assert values(to_device(source, gpu)).tolist() == values(source).tolist()
    assert not pretend.nccl.communicators


def test_a_build_without_nccl_uses_device_copies(pretend, monkeypatch):
    monkeypatch.delattr(torch._C, "_nccl_all_reduce")
    explanation = dispatch.explain("all_reduce", spread(["torch:cuda:0", "torch:cuda:1"]))
    assert explanation.engine == "device"
    assert "this build of torch has no NCCL" in explanation.reason


@pytest.mark.parametrize("home", [0, -1])
def test_a_broadcast_comes_from_its_source_wherever_that_is_listed(gpus, home):
    source = to_device(np.int16([[1, 2, 3], [4, 5, 6]]), gpus[home]).T
    for targets in gpus, [gpu for gpu in gpus if gpu != gpus[home]]:
        results = nccl_only.broadcast(source, targets)
        assert [str(collectives.device_of(x)) for x in results] == targets
        assert all(values(x).tolist() == [[1, 4], [2, 5], [3, 6]] for x in results)


@pytest.mark.parametrize("lazy", [torch.conj, lambda z: z.conj().imag], ids=["conj", "neg"])
def test_lazy_signs_count(gpus, lazy):
    plain = [torch.tensor([complex(1, i + 1)]) for i in range(len(gpus))]
    members = [lazy(to_device(z, gpu)) for z, gpu in zip(plain, gpus)]
    want = [lazy(z).item() for z in plain]
    assert values(nccl_only.all_reduce(members)[0]).tolist() == [sum(want)]
    assert values(nccl_only.all_gather(members)[0]).tolist() == want
    assert values(nccl_only.broadcast(members[0], gpus)[-1]).tolist() == want[:1]


def test_any_stores_true_as_one(gpus):
    results = nccl_only.all_reduce([to_device(np.array([True, False]), g) for g in gpus], "any")
    assert values(results[0]).view(np.uint8).tolist() == [1, 0]


@pytest.mark.parametrize("operation", ["all_reduce", "reduce_scatter", "all_gather"])
def test_results_have_resizable_storage_of_their_own_size(gpus, operation):
    trees = [{"a": a, "b": b} for a, b in zip(spread(gpus), spread(gpus))]
    run = getattr(dispatch, operation)
    for result in run(spread(gpus))[0], *run(trees)[0].values():
        assert result.is_contiguous()
        assert result.untyped_storage().nbytes() == result.nbytes
        assert result.untyped_storage().resizable()


@pytest.mark.parametrize(
    ("operation", "calls"), [("all_reduce", 2), ("reduce_scatter", 2), ("all_gather", 1)]
)
def test_the_small_leaves_of_a_tree_share_buckets(gpus, operation, calls):
    dtypes = ["float32", "int64"] * 10
    columns = [spread(gpus, (12, k + 1), dtype) for k, dtype in enumerate(dtypes)]
    trees = [list(leaves) for leaves in zip(*columns)]
    steps = dispatch.explain(operation, trees).steps
    assert [step.action for step in steps if step.engine == "nccl"] == [operation] * calls
    results = getattr(dispatch, operation)(trees)
    for k, column in enumerate(columns):
        for got, want in zip(results, getattr(dispatch, operation)(list(map(values, column)))):
            np.testing.assert_array_equal(values(got[k]), want, strict=True)


def test_a_weighted_tree_passes_its_flags_and_counts_exactly(gpus):
    trees = [
        to_device({"w": np.float16([value]), "v": np.float16([1]), "n": np.int64([2**62 + 1])}, gpu)
        | {"on": to_device(np.array(True), gpu)}
        for value, gpu in zip([40000, 60000, np.nan, np.nan], gpus)
    ]
    weights = [3, 1, 0, 0][: len(gpus)]
    assert "nccl" in dispatch.explain("all_reduce", trees, "mean", weights=weights).engine
    for result in dispatch.all_reduce(trees, "mean", weights=weights):
        got = {key: values(leaf).tolist() for key, leaf in result.items()}
        assert got == {"w": [float(np.float16(45000))], "v": [1], "n": [2**62 + 1], "on": True}


CALLS = {
    "all_reduce": lambda xs, devices: dispatch.all_reduce(xs),
    "mean": lambda xs, devices: dispatch.all_reduce(xs, "mean", weights=[3, 1, 0, 4][: len(xs)]),
    "max": lambda xs, devices: dispatch.all_reduce(xs, "max"),
    "prod": lambda xs, devices: dispatch.all_reduce(xs, "prod"),
    "reduce": lambda xs, devices: [dispatch.reduce(xs, root=1)],
    "reduce_scatter": lambda xs, devices: dispatch.reduce_scatter(xs),
    "all_gather": lambda xs, devices: dispatch.all_gather(xs, 1),
    "all_to_all": lambda xs, devices: dispatch.all_to_all(xs, 0, 1),
    "broadcast": lambda xs, devices: dispatch.broadcast(xs[-1], devices),
    "tree": lambda xs, devices: [a * b for a, b in dispatch.all_reduce([(x, x[0]) for x in xs])],
}


@pytest.mark.parametrize("name", CALLS)
def test_gradients_equal_those_on_the_cpu(gpus, name):
    def gradients(devices):
        members = [x.requires_grad_() for x in spread(devices)]
        results = CALLS[name](members, devices)
        seeds = [torch.full_like(y, 1 + i).cumsum(0) for i, y in enumerate(results)]
        found = torch.autograd.grad(results, members, seeds, materialize_grads=True)
        assert [x.device for x in found] == [x.device for x in members]
        return list(map(values, found))

    np.testing.assert_allclose(gradients(gpus), gradients(["torch:cpu"] * len(gpus)), rtol=1e-6)


def test_the_backward_pass_runs_on_nccl_too(pretend):
    members = [x.requires_grad_() for x in spread(["torch:cuda:0", "torch:cuda:1"])]
    torch.autograd.backward([result.sum() for result in dispatch.all_gather(members)])
    assert pretend.nccl.calls == ["all_gather", "reduce_scatter"]
    assert [values(x.grad).tolist() for x in members] == [[[2, 2]] * 12] * 2


def test_reductions_share_one_communicator_in_any_order(pretend):
    for order in permutations(range(3)):
        members = spread([f"torch:cuda:{index}" for index in order])
        dispatch.all_reduce(members)
        assert dispatch.reduce(members, root=1).device == members[1].device
    assert pretend.nccl.communicators == {(0, 1, 2)}


def test_threads_take_turns(gpus):
    members = spread(gpus)
    want = sum(map(values, members))

    modes = _get_current_dispatch_mode_stack()  # pretend devices are one, and each thread's own

    def work(_):
        with copy.copy(modes[0]) if modes else contextlib.nullcontext():
            return [values(nccl_only.all_reduce(members)[0]) for _ in range(20)]

    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(list(threads.map(work, range(4))), [[want] * 20] * 4)
