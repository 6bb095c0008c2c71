"""Runs the backend tests in torch's wheel on three ranks, and prints each one's outcome.

python -m tests.c10d.torch_suite BACKEND [TEST ...]
"""

import multiprocessing
import os
import sys
import unittest
import warnings
from functools import partial


def load(backend):
    """The tests are chosen by built-in names, so they are gloo's, with the name swapped later."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE="3", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    import torch.distributed as dist
    from torch.testing._internal import common_distributed, common_utils

    def skip_if(condition, reason):
        return usual(condition and not reason.startswith("Only MPI supports"), reason)

    def swapped(function, *args, **kwargs):
        return function(*args, **kwargs | {"backend": backend})

    usual = common_utils.skip_but_pass_in_sandcastle_if
    common_utils.skip_but_pass_in_sandcastle_if = skip_if
    common_distributed.skip_if_small_worldsize = lambda test: test
    from torch.testing._internal.distributed import distributed_test as module

    dist.init_process_group = partial(swapped, dist.init_process_group)

    class Suite(module.TestDistBackend, module.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            module.BACKEND = backend if self._testMethodName == "test_get_backend" else "gloo"
            self._start_processes(multiprocessing.get_context("fork").Process)

    return Suite


def main(backend, *chosen):
    warnings.simplefilter("ignore")
    suite = load(backend)
    for name in chosen or unittest.defaultTestLoader.getTestCaseNames(suite):
        suite(name).run(result := unittest.TestResult())
        outcome = "skipped" if result.skipped else "passed" if result.wasSuccessful() else "failed"
        print(f"outcome: {name} {outcome}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
