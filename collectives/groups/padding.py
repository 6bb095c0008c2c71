"""A rank's `x` for a gather, once the ranks have learnt that they must pad, or that one is idle."""

from collectives.core.errors import UnsupportedError
from collectives.core.specs import Device, Tree
from collectives.groups.handshake.compare import Agreement
from collectives.runtime.invocation import Invocation
from collectives.runtime.padding import conformed, nothing


def fitted_value(agreement: Agreement, invocation: Invocation, rank: int, default: Device) -> Tree:
    if invocation.options.recorded is not None:
        raise UnsupportedError(
            "a traced gather cannot pad, and has no idle ranks. Give every rank's x one shape but "
            "for the joined dim, or make the call outside the transformation."
        )
    wanted, treespec = agreement.fitted[rank], agreement.treespec
    if invocation.specs or invocation.forest:
        own = [spec for _, spec in sorted(zip(agreement.positions[rank], wanted))]
        described = invocation.tensors, invocation.specs, invocation.forest, ()
        return conformed(described, own, invocation.options.pad, 0)
    if treespec:
        treespec.check_keys()
    outs = invocation.described_out[1]
    device = outs[0].device if len(outs) == 1 else default
    leaves = [nothing(spec, device) for spec in wanted]
    return treespec.structure.unflatten(leaves) if treespec else leaves[0]
