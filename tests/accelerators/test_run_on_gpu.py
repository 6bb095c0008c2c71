"""The command behind `make test-gpu`."""

import subprocess
import sys
from pathlib import Path

import torch

from tests.accelerators import run_on_gpu


def test_it_fails_clearly_with_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(run_on_gpu.os, "environ", {})
    assert run_on_gpu.main().startswith("No GPU, so nothing was verified: torch")


def test_it_runs_the_marked_tests_and_tells_them_apart(tmp_path):
    (tmp_path / "test_made_up.py").write_text(
        "import pytest\n"
        "def test_unmarked(): assert False\n"
        "@pytest.mark.gpu\n"
        "def test_good(): pass\n"
        "@pytest.mark.gpu\n"
        "def test_large(): pytest.skip('needs 2 CUDA device(s)')\n"
    )

    def run(*arguments):
        script = f"import sys, {run_on_gpu.__name__} as m; sys.exit(m.run('a GPU', sys.argv[1:]))"
        command = [sys.executable, "-c", script, "-p", "no:hypothesispytest", tmp_path, *arguments]
        root = Path(__file__).parents[2]
        return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=100)

    done = run()
    summary = " ".join(done.stdout.partition("On a GPU")[2].split())
    assert done.returncode == 0
    assert summary.startswith("Verified: 1 1 ")
    assert "::test_good Not verified here: 1 1 " in summary
    assert summary.endswith("::test_large (needs 2 CUDA device(s)) FAILED: 0")
    assert run("-k", "large").stderr.strip() == "No GPU test ran."
