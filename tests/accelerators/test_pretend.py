"""The stand-ins are as strict and as quirky as the real things. Real GPUs run the same tests."""

import pytest
import torch
from torch.cuda import nccl

from collectives import to_device


def members(gpus, rows, dtype=torch.float32):
    return [to_device(torch.tensor(row, dtype=dtype), gpu) for row, gpu in zip(rows, gpus)]


def test_all_reduce_overwrites_its_inputs(gpus):
    tensors = members(gpus, [[1, 2], [10, 20]])
    nccl.all_reduce(tensors)
    assert [x.cpu().tolist() for x in tensors] == [[11, 22]] * 2


def test_max_drops_nan(gpus):
    tensors = members(gpus, [[float("nan"), 2], [1, float("nan")]])
    nccl.all_reduce(tensors, op=2)
    assert tensors[0].cpu().tolist() == [1, 2]


def test_a_sum_of_bools_leaves_bytes_above_one(gpus):
    tensors = members(gpus, [[True], [True]], torch.bool)
    nccl.all_reduce(tensors)
    assert tensors[0].view(torch.uint8).cpu().tolist() == [2]


def test_a_sum_of_halves_overflows(gpus):
    tensors = members(gpus, [[40000], [40000]], torch.float16)
    nccl.all_reduce(tensors)
    assert tensors[0].cpu().isinf().all()


def test_lazy_signs_are_ignored(gpus):
    tensors = [torch._neg_view(x) for x in members(gpus, [[1], [2]])]
    outputs = members(gpus, [[0], [0]])
    nccl.all_reduce(tensors, outputs)
    assert outputs[0].cpu().tolist() == [3]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda a, b: [a, a],
        lambda a, b: [a, b.cpu()],
        lambda a, b: [a, b.double()],
        lambda a, b: [a, b[:2]],
        lambda a, b: [a[::2], b[::2]],
        lambda a, b: [a.to(torch.int16), b.to(torch.int16)],
        lambda a, b: [a.to(torch.complex64), b.to(torch.complex64)],
    ],
    ids=["one device", "cpu", "dtypes", "sizes", "strided", "int16", "complex"],
)
def test_bad_lists_are_refused(gpus, spoil):
    tensors = spoil(*members(gpus, [[1, 2, 3, 4]] * 2))
    with pytest.raises(RuntimeError):
        nccl.all_reduce(tensors)


def test_kernels_do_not_span_devices(gpus):
    a, b = members(gpus, [[1], [2]])
    with pytest.raises(RuntimeError, match="device"):
        a + b


def test_broadcast_ignores_its_root(pretend):
    """As in torch up to 2.13. Later ones mend it, so real devices do not run this."""
    tensors = members(["torch:cuda:0", "torch:cuda:1"], [[1], [2]])
    nccl.broadcast(tensors, root=1)
    assert tensors[1].cpu().tolist() == [1]


def test_a_download_lands_only_when_its_own_stream_is_waited_for(pretend):
    (source,) = members(["torch:cuda:1"], [[1, 2]])
    target = torch.empty(2, pin_memory=True).copy_(source, non_blocking=True)
    torch.cuda.current_stream("cuda:0").synchronize()
    assert target.tolist() != [1, 2]
    torch.cuda.current_stream("cuda:1").synchronize()
    assert target.tolist() == [1, 2]
