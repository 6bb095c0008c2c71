import pytest

from tests.groups.ranks import Ranks

WAYS = [("threads", "auto"), ("shm", "auto"), ("threads", "one_shot"), ("threads", "two_shot")]


@pytest.fixture(scope="session", params=WAYS, ids="-".join)
def ranks(request):
    """The tests that take this are the suite that every transport and every algorithm passes.

    Either forced reduction also sends every move by `all_to_all_v`, and "auto" covers `eager`.
    """
    with Ranks(*request.param) as started:
        yield started
