"""A test that takes `gpus` or `gpu` runs twice: on pretend devices, and, marked, on real ones."""

import pytest
import torch

from tests.accelerators.pretend_cuda import PretendCuda
from tests.accelerators.pretend_nccl import PretendNccl
from tests.support.accelerator import Accelerator


@pytest.fixture
def pretend(monkeypatch):
    cuda = PretendCuda(4)
    cuda.nccl = PretendNccl()
    cuda.install(monkeypatch)
    cuda.nccl.install(monkeypatch)
    # A plugin's coming and going drops the cached plans and device names, pretend or real.
    with Accelerator("passing"), cuda:
        yield cuda


def _pretend_and_real(fewest):
    return ["pretend", pytest.param("cuda", marks=pytest.mark.gpu(fewest))]


def _devices(request):
    real = request.param == "cuda"
    count = torch.cuda.device_count() if real else request.getfixturevalue("pretend").count
    indices = [*range(1, min(count, 4)), 0]  # so that list order is not device order
    return [f"torch:cuda:{index}" for index in indices]


@pytest.fixture(params=_pretend_and_real(2))
def gpus(request):
    """The names of two to four distinct CUDA devices."""
    return _devices(request)


@pytest.fixture(params=_pretend_and_real(1))
def gpu(request):
    """The name of one CUDA device: not the current one, if there is another."""
    return _devices(request)[0]
