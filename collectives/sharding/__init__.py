"""Meshes and placements: tensors laid out over devices or ranks, and planned moves between them."""

from collectives.sharding.creation import constant, distribute, from_shards
from collectives.sharding.maps import global_map, local_map
from collectives.sharding.mesh import Mesh
from collectives.sharding.placements import Partial, Placements, Replicate, Shard
from collectives.sharding.redistribution import MeshStep, Redistribution, plan_redistribute
from collectives.sharding.spec import ShardSpec, format_specs, parse_specs
from collectives.sharding.tensor import ShardedTensor

__all__ = [
    "Mesh",
    "MeshStep",
    "Partial",
    "Placements",
    "Redistribution",
    "Replicate",
    "Shard",
    "ShardSpec",
    "ShardedTensor",
    "constant",
    "distribute",
    "format_specs",
    "from_shards",
    "global_map",
    "local_map",
    "parse_specs",
    "plan_redistribute",
]
