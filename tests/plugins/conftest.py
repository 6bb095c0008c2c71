import pytest

import collectives


@pytest.fixture
def plug():
    """Registers plugins for the length of one test."""
    plugins = []

    def register(plugin):
        collectives.register(plugin)
        plugins.append(plugin)
        return plugin

    yield register
    for plugin in plugins:
        collectives.unregister(plugin)
