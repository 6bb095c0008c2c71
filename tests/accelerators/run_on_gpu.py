"""`make test-gpu`: runs every test marked `gpu`, and says what was verified and what was not."""

import os
import sys
from collections import Counter

import pytest


class Summary:
    def __init__(self):
        self.counts = {"passed": Counter(), "skipped": Counter(), "failed": Counter()}

    def pytest_runtest_logreport(self, report):
        test = report.nodeid.partition("[")[0]
        if report.skipped:
            test += f" ({report.longrepr[2].removeprefix('Skipped: ')})"
        if report.when == "call" or not report.passed:
            self.counts[report.outcome][test] += 1

    def __str__(self):
        titles = {"passed": "Verified", "skipped": "Not verified here", "failed": "FAILED"}
        lines = []
        for outcome, tests in self.counts.items():
            lines.append(f"\n{titles[outcome]}: {tests.total()}")
            lines += [f"  {count:3}  {test}" for test, count in tests.items()]
        return "\n".join(lines)


def run(hardware, arguments):
    summary = Summary()
    status = pytest.main(["-m", "gpu and not soak", "-q", *arguments], plugins=[summary])
    print(f"\nOn {hardware}\n{summary}")
    return int(status) or (0 if summary.counts["passed"] else "No GPU test ran.")


def main():
    # NCCL would otherwise meet on an outward interface, and open a port for its own monitor.
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")
    import torch

    if not torch.cuda.device_count():
        cause = "sees no CUDA device" if torch.version.cuda else "was built without CUDA"
        return f"No GPU, so nothing was verified: torch {torch.__version__} {cause}."
    names = Counter(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    cards = ", ".join(f"{count} x {name}" for name, count in names.items())
    return run(f"{cards}, torch {torch.__version__}, CUDA {torch.version.cuda}", sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
