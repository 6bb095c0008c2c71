"""A repeated small call stays short. The ceilings count the Python functions that it enters."""

import textwrap

from tests.support.scripts import run_python

# In a process of its own, since torch.compile adds a wrapper once it has been imported.
COUNT = """
import sys
import numpy as np
import collectives
from collectives import Mesh

def entered(call):
    names = []
    def note(frame, event, _):
        if event == "call":
            names.append(frame.f_code.co_qualname)
    for _ in range(3):
        call()
    sys.setprofile(note)
    call()
    sys.setprofile(None)
    return names[1:]

def within(ceiling, call):
    # A wait for a late peer adds calls, so take the shortest.
    names = min((entered(call) for _ in range(20)), key=len)
    assert len(names) <= ceiling, (len(names), names)
"""


def test_on_a_list():
    run_python(
        COUNT
        + textwrap.dedent("""
            members = [np.ones(256, "f4") for _ in range(4)]
            within(24, lambda: collectives.dispatch.all_reduce(members))
        """),
        COLLECTIVES_REPLAY="0",
    )


def test_on_groups_and_meshes():
    run_python(
        COUNT
        + textwrap.dedent("""
            def rank(world):
                x = np.zeros(256, "f4")
                within(32, lambda: world.all_reduce(x))
                within(26, lambda: world.all_reduce(x, out=x))
                partial = collectives.from_shards([x], Mesh(2, group=world), "P")
                within(46, lambda: partial.redistribute("R"))
                other = Mesh(2, group=world, ranks=[1, 0])
                split = collectives.from_shards([x], Mesh(2, group=world), "S[0]")
                within(265, lambda: split.redistribute("S[0]", other))

            collectives.launch(rank, 2, "shm", 60)
        """),
        COLLECTIVES_REPLAY="0",
    )
