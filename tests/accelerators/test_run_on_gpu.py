"""The command behind `make test-gpu`."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import gpu as benchmark
from tests.accelerators import run_on_gpu


def test_it_fails_clearly_with_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(run_on_gpu.os, "environ", {})
    assert run_on_gpu.main([]).startswith("No GPU, so nothing was verified: torch")


def test_it_runs_the_marked_tests_and_tells_them_apart(tmp_path):
    (tmp_path / "test_made_up.py").write_text(
        "import pytest\n"
        "def test_unmarked(): assert False\n"
        "@pytest.mark.gpu\n"
        "def test_good(): pass\n"
        "@pytest.mark.gpu\n"
        "def test_large(): pytest.skip('needs 2 CUDA device(s)')\n"
        "@pytest.mark.parametrize('real', [0, 0, pytest.param(1, marks=pytest.mark.gpu)])\n"
        "def test_both(real): pass\n"
    )

    def run(*arguments, rehearsal=False):
        call = f"m.run('a GPU', sys.argv[1:], {rehearsal})"
        script = f"import sys, {run_on_gpu.__name__} as m; sys.exit({call})"
        command = [sys.executable, "-c", script, "-p", "no:hypothesispytest", tmp_path, *arguments]
        root = Path(__file__).parents[2]
        return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=100)

    done = run()
    summary = " ".join(done.stdout.partition("On a GPU")[2].split())
    assert done.returncode == 0
    assert summary.startswith("Verified: 2 1 ")
    assert "::test_both Not verified here: 1 1 " in summary
    assert summary.endswith("::test_large (needs 2 CUDA device(s)) FAILED: 0")
    assert run("-k", "large").stderr.strip() == "No GPU test ran."
    summary = " ".join(run("-k", "both", rehearsal=True).stdout.partition("On a GPU")[2].split())
    assert summary.startswith("Rehearsed: 2 2 ")


def test_it_imports_only_files_that_may_have_gpu_tests():
    names = {f"{file.parent.name}/{file.name}" for file in run_on_gpu.gpu_test_files()}
    assert {"accelerators/test_nccl.py", "network/test_nccl.py"} <= names
    assert "plugins/test_mlx.py" not in names


def cases(output):
    rows = [line[2:].split(" | ") for line in output.splitlines() if line.endswith("× |")]
    return [name.partition(",")[0] for name, *_ in rows]


def test_the_benchmark_runs_on_the_stand_ins(capfd):
    assert run_on_gpu.benchmark(rehearsal=True) == 0
    assert cases(capfd.readouterr().out) == [
        *("download", "upload of pinned memory", "upload of pageable memory"),
        *("all_reduce", "all_gather", "reduce_scatter", "broadcast"),
        *("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "send and recv"),
    ]


def test_the_benchmark_on_one_gpu_and_on_a_wrong_result(pretend, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(benchmark.os, "environ", {})
    benchmark.main(sizes=[])
    assert "NCCL was not timed: that needs two GPUs" in capsys.readouterr().out
    monkeypatch.setattr(benchmark, "downloaded", lambda x: x.cpu() + 1)
    with pytest.raises(SystemExit, match=r"download \(pinned copy\) gave a wrong result"):
        benchmark.main(sizes=[16 << 10])
