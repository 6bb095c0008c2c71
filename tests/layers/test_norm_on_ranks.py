"""The fused norm on groups."""

import numpy as np
import pytest
import torch

import collectives
from collectives import ArgumentError, CollectiveError, MismatchError, UnsupportedError
from collectives.layers import all_reduce_rms_norm
from tests.layers.reference import norm_inputs
from tests.support.members import MIXES, assert_bits, dtype_of, member, members, where


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("size", [1, 2, 4, 5])
def test_ranks_get_the_bits_of_a_list(run_ranks, size, dtype):
    inputs, devices = norm_inputs(size, (6, 50), dtype), (MIXES["mixed"] * 2)[:size]

    def job(world):
        own = (member(each[world.rank], devices[world.rank]) for each in inputs)
        return all_reduce_rms_norm(*own, 0.5, group=world)

    run = run_ranks(job, size)
    for device, got, *expected in zip(devices, run.results, *all_reduce_rms_norm(*inputs, 0.5)):
        for tensor, array in zip(got, expected, strict=True):
            assert where(tensor) == device
            assert_bits(tensor, array)
    assert run.operations == ["all_reduce_rms_norm"]
    gathers = dtype != "float32" and size <= 4
    collective = "all_gather" if gathers else "all_reduce"
    assert run.traces[0][0].reason == f"{collective}, then one pass on the host"
    assert sum(run.received) == 300 * (size - 1) * (2 * size if gathers else 2 * 4)


def test_between_processes():
    inputs = norm_inputs(2, (300, 1000), "bfloat16")

    def job(world):
        return all_reduce_rms_norm(*(each[world.rank] for each in inputs), group=world)

    results = collectives.launch(job, 2, "shm", timeout=60)
    for got, expected in zip(zip(*results), all_reduce_rms_norm(*inputs)):
        assert_bits(np.stack(got), np.stack(expected))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_no_tokens(run_ranks, dtype):
    inputs = norm_inputs(2, (0, 8), dtype)
    run = run_ranks(lambda w: all_reduce_rms_norm(*(x[w.rank] for x in inputs), group=w), 2)
    assert [tensor.shape for pair in run.results for tensor in pair] == [(0, 8)] * 4


@pytest.mark.parametrize(("size", "dtype"), [(2, "float32"), (2, "float16"), (5, "float16")])
@pytest.mark.parametrize("grad", ["sum", "replicated"])
def test_gradients(run_ranks, size, dtype, grad):
    tensors, residuals, scales = norm_inputs(size, (3, 8), dtype)
    if grad == "replicated":
        residuals, scales = residuals[:1] * size, scales[:1] * size
    given = [members(each, ["torch:cpu"] * size) for each in (tensors, residuals, scales)]
    leaves = [[tensor.requires_grad_() for tensor in each] for each in zip(*given)]

    def job(world):
        normed, _ = all_reduce_rms_norm(*leaves[world.rank], group=world, grad=grad)
        return torch.autograd.grad(normed.float().sin().sum(), leaves[world.rank])

    got = run_ranks(job, size).results
    total = sum(x.double() for x in given[0])
    normed = [torch.rms_norm(total + r, [8], s.double(), 1e-6) for _, r, s in leaves]
    losses = [each.sin().sum() for each in normed]
    for rank in range(size):
        loss = sum(losses) if grad == "sum" else losses[rank]
        expected = torch.autograd.grad(loss, leaves[rank], retain_graph=True)
        tolerance = 1e-5 if dtype == "float32" else 1e-2
        torch.testing.assert_close(got[rank], expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize("fault", ["scale", "rows", "eps"])
def test_one_ranks_mistake_is_an_error_on_all_and_the_group_goes_on(run_ranks, fault, dtype):
    def job(world):
        wrong = fault if world.rank == 1 else None
        x = np.ones((3 if wrong == "rows" else 2, 4), dtype)
        scale = np.ones(5 if wrong == "scale" else 4, dtype)
        with pytest.raises(CollectiveError) as caught:
            all_reduce_rms_norm(x, x, scale, -1 if wrong == "eps" else 1e-6, group=world)
        return caught.value, world.all_reduce(1)

    for error, total in run_ranks(job, 3).results:
        assert isinstance(error, ArgumentError if fault == "eps" else MismatchError)
        assert total == 3


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("other", ["bfloat16", "float32"])
def test_ranks_whose_dtypes_differ_get_an_error(run_ranks, size, other):
    def job(world):
        x = np.ones(4, dtype_of("float16" if world.rank else other))
        with pytest.raises(MismatchError, match=f"This rank's tensor is {x.dtype}"):
            all_reduce_rms_norm(x, x, x, group=world)

    run_ranks(job, size)


def test_arguments_that_belong_to_the_other_form():
    x = np.ones(2)
    with pytest.raises(UnsupportedError, match="group must be"):
        all_reduce_rms_norm(x, x, x, group=2)
    with pytest.raises(ArgumentError, match="on a list"):
        all_reduce_rms_norm([x], [x], [x], grad="replicated")
