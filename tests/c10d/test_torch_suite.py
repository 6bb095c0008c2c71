"""torch's own tests of a backend, from its wheel."""

import re
import subprocess
import sys

import pytest

from tests.network.processes import ROOT, isolated


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_all_pass_but_those_of_monitored_barrier():
    command = isolated([sys.executable, "-m", "tests.c10d.torch_suite", "collectives"])
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1750)
    assert len(re.findall("^outcome: .* passed$", done.stdout, re.M)) >= 118, done.stderr[-4000:]
    failed = re.findall("^outcome: (.*) failed$", done.stdout, re.M)
    assert [name for name in failed if "monitored_barrier" not in name] == []
