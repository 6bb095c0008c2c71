"""Running Python in a process of its own."""

import os
import subprocess
import sys
import textwrap


def run_python(source, timeout=100, **environment):
    """The finished process, which must have succeeded."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done
