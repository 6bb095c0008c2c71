"""DTensors in a state, against the tensors that they were made from."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed import tensor as dt
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard

from collectives import CollectiveError
from collectives.sync import Publisher, Subscriber
from tests.support.scripts import run_python
from tests.sync.fsdp import fsdp_over_tp, linear_layers
from tests.sync.support import TIMEOUT


@pytest.mark.parametrize("shape", [(2, 2), (4, 2)])
def test_fsdp_over_tensor_parallelism_and_every_other_placement(run_ranks, tmp_path, shape):
    model, whole = linear_layers(), torch.arange(9.0 * 14).view(9, 14)
    choices = [dt.Replicate(), dt.Shard(0), dt.Shard(1)]
    choices += [_StridedShard(0, split_factor=2), _StridedShard(1, split_factor=3)]
    layouts = list(itertools.product(choices, repeat=2))

    def train(world):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        others = [dt.distribute_tensor(whole, mesh, x, src_data_rank=None) for x in layouts]
        terms = dt.DTensor.from_local(whole, mesh, [dt.Replicate(), dt.Partial()])
        with Publisher(tmp_path, world, TIMEOUT) as publisher:
            with pytest.raises(CollectiveError, match=r"\['sum'\]: it is Partial"):
                publisher.push({"sum": terms})
            state = fsdp_over_tp(copy.deepcopy(model), mesh).state_dict()
            publisher.wait_for(1)
            summed = terms.redistribute(placements=[dt.Replicate()] * 2)
            return publisher.push([state, others, summed])

    with Subscriber(tmp_path, device="torch:cpu") as subscriber, ThreadPoolExecutor() as threads:
        pulled = threads.submit(subscriber.pull)
        try:
            ranks = shape[0] * shape[1]
            assert set(run_ranks(train, ranks, "simulated", torch_distributed=True).results) == {1}
        finally:
            subscriber.close()
    state, others, summed = pulled.result().tensors
    torch.testing.assert_close(state, dict(model.state_dict()), rtol=0, atol=0)
    assert [x for x, found in zip(layouts, others) if not torch.equal(found, whole)] == []
    assert torch.equal(summed, whole * 2)


@pytest.mark.soak
def test_a_plain_tensor_imports_no_dtensor():
    run_python(
        "import sys, torch, collectives.sync.manifest as m; m.Holdings(torch.ones(2))\n"
        "assert 'torch.distributed.tensor' not in sys.modules"
    )
