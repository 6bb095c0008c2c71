import pytest

from collectives.testing import checks


@pytest.mark.parametrize("check", checks("mlx"), ids=str)
def test_conformance(check):
    check()
