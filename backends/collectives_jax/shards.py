"""The shards that this process holds of a distributed tensor."""

from collectives import HeldShards


def held_shards(tensor: object) -> HeldShards | None:
    return None
