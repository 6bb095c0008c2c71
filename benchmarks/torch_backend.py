"""`torch.distributed` with the backend "collectives" beside gloo, on the same ranks in one run.

    python -m benchmarks.torch_backend [ranks]

Speed is gloo's time over ours. A step is the forward and backward pass and the optimizer's update.
"""

import sys
import tempfile
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import collectives
from benchmarks.ranks import run_race, start_gloo
from benchmarks.report import print_table, size, timed

HEAD = 32
MODELS = [(4, 256, 16), (2, 512, 8)]  # blocks, width, and each rank's tokens
BACKENDS = ("collectives", "gloo")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x):
        y = self.norms[0](x)
        heads = (f(y).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norms[1](x))))


def ddp(model, group):
    return nn.parallel.DistributedDataParallel(
        model, process_group=group, gradient_as_bucket_view=True
    )


def fsdp2(model, group):
    for part in (*model, model):
        fully_shard(part, mesh=mesh_of(group))
    return model


def tensor_parallel(model, group):
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
    plan |= {name: RowwiseParallel() for name in ("o", "down")}
    for block in model:
        parallelize_module(block, mesh_of(group), plan)
    return model


def mesh_of(group):
    """Named, since DTensor's caches take meshes of the same ranks and names for one."""
    return DeviceMesh.from_group(group, "cpu", mesh_dim_names=(group.name(),))


def training_step(parallelize, blocks, width, tokens, group):
    torch.manual_seed(0)
    model = parallelize(nn.Sequential(*(Block(width) for _ in range(blocks))), group)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    torch.manual_seed(0 if parallelize is tensor_parallel else dist.get_rank())
    x = torch.randn(1, tokens, width)

    def step():
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step, [step() for _ in range(3)]


def all_reduce(nbytes, group):
    """Timed on zeros, which stay zeros in place."""
    dist.all_reduce(x := torch.full([nbytes // 4], dist.get_rank() + 1.0), group=group)
    return partial(dist.all_reduce, torch.zeros_like(x), group=group), x


def there_and_back(nbytes, group):
    def run():
        for sender in (0, 1):
            if rank < 2:
                (dist.send if rank == sender else dist.recv)(x, 1 - rank, group)

    x = torch.full([nbytes // 4], float(rank := dist.get_rank()))
    run()
    return run, x


CASES = {
    **{f"all_reduce, {size(n)}": partial(all_reduce, n) for n in (1 << 10, 1 << 20, 16 << 20)},
    "send and recv, there and back, 1 KiB": partial(there_and_back, 1 << 10),
    **{
        f"a step under {way.__name__}, {sizes}": partial(training_step, way, *sizes)
        for sizes in MODELS
        for way in (ddp, fsdp2, tensor_parallel)
    },
}


def measure(folder, world):
    start_gloo(world, folder)
    groups, rows = [dist.new_group(backend=backend) for backend in BACKENDS], []
    for name, make in CASES.items():
        runs, results = zip(*map(make, groups))
        torch.testing.assert_close(*results, rtol=1e-5, atol=0)
        ours, gloo = run_race(world, dict(zip(BACKENDS, runs)), 3, 15).values()
        rows.append((name, timed(ours), timed(gloo), f"{gloo.median / ours.median:.3g}×"))
    if world.is_main:
        title = f"torch.distributed on {world.size} processes, float32"
        print_table(title, ["call", *BACKENDS, "speed"], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        collectives.launch(partial(measure, folder), int(*sys.argv[1:] or [2]), "shm")
