import pytest

from tests.groups.ranks import Ranks


@pytest.fixture(scope="session", params=["threads", "shm"])
def ranks(request):
    """The tests that take this are the suite that every transport passes."""
    with Ranks(request.param) as started:
        yield started
