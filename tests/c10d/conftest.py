import os
from datetime import timedelta

from tests.network.conftest import address, parent, port, processes  # noqa: F401


def join(backend, path, size, rank, seconds=60, **options):
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        backend, f"file://{path}", timedelta(seconds=seconds), size, rank, **options
    )
