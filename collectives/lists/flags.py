"""Leaves that pass through a reduction if the members agree: PRNG keys, and bools under a mean."""

from collections.abc import Mapping, Sequence

import numpy as np

from collectives.core.call import Call
from collectives.core.errors import MismatchError, UnsupportedError
from collectives.core.specs import Tensor
from collectives.core.statics import KEYS_DIFFER
from collectives.plugins.backend import Backend
from collectives.plugins.registry import registry
from collectives.runtime.invocation import Invocation


def agreed_flags(
    backends: Mapping[str, Backend], call: Call, leaves: Sequence[int], invocation: Invocation
) -> list[Tensor]:
    """Check these leaves, and return tensors whose `or` gives the value that was agreed on."""
    assert invocation.forest
    weights, path_of = invocation.weights, invocation.forest.path_text
    tensors, members = list(invocation.tensors), range(call.members)
    counted = weights.counted(members) if weights else members
    for index in leaves:
        sources, start = call.leaves[index].sources, index * call.members
        if any(source.traced for source in sources):
            raise UnsupportedError(
                f"the bool leaf at {path_of(index)} is traced, so it cannot be checked that the "
                "members agree on it. Reduce it apart, with op='all' or op='any'."
            )
        owners = [backends[source.device.backend] for source in sources]
        values = {i: owners[i].to_host(tensors[start + i]).astype(bool) for i in counted}
        for i in members:
            if i not in values:  # a member of weight zero has no say
                nothing = np.zeros(sources[i].shape, sources[i].dtype)
                tensors[start + i] = owners[i].from_host(nothing, sources[i].device)
            elif not np.array_equal(values[i], values[counted[0]]):
                raise MismatchError(
                    f"member {i} differs from member {counted[0]} in the bool leaf at "
                    f"{path_of(index)}, and bools have no mean. Reduce it apart, with op='all' "
                    "or op='any'."
                )
    return tensors


def check_keys(leaves: Sequence[int], members: int, invocation: Invocation) -> None:
    assert invocation.forest
    for leaf in leaves:
        first, *others = map(registry.digest, invocation.tensors[leaf * members :][:members])
        for member, digest in enumerate(others, 1):
            if digest != first:
                where = f" at {invocation.forest.path_text(leaf)}"
                raise MismatchError(KEYS_DIFFER.format(f"member {member}", "member 0", where))
