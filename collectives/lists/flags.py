"""Bool leaves under a mean: a tree's flags and masks pass through, if its members agree."""

from collections.abc import Mapping, Sequence

import numpy as np

from collectives.core.call import Call
from collectives.core.errors import MismatchError, UnsupportedError
from collectives.core.specs import Tensor
from collectives.plugins.backend import Backend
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
