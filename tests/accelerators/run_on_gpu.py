"""`make test-gpu`: runs every test marked `gpu`, says what was verified, and then benchmarks.

With `--rehearse`, the stand-ins play the GPUs. That tries the installation and this command.
"""

import importlib.util
import os
import subprocess
import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
BENCHMARK_SECONDS = 300


class Summary:
    def __init__(self, rehearsal):
        self.rehearsal = rehearsal
        self.counts = {"passed": Counter(), "skipped": Counter(), "failed": Counter()}

    def pytest_collection_modifyitems(self, items):
        """Keeps the marked cases. A rehearsal takes their tests' other cases, if there are any."""
        kept = [item for item in items if item.get_closest_marker("gpu")]
        if self.rehearsal:
            tests = {item.function for item in kept}
            played = [item for item in items if item.function in tests and item not in kept]
            tests -= {item.function for item in played}
            kept = played + [item for item in kept if item.function in tests]
        items[:] = kept

    def pytest_collectreport(self, report):
        if report.failed:
            self.counts["failed"][report.nodeid] += 1

    def pytest_runtest_logreport(self, report):
        test = report.nodeid.partition("[")[0]
        if report.skipped:
            test += f" ({report.longrepr[2].removeprefix('Skipped: ')})"
        if report.when == "call" or not report.passed:
            self.counts[report.outcome][test] += 1

    def __str__(self):
        passed = "Rehearsed" if self.rehearsal else "Verified"
        titles = {"passed": passed, "skipped": "Not verified here", "failed": "FAILED"}
        lines = []
        for outcome, tests in self.counts.items():
            lines.append(f"\n{titles[outcome]}: {tests.total()}")
            lines += [f"  {count:3}  {test}" for test, count in tests.items()]
        return "\n".join(lines)


def gpu_test_files():
    """Other files are not even imported, since they need packages that may be missing."""
    files = sorted(TESTS.rglob("test_*.py"))
    marked = [file for file in files if "mark.gpu" in file.read_text()]
    return [file for file in files if file in marked or file.parent == Path(__file__).parent]


def run(hardware, arguments, rehearsal=False):
    summary = Summary(rehearsal)
    options = ["-m", "not soak", "-q", "--continue-on-collection-errors"]
    status = pytest.main([*options, *map(str, arguments)], plugins=[summary])
    print(f"\nOn {hardware}\n{summary}")
    return int(status) or (0 if summary.counts["passed"] else "No GPU test ran.")


def _pretend():
    from tests.network import pretend_group

    _pretend.cuda = pretend_group.install(2)


def rehearse_benchmark():
    from benchmarks import gpu

    print("\nThe stand-ins play the GPUs, so these times mean nothing.")
    gpu.main(sizes=[16 << 10], seconds=0, rounds=2, prepare=_pretend)


def benchmark(rehearsal):
    """In a new process, which the tests have left nothing in."""
    tiny = "from tests.accelerators.run_on_gpu import rehearse_benchmark as run; run()"
    command = [sys.executable, "-u", *(["-c", tiny] if rehearsal else ["-m", "benchmarks.gpu"])]
    try:
        return subprocess.run(command, cwd=TESTS.parent, timeout=BENCHMARK_SECONDS).returncode
    except subprocess.TimeoutExpired:
        return f"The benchmark was stopped after {BENCHMARK_SECONDS} s."


def main(arguments):
    """Any argument but `--rehearse` goes to pytest."""
    # NCCL would otherwise meet on an outward interface, and open a port for its own monitor.
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")
    import torch

    if rehearsal := "--rehearse" in arguments:
        cards = "stand-ins, and NO GPU"
    elif count := torch.cuda.device_count():
        names = Counter(map(torch.cuda.get_device_name, range(count)))
        cards = ", ".join(f"{count} x {name}" for name, count in names.items())
    else:
        cause = "sees no CUDA device" if torch.version.cuda else "was built without CUDA"
        return f"No GPU, so nothing was verified: torch {torch.__version__} {cause}."
    hardware = (
        f"{cards}: Python {sys.version.split()[0]}, torch {torch.__version__}, "
        f"CUDA {torch.version.cuda}, JAX {version('jax')}, "
        f"{'with' if importlib.util.find_spec('_collectives_kernel') else 'WITHOUT'} our C++"
    )
    arguments = [argument for argument in arguments if argument != "--rehearse"]
    tested = run(hardware, [*gpu_test_files(), *arguments], rehearsal)
    timed = benchmark(rehearsal)
    return tested or timed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
