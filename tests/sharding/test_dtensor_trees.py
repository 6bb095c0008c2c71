"""Trees of DTensors, and the strided shards of FSDP over tensor parallelism."""

import copy

import pytest
import torch
from torch.distributed import tensor as dt
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard

from collectives import Mesh, ShardedTensor, UnsupportedError
from collectives_torch.interop import from_dtensor, to_dtensor
from tests.sync.fsdp import fsdp_over_tp, linear_layers


@pytest.mark.parametrize("shape", [(2, 2), (4, 2)])
def test_fsdp_over_tensor_parallelism_there_and_back(run_ranks, shape):
    whole = linear_layers()

    def run(world):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        state = fsdp_over_tp(copy.deepcopy(whole), mesh).state_dict()
        assert isinstance(state["0.weight"].placements[0], _StridedShard)
        ours = from_dtensor(state, world)
        assert ours["0.weight"].mesh.names == ("tp", "dp")
        back = to_dtensor(ours, mesh)
        for key, expected in whole.state_dict().items():
            assert torch.equal(ours[key].full(), expected)
            assert back[key].placements == state[key].placements
            assert back[key].device_mesh.mesh.equal(state[key].device_mesh.mesh)
            assert back[key].to_local().data_ptr() == state[key].to_local().data_ptr()
        given = from_dtensor(state["0.weight"], Mesh(shape, group=world))
        assert torch.equal(given.full(), whole[0].weight)
        assert to_dtensor(given, mesh).placements == state["0.weight"].placements

    run_ranks(run, shape[0] * shape[1], "simulated", torch_distributed=True)


def test_a_tree_with_its_counters(run_ranks):
    whole = torch.arange(8.0)

    def run(world):
        mesh = init_device_mesh("cpu", (2,))
        moment = dt.distribute_tensor(whole, mesh, [dt.Shard(0)])
        plain = {"lr": 0.1, "betas": (0.9, 1), "name": "w", "fused": None}
        scale = torch.ones(2, requires_grad=True)
        tree = {"step": torch.tensor(3.0), "moment": moment, "scale": scale, "groups": [plain]}
        ours = from_dtensor(tree, world)
        assert isinstance(ours["step"], ShardedTensor)
        assert (ours["step"].mesh, str(ours["step"].placements)) == (ours["moment"].mesh, "R")
        (ours["scale"].full() * 5).sum().backward()
        assert scale.grad.tolist() == [5, 5]
        back = to_dtensor(ours, mesh)
        assert ours["groups"] == back["groups"] == [plain]
        assert (type(back["step"]), back["step"].item()) == (torch.Tensor, 3)
        assert torch.equal(back["moment"].full_tensor(), whole)
        assert torch.equal(from_dtensor([whole], world)[0].full(), whole)
        with pytest.raises(UnsupportedError, match="from_dtensor: it takes a DTensor"):
            from_dtensor(whole, world)

        woven = dt.distribute_tensor(whole, mesh, [_StridedShard(0, split_factor=2)])
        with pytest.raises(UnsupportedError, match="Redistribute the DTensor to Replicate first"):
            from_dtensor(woven, world)
        followed = woven.redistribute(placements=[dt.Replicate()])
        assert torch.equal(from_dtensor(followed, world).full(), whole)

    run_ranks(run, 2, "simulated", torch_distributed=True)
