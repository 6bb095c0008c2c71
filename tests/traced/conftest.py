import pytest

from tests.groups.ranks import Ranks


@pytest.fixture(
    scope="session", params=["threads", "shm", pytest.param("simulated", marks=pytest.mark.soak)]
)
def ranks(request):
    """Three ranks."""
    with Ranks(request.param) as started:
        yield lambda check: started(3).run(check)
