"""Programs that import only torch end with the same bits as on gloo."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.c10d import programs
from tests.c10d.conftest import join
from tests.network.processes import forked, nursery


@pytest.fixture(scope="module")
def trainers():
    """A parent that has imported what the programs do, since that takes longer than they."""
    names = ["fsdp", "tensor.parallel", "pipelining", "checkpoint", "optim"]
    with nursery() as parent:
        parent.run(lambda _: [__import__(f"torch.distributed.{name}") and None for name in names])
        yield parent


def outcome(program, backend, folder, size, options, rank):
    join(backend, folder / "store", size, rank, pg_options=options)
    tensors = program(folder)
    assert dist.get_backend() == backend
    dist.destroy_process_group()
    return [tensor.detach().numpy() for tensor in tensors]


def on_both(trainers, program, size, tmp_path, transport=None):
    with forked(trainers, size) as ranks:
        for backend, options in ("gloo", None), ("collectives", transport):
            (folder := tmp_path / backend).mkdir()
            yield ranks.run(partial(outcome, program, backend, folder, size, options))


@pytest.mark.parametrize("transport", [None, pytest.param("gloo", marks=pytest.mark.soak)])
@pytest.mark.parametrize("program", programs.ON_TWO_RANKS, ids=lambda each: each.__name__)
def test_the_same_bits_as_gloo(trainers, program, transport, tmp_path):
    expected, found = on_both(trainers, program, 2, tmp_path, transport)
    assert all(expected)
    assert [[x.tobytes() for x in its] for its in found] == [
        [x.tobytes() for x in its] for its in expected
    ]


def test_hsdp_on_four_ranks_is_within_rounding(trainers, tmp_path):
    expected, found = on_both(trainers, programs.hsdp, 4, tmp_path)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


IN_ONE_PROCESS = [each for each in programs.ON_TWO_RANKS if each is not programs.compiled]


@pytest.mark.parametrize("program", IN_ONE_PROCESS, ids=lambda each: each.__name__)
def test_the_programs_run_in_one_process(trainers, run_ranks, program, tmp_path):
    (folder := tmp_path / "gloo").mkdir()
    with forked(trainers, 2) as ranks:
        expected = ranks.run(partial(outcome, program, "gloo", folder, 2, None))
    run = run_ranks(lambda _: program(tmp_path), 2, "simulated", torch_distributed=True)
    found = [[x.detach().numpy() for x in its] for its in run.results]
    torch.testing.assert_close(found, expected)
    assert all(run.traces)
