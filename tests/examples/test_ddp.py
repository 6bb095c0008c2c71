import pytest

from tests.network.processes import finished, torchrun


@pytest.mark.soak
def test_it_learns_under_torchrun():
    status, output = finished(torchrun(2, "examples/ddp.py"))
    assert status == 0 and "weights: [1.0, 1.0, 1.0, 1.0]" in output, output
