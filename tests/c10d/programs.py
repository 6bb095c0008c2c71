"""Training programs that know only torch. Each returns the tensors that it ends with."""

import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

WIDTH = 16


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 30), nn.ReLU(), nn.Linear(30, WIDTH))


def batch(step, shared=False):
    seed = 100 * step + (0 if shared else dist.get_rank())
    return torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(seed))


def train(model, optimizer=None, shared=False, steps=3):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01)
    for step in range(steps):
        model(batch(step, shared)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return whole(model.state_dict())


def whole(state):
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in state.values()]


def mesh(*shape, names=None):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.never = mlp().append(nn.BatchNorm1d(WIDTH)), nn.Linear(2, 2)
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 1) for _ in range(2))

    def forward(self, x, head):
        return self.heads[head](self.trunk(x))


def ddp_with_accumulation_and_unused_parameters(folder):
    model = DDP(Branches(), find_unused_parameters=True, bucket_cap_mb=0.001)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step in range(6):
        with contextlib.nullcontext() if step % 2 else model.no_sync():
            model(batch(step), dist.get_rank() % 2).square().mean().backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return whole(model.state_dict())


def ddp_with_a_hook_that_makes_a_second_call(folder):
    def hook(state, bucket):
        def rescale(future):
            total = future.value()[0]
            largest = total.abs().max() * (1 + dist.get_rank())
            work = dist.all_reduce(largest, dist.ReduceOp.MAX, group=state, async_op=True)
            return total / work.get_future().wait()[0]

        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(rescale)

    model = DDP(mlp())
    model.register_comm_hook(None, hook)
    return train(model)


def ddp_with_sparse_gradients(folder):
    torch.manual_seed(0)
    model = DDP(nn.Embedding(10, 3, sparse=True))
    model(torch.tensor([1, 2 + dist.get_rank(), 1])).square().sum().backward()
    return [model.module.weight.grad.to_dense()]


def zero(folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(mlp())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    weights = train(model, optimizer)
    optimizer.consolidate_state_dict()
    state = optimizer.state_dict()["state"] if dist.get_rank() == 0 else {}
    return weights + [state[key]["exp_avg"] for key in sorted(state)]


def sharded(over):
    from torch.distributed.fsdp import fully_shard

    model = mlp().append(nn.Linear(WIDTH, 7))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=over)
    return model


def fsdp2(folder):
    return train(sharded(mesh()))


def hsdp(folder):
    model = sharded(mesh(2, 2, names=("replicas", "shards")))
    return train(model, torch.optim.SGD(model.parameters(), 0.1))


def split_by_tensor():
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(mlp(), mesh(), plan)


def tensor_parallel(folder):
    return train(split_by_tensor(), shared=True)


def pipeline_1f1b(folder):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank = dist.get_rank()
    part = mlp()[2 * rank : 2 * rank + 2]
    stage = PipelineStage(part, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(part.parameters(), 0.1)
    for step in range(3):
        x = batch(step, shared=True)
        schedule.step(target=x) if rank else schedule.step(x)
        optimizer.step()
        optimizer.zero_grad()
    return whole(part.state_dict())


def checkpoint(folder):
    import torch.distributed.checkpoint as dcp

    model, later = sharded(mesh()), sharded(mesh())
    trained = train(model)
    dcp.save(model.state_dict(), checkpoint_id=folder / "now")
    dcp.async_save(model.state_dict(), checkpoint_id=folder / "meanwhile").result()
    for name in ("now", "meanwhile"):
        dcp.load(state := copy.deepcopy(later.state_dict()), checkpoint_id=folder / name)
        assert all(map(torch.equal, whole(state), trained))
    return whole(state)


def compiled(folder):
    """With functional collectives in one whole graph, and then under DDP."""

    def centred(x):
        total = x.sum(0)
        dist.all_reduce(total)
        return x - total

    options = {"backend": "aot_eager", "fullgraph": True}
    model = split_by_tensor()
    model.compile(**options)
    return [
        torch.compile(centred, **options)(batch(0)),
        *train(model, shared=True),
        *train(torch.compile(DDP(mlp()), backend="aot_eager")),
    ]


ON_TWO_RANKS = [
    ddp_with_accumulation_and_unused_parameters,
    ddp_with_a_hook_that_makes_a_second_call,
    ddp_with_sparse_gradients,
    zero,
    fsdp2,
    tensor_parallel,
    pipeline_1f1b,
    checkpoint,
    compiled,
]
