"""What the benchmarks on ranks share: starting the peers, and racing in step."""

import os
import shutil
import subprocess
import sys

from collectives.cli.timing import race


def start_gloo(world, folder):
    """`torch.distributed` itself, on the ranks of `world`."""
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.FileStore(os.path.join(folder, "gloo"), world.size)
    dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size)
    return dist


def mpiexec(ranks, module, *arguments):
    """mpiexec listens on every interface, so it runs in a network namespace with only loopback."""
    launcher = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or "mpiexec"
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"']
    rank = [sys.executable, "-m", module, *arguments]
    command = [*isolated, "sh", launcher, "-n", str(ranks), *rank]
    subprocess.run(command, check=True, timeout=300, env={**os.environ, "OMP_NUM_THREADS": "1"})


def run_race(world, contenders, seconds, rounds):
    return race(contenders, seconds, rounds, agree=lambda count: world.all_reduce(count, "min"))
