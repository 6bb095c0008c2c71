import re
import sys

import pytest

from tests.network.processes import ROOT, finished, mpiexec, torchrun
from tests.support.soak import always

EXAMPLE = ROOT / "examples/mixed_training.py"
COMMANDS = {
    "launch": lambda: [sys.executable, EXAMPLE],
    "torchrun": lambda: torchrun(2, EXAMPLE),
    "mpiexec": lambda: mpiexec(2, EXAMPLE),
}


@pytest.mark.parametrize("launcher", always(["mpiexec"], COMMANDS))
def test_the_loss_follows_one_process(launcher):
    status, output = finished(COMMANDS[launcher]())
    assert status == 0, output
    assert output.count("2 ranks on") == 1
    rows = re.findall(r"^ +\d+  (\d\.\d+)  (\d\.\d+)$", output, re.MULTILINE)
    together, alone = ([float(loss) for loss in column] for column in zip(*rows))
    assert together == pytest.approx(alone, abs=1e-4)
    assert together[0] > 2 and together[-1] < 0.4
    assert float(re.search(r"largest difference: (\S+)", output)[1]) < 1e-4
