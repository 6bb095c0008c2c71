"""How a message's leaves are read at the sender, and where they land at the receiver."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

from collectives.core.call import Call, Leaf
from collectives.core.dtypes import Array
from collectives.core.errors import GradientError
from collectives.core.specs import Device, Specs, Tensor, TensorSpec, Tree
from collectives.engines.host.engine import host_bytes
from collectives.engines.host.staging import Allocation, Reader
from collectives.groups.communicator import Communicator
from collectives.groups.handshake.descriptions import Description
from collectives.groups.handshake.headers import Header
from collectives.groups.inbox import Destination, Message, Packing
from collectives.groups.results import Results
from collectives.lists.tensors import to_device
from collectives.plugins.local import Local
from collectives.plugins.registry import registry
from collectives.runtime.buckets import Bucket, in_buckets
from collectives.runtime.invocation import Invocation
from collectives.runtime.outputs import OutputBuffers, result_checks
from collectives.runtime.tracing import nested_calls

_Arrays = dict[int, Array]  # by position among a message's tensors
_Channel = Callable[[Tensor], None]


class SendPlan:
    """How the values of one signature are read and packed."""

    def __init__(self, communicator: Communicator, specs: Specs) -> None:
        if any(spec.needs_gradient for spec in specs):
            raise GradientError(
                "x needs a gradient, which cannot come back through a message. Use x.detach() "
                "or torch.no_grad(), or shift, which is differentiable."
            )
        self._communicator = communicator
        self.packing = packing = Packing(specs, communicator.on_devices)
        self._staged, self._kept = self._reader(packing.staged), self._reader(packing.kept)
        self._on_device = _OnDevice.of(packing, packing.device) if packing.device else None

    def _reader(self, chosen: list[int]) -> Callable[[Invocation], _Arrays]:
        specs = [self.packing.specs[i] for i in chosen]
        leaves, crossing = [self.packing.tensors[i] for i in chosen], host_bytes(specs)
        reader = Reader(registry.catalog.backends, [(spec, spec.dtype) for spec in specs])

        def read(invocation: Invocation) -> _Arrays:
            invocation.staged += crossing
            return dict(zip(chosen, reader.read([invocation.tensors[leaf] for leaf in leaves])))

        return read

    def bind(
        self, invocation: Invocation, peer: int
    ) -> tuple[_Arrays, Callable[[], _Arrays] | None]:
        """The arguments of `post`."""
        send_kept = partial(self._send_kept, invocation, peer) if self.packing.kept else None
        return self._staged(invocation), send_kept

    def read_all(self, invocation: Invocation) -> list[Array]:
        """All the tensors, in host memory."""
        arrays = self._staged(invocation) | self._kept(invocation)
        return [arrays[position] for position in sorted(arrays)]

    def _send_kept(self, invocation: Invocation, peer: int) -> _Arrays:
        link, timeout, on_device = (
            self._communicator.link,
            self._communicator.timeout,
            self._on_device,
        )
        device = on_device.device if on_device else None
        channel = link.device_channel(link.rank, peer, device, timeout)
        if not (channel and on_device):
            return self._kept(invocation)
        on_device.send(channel, [invocation.tensors[leaf] for leaf in self.packing.tensors])
        return {}


class RecvPlan:
    """Where the messages of one header go, for the receives of one signature."""

    def __init__(
        self,
        communicator: Communicator,
        invocation: Invocation,
        description: Description,
        header: Header,
        message: Message,
    ) -> None:
        self._communicator, packing, self.text = communicator, message.packing, message.text
        self.plain = not (header.treespec or header.weak or packing.numbers)
        positions = header.treespec.positions if header.treespec else [0]
        arriving = [header.specs[leaf] for leaf in positions]
        weak = [k for k, leaf in enumerate(positions) if leaf in header.weak]
        self.results = Results(invocation, description, header.treespec, arriving, weak, False)
        self.layout = layout = self.results.layout
        place_of = dict(zip(positions, self.results.places))
        self._tensors = [place_of[leaf] for leaf in packing.tensors]
        self._numbers = [place_of[leaf] for leaf in packing.numbers]
        self._checks = result_checks(layout.backends, layout.targets)
        self._targets = targets = [layout.targets[place] for place in self._tensors]
        self._staged, self._kept = (
            (chosen, Allocation(layout.backends, [targets[i] for i in chosen]))
            for chosen in (packing.staged, packing.kept)
        )
        devices = (targets[i].device for i in packing.kept)
        device = next((device for device in devices if not device.on_host), None)
        self._on_device = _OnDevice.of(packing, device) if device else None
        self._on_host = all(spec.device.on_host for spec in targets)

    def bind(self, invocation: Invocation, message: Message, peer: int) -> Destination:
        """Make every check."""
        layout, out = self.layout, invocation.out
        for check in self._checks:
            check(invocation)
        one_out = self.results.one_out and self._staged[0]
        if (view := layout.dense_view(out) if one_out else None) is not None:
            return Destination({0: view}, lambda: out)
        buffers = OutputBuffers(layout, invocation) if out is not None and layout.targets else None
        results: list[Tensor] = [None] * len(layout.targets)
        for place, number in zip(self._numbers, message.scalars.numbers):
            results[place] = self.results.number(invocation, number, place)
        finishes: dict[int, Callable[[], Tensor]] = {}

        def room(chosen: list[int], allocation: Allocation) -> _Arrays:
            places = [self._tensors[i] for i in chosen]
            slots = allocation.slots([buffers.direct[at] for at in places] if buffers else None)
            finishes.update(zip(places, (finish for _, finish in slots)))
            if not self._on_host:
                invocation.staged += host_bytes([self._targets[i] for i in chosen])
            return dict(zip(chosen, (array for array, _ in slots)))

        def receive_kept() -> _Arrays:
            link, on_device = self._communicator.link, self._on_device
            device = on_device.device if on_device else None
            channel = link.device_channel(peer, link.rank, device, self._communicator.timeout)
            if not (channel and on_device):
                return room(*self._kept)
            for position, tensor in on_device.receive(channel):
                place, target = self._tensors[position], self._targets[position]
                if target.device is not device:
                    invocation.staged += target.nbytes
                    with nested_calls():
                        tensor = to_device(tensor, target.device)
                results[place] = tensor
                # At once, so that a model is not held twice.
                if buffers and (entry := buffers.direct[place]) is not None:
                    layout.backends[target.device.backend].write(entry, tensor)
                    results[place] = entry
            return {}

        def finish() -> Tree:
            for place, tensor in finishes.items():
                results[place] = tensor()
            final = layout.inherit(results, ())
            if buffers:
                return buffers.commit(final)
            return layout.assemble(
                final, layout.forest_of(invocation) if layout.forest_of else None
            )

        if self._kept[0] and message.pending:
            return Destination(room(*self._staged), finish, receive_kept)
        return Destination(room(*self._staged) | room(*self._kept), finish)


class _OnDevice:
    """One end's part in moving the leaves that are kept on a device. Small ones go in buckets."""

    def __init__(self, local: Local, packing: Packing, device: Device) -> None:
        self._local, self._packing, self.device = local, packing, device

    @classmethod
    def of(cls, packing: Packing, device: Device) -> "_OnDevice | None":
        local = registry.catalog.backends[device.backend].local
        return cls(local, packing, device) if local and not device.on_host else None

    @cached_property
    def _batches(self) -> list[tuple[list[int], TensorSpec, Bucket | None]]:
        """The positions in each transfer, the spec of what travels, and any bucket."""
        specs = [TensorSpec(*spec[:2], self.device) for spec in self._packing.specs]
        leaves, found = [Leaf((spec,), (spec,), spec.dtype) for spec in specs], []
        for batch in in_buckets(self._packing.kept, leaves.__getitem__):
            copy, its = Call("broadcast", (), 1), [leaves[i] for i in batch]
            bucket = Bucket(self._local, copy, its) if len(batch) > 1 else None
            found.append((batch, (bucket.call.leaf if bucket else its[0]).sources[0], bucket))
        return found

    def send(self, channel: _Channel, tensors: Sequence[Tensor]) -> None:
        for batch, _, bucket in self._batches:
            channel(bucket.packers[0]([tensors[i] for i in batch]) if bucket else tensors[batch[0]])

    def receive(self, channel: _Channel) -> Iterator[tuple[int, Tensor]]:
        for batch, spec, bucket in self._batches:
            channel(tensor := self._local.zeros(spec))
            yield from zip(batch, bucket.unpackers[0](tensor) if bucket else [tensor])
