from collections import namedtuple

import pytest

from collectives.cli import main

Done = namedtuple("Done", "status out err")


@pytest.fixture
def cli(capsys):
    def run(line, *more):
        return Done(main([*line.split(), *map(str, more)]), *capsys.readouterr())

    return run
