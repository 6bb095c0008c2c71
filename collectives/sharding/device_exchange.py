"""Exchanges whose pieces go between ranks without leaving their accelerators."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from collectives.core.dtypes import DType
from collectives.core.exchange import Exchange, Piece, extents, volume
from collectives.core.reductions import ReduceOp
from collectives.core.specs import Device, Specs, Tensor, TensorSpec
from collectives.engines.host.staging import Out
from collectives.groups.group import untraced
from collectives.plugins.backend import Backend
from collectives.plugins.registry import registry
from collectives.runtime.buckets import offsets
from collectives.runtime.invocation import Invocation
from collectives.runtime.local_exchange import LocalExchange
from collectives.sharding.assembly import Assembly, Part, cut
from collectives.sharding.participants import Participants


def first_accelerator(sources: Specs, targets: Sequence[Device]) -> Device | None:
    devices = (*(spec.device for spec in sources), *targets)
    return next((device for device in devices if not device.on_host), None)


def stays_on(
    home: Device | None, exchange: Exchange, sources: Sequence[TensorSpec], targets: list[Device]
) -> bool:
    """Whether this rank could do its part of the exchange on `home` alone."""
    if home is None or any(spec.traced for spec in sources):
        return False
    local = registry.catalog.backends[home.backend].local
    if local is None or {*(spec.device for spec in sources), *targets} != {home}:
        return False
    return exchange.op is None or (exchange.op is ReduceOp.SUM and local.computes(exchange.dtype))


class DeviceExchange:
    """An instruction that packs the pieces of each dtype, swaps them in an `all_to_all`, and
    assembles the targets. Where the ranks' link cannot keep that call on the devices, it says so.
    """

    engine, host_bytes = "device", 0

    def __init__(
        self,
        backends: Mapping[str, Backend],
        exchanges: Sequence[Exchange],
        here: int,
        peers: Participants | None,
        sources: Specs,
        targets: Specs,
    ) -> None:
        self._device = (sources + targets)[0].device
        local = backends[self._device.backend].local
        assert local and peers
        self._local, self._peers = local, peers
        self._exchange = LocalExchange(exchanges, here, in_place=False)
        self._dtypes = list(dict.fromkeys(exchange.dtype for exchange in exchanges))
        parts: dict[int, list[Part]] = defaultdict(list)
        for transfer in (each for copy in self._exchange.copies for each in copy.transfers):
            for array, box in transfer.targets:
                parts[array].append((box, transfer.sources))
        fills = [each.fill for each in exchanges for rank in each.target_ranks if rank == here]
        self._assemblies = [
            Assembly(local, spec, parts[array], fill)
            for array, (spec, fill) in enumerate(zip(targets, fills), len(sources))
        ]

    def run(self, tensors: Sequence[Tensor], out: Out, invocation: Invocation) -> list[Tensor]:
        return self.exchanged(tensors)

    def exchanged(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        local, exchange = self._local, self._exchange
        arrays = [*tensors, *[None] * (len(exchange.arrays) - len(tensors))]
        for dtype in self._dtypes:
            sent, arriving = (
                self._by_peer(each, dtype) for each in (exchange.sends, exchange.receives)
            )
            flats = [
                local.reshape(cut(local, arrays, piece), (volume(piece.box),))
                for pieces in sent
                for piece in pieces
            ]
            packed = local.concat(flats or [local.zeros(TensorSpec((0,), dtype, self._device))], 0)
            sizes = [sum(volume(piece.box) for piece in pieces) for pieces in sent]
            pieces = [piece for each in arriving for piece in each]
            bounds = offsets(volume(piece.box) for piece in pieces)
            flat = self._all_to_all(packed, sizes, TensorSpec((bounds[-1],), dtype, self._device))
            for (array, box), span in zip(pieces, pairwise(bounds)):
                arrays[array] = local.reshape(local.slice(flat, 0, *span), extents(box))
        return [assembly.build(arrays) for assembly in self._assemblies]

    def _all_to_all(self, packed: Tensor, sizes: list[int], received: TensorSpec) -> Tensor:
        return untraced(self._peers.group).all_to_all(packed, sizes=sizes)

    def _by_peer(self, pieces: Mapping[int, list[Piece]], dtype: DType) -> list[list[Piece]]:
        arrays = self._exchange.arrays
        return [
            [piece for piece in pieces.get(peer, ()) if arrays[piece.array][1] == dtype]
            for peer in self._peers.ranks
        ]
