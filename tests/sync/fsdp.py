"""A model under FSDP2 and tensor parallelism, whose sizes divide by neither."""

import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def linear_layers():
    """On 4×2 ranks, torch's own reading of the placements of 9 rows differs from FSDP's."""
    sizes = [(3, 9), (9, 5), (5, 3), (3, 7)]
    return torch.nn.Sequential(*(torch.nn.Linear(*each) for each in sizes))


def fsdp_over_tp(model, mesh):
    """The last layer is under FSDP alone."""
    styles = {"0": ColwiseParallel(), "1": RowwiseParallel(), "2": ColwiseParallel()}
    parallelize_module(model, mesh["tp"], styles, src_data_rank=None)
    return fully_shard(model, mesh=mesh["dp"])
