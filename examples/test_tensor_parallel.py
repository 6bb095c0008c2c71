"""Tensor-parallel code, tested with no processes: `pytest examples/test_tensor_parallel.py`.

The fixtures `run_ranks` and `collective_calls` come with the library.
"""

import pytest
import torch

import collectives


def parallel_mlp(group, x, up, down):
    """The code under test: a Megatron MLP, with this rank's columns of `up` and rows of `down`."""
    return group.all_reduce(torch.relu(group.replicate(x) @ up) @ down, grad="replicated")


def own(group, weight, dim):
    return weight.tensor_split(group.size, dim)[group.rank]


@pytest.fixture
def tensors():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in [(6, 8), (8, 10), (10, 8)]]


@pytest.mark.parametrize("size", [1, 2, 4])
def test_forward_takes_one_all_reduce(run_ranks, tensors, size):
    x, up, down = tensors

    run = run_ranks(lambda tp: parallel_mlp(tp, x, own(tp, up, 1), own(tp, down, 0)), size)

    torch.testing.assert_close(run.results, [torch.relu(x @ up) @ down] * size)
    assert run.operations == ["all_reduce"]
    assert sum(run.received) == 2 * (size - 1) * x.nbytes


def test_backward_takes_one_more(run_ranks, tensors):
    x, up, down = (tensor.requires_grad_() for tensor in tensors)

    def gradient(tp):
        loss = parallel_mlp(tp, x, own(tp, up, 1), own(tp, down, 0)).square().sum()
        return torch.autograd.grad(loss, x)

    run = run_ranks(gradient, 2)

    expected = torch.autograd.grad((torch.relu(x @ up) @ down).square().sum(), x)
    torch.testing.assert_close(run.results, [expected] * 2, rtol=1e-4, atol=1e-4)
    assert run.operations == ["all_reduce", "all_reduce"]


def test_a_rank_with_another_batch_fails_at_once(run_ranks, tensors):
    x, up, down = tensors

    with pytest.raises(collectives.MismatchError, match="rank 1"):
        run_ranks(lambda tp: parallel_mlp(tp, x[tp.rank :], own(tp, up, 1), own(tp, down, 0)), 2)


def test_sequence_parallelism_scatters_the_sum(collective_calls, tensors):
    x, up, down = tensors
    mesh = collectives.Mesh(2, devices=["torch:cpu"] * 2)
    shards = zip(up.tensor_split(2, 1), down.tensor_split(2, 0))
    terms = collectives.from_shards([torch.relu(x @ a) @ b for a, b in shards], mesh, "P")

    y = terms.redistribute("S[0]")

    assert [call.operation for call in collective_calls] == ["reduce_scatter"]
    torch.testing.assert_close(y.full(), torch.relu(x @ up) @ down)
