import gc
import os

import pytest
from hypothesis import HealthCheck, settings

# Set through the environment, so that child processes get them too.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _freeze_survivors():
    """Else each full collection walks all the frameworks' objects, which takes half a second."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        import torch

        wanted = mark.args[0] if mark.args else mark.kwargs.get("count", 1)
        if torch.cuda.device_count() < wanted:
            pytest.skip(f"needs {wanted} CUDA device(s)")
