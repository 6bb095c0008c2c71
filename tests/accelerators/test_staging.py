"""CUDA tensors in mixed lists: pinned staging, the caller's stream, and what crosses the host."""

import jax
import numpy as np
import pytest
import torch

from collectives import UnsupportedError, device_of, dispatch, emulated, to_device
from collectives.runtime.overlap import overlapping, region_of
from collectives_torch import host
from collectives_torch.backend import TorchBackend
from tests.accelerators.pretend_streams import Event
from tests.plugins.kit import OPERATIONS_ONLY, assert_conforms
from tests.support.accelerator import Accelerator

GPUS = [f"torch:cuda:{index}" for index in range(4)]


def crossings(pretend, direction):
    return [nbytes for what, nbytes, _, _ in pretend.log if what == direction]


def test_cuda_with_jax_and_numpy_conforms(gpu):
    devices = [gpu, jax.devices()[0], "numpy", gpu]
    assert_conforms(devices, dispatch, only=("backend/", "members/"), skipping=("64", "128"))


def test_cuda_with_the_cpu_conforms(gpu):
    assert_conforms([gpu, "torch:cpu", gpu], dispatch, only=OPERATIONS_ONLY)


def test_two_levels_over_nccl_conform(gpus):
    members = [to_device(np.ones(2), device) for device in [*gpus, "numpy"]]
    steps = dispatch.explain("all_reduce", members).steps
    fan_out = "nccl" if len(gpus) > 2 else "device"
    assert [step.engine for step in steps] == ["nccl", "host", "host", fan_out]
    assert_conforms(gpus, dispatch, only="mixed/")


@pytest.mark.gpu(1)
def test_jax_on_its_gpu_conforms_beside_torch():
    if jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA build of JAX")
    devices = ["jax:gpu:0", "torch:cuda:0", "jax:gpu:0", "numpy"]
    assert_conforms(devices, dispatch, only=("backend/", "members/"), skipping=("64", "128"))


@pytest.mark.parametrize("lazy", [torch.conj, lambda z: z.conj().imag], ids=["conj", "neg"])
def test_a_download_keeps_lazy_signs(gpu, lazy):
    plain = torch.tensor([1 + 2j])
    assert to_device(lazy(to_device(plain, gpu)), "numpy").tolist() == lazy(plain).tolist()


def test_a_download_follows_the_work_on_the_callers_stream(gpu):
    tensor = to_device(np.zeros(1 << 16, np.float32), gpu)
    side = torch.cuda.Stream(tensor.device)
    side.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        tensor.fill_(7)
        on_jax, on_numpy = dispatch.broadcast(tensor, ["jax", "numpy"])
    assert (np.asarray(on_jax) == 7).all()
    assert (on_numpy == 7).all()


def test_queued_uploads_each_keep_their_own_values(gpu):
    """Staging memory that was reused too soon would give them all the last value."""
    source = np.empty(1 << 16, np.float32)
    with torch.cuda.stream(torch.cuda.Stream(gpu.removeprefix("torch:"))):
        torch.cuda._sleep(200_000_000)
        uploads = [(source.fill(value), to_device(source, gpu))[1] for value in range(8)]
        assert [x.cpu().unique().tolist() for x in uploads] == [[value] for value in range(8)]


def test_a_kind_of_device_means_the_current_one(gpus):
    for gpu in gpus:
        with torch.cuda.device(gpu.removeprefix("torch:")):
            for name in "torch:cuda", " Torch:CUDA", torch.device("cuda"):
                assert str(device_of(to_device(np.ones(1), name))) == gpu


def test_staging_is_refused_while_a_graph_is_captured(pretend):
    x, pretend.capturing = to_device(np.ones(2), GPUS[0]), True
    for tensor, device in (x, "numpy"), (np.ones(2), GPUS[0]):
        with pytest.raises(UnsupportedError, match="CUDA graph"):
            to_device(tensor, device)


def test_the_stand_in_notices_a_download_that_is_not_waited_for(pretend, monkeypatch):
    x = to_device(np.float32([1, 2]), GPUS[1]) * 3
    monkeypatch.setattr(Event, "synchronize", lambda event: None)
    assert to_device(x, "numpy").tolist() != [3, 6]


def test_pointers_are_not_addresses_on_other_devices(pretend, monkeypatch):
    """As on MPS, where buffers' handles lie close together whatever their sizes."""
    backend, tensors = TorchBackend(), [torch.zeros(64) for _ in range(2)]
    for tensor in tensors:
        tensor.untyped_storage().pretend_device = torch.device("mps", 0)
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda tensor: 4096)
    a, b = tensors
    views = a, b, a[:32], a[32:]
    regions = [region_of(backend, x, backend.describe(x)) for x in views]
    assert list(overlapping(regions, 4)) == [(0, 2), (0, 3)]
    assert backend.writable_view(a) is None
    with pytest.raises(UnsupportedError, match="cannot read memory on mps"):
        host.view(a)


def test_transfers_are_pinned_and_queued_on_the_current_streams(pretend):
    members = [to_device(np.ones(4), gpu) for gpu in GPUS[:2]]
    side, usual = torch.cuda.Stream(1), torch.cuda.current_stream("cuda:0")
    pretend.log.clear()
    with torch.cuda.stream(side):
        emulated.all_reduce(members)
    assert [(what, stream, queued) for what, _, stream, queued in pretend.log] == [
        (what, stream, True) for what in ("down", "landed", "up") for stream in (usual, side)
    ]


def test_four_gpus_and_four_other_chips_cross_the_host_once_each_way(pretend):
    with Accelerator("tpu") as tpu:
        members = [to_device(np.full(5, i, np.float32), gpu) for i, gpu in enumerate(GPUS)]
        members += [tpu.tensor(np.full(5, 10 * i, np.float32), i) for i in range(4)]
        pretend.log.clear()
        results = dispatch.all_reduce(members)
        assert crossings(pretend, "down") + tpu.downloads == [20, 20]
        assert crossings(pretend, "up") + tpu.uploads == [20, 20]
        assert pretend.nccl.calls == ["reduce", "broadcast"]
        assert dispatch.explain("all_reduce", members).host_bytes == 80
        assert [to_device(x, "numpy").tolist() for x in results] == [[66] * 5] * 8


@pytest.mark.parametrize("order", [(0, None, 1), (None, 0, None), (0, 1, 2)])
@pytest.mark.parametrize(
    "operation",
    ["all_reduce", "reduce", "reduce_scatter", "all_gather", "gather", "all_to_all", "shift"],
)
def test_host_bytes_counts_copies_between_the_cpu_and_gpus(pretend, operation, order):
    members = [to_device(np.ones(7), "torch:cpu" if i is None else GPUS[i]) for i in order]
    pretend.log.clear()
    getattr(dispatch, operation)(members)
    moved = sum(crossings(pretend, "down") + crossings(pretend, "up"))
    assert dispatch.explain(operation, members).host_bytes == moved
    assert (moved > 0) == (None in order)


def test_gradients_flow_through_two_levels(gpus):
    members = [to_device(np.float32([1, 2]), gpu).requires_grad_() for gpu in gpus]
    results = dispatch.all_reduce([*members, np.float32([5, 5])])[:-1]
    torch.autograd.backward(results, [torch.full_like(y, i + 1) for i, y in enumerate(results)])
    total = sum(range(len(gpus) + 1))
    assert [x.grad.cpu().tolist() for x in members] == [[total, total]] * len(gpus)
