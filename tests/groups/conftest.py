import pytest

from tests.groups.ranks import Ranks

FORCED = [pytest.param(("threads", a), marks=pytest.mark.soak) for a in ("one_shot", "two_shot")]
WAYS = [("threads", "auto"), ("simulated", "auto"), ("shm", "auto"), *FORCED]


@pytest.fixture(scope="session", params=WAYS, ids="-".join)
def ranks(request):
    """The tests that take this are the suite that every transport and every algorithm passes.

    Either forced reduction also sends every move by `all_to_all_v`, and "auto" covers `eager`.
    """
    with Ranks(*request.param) as started:
        yield started
