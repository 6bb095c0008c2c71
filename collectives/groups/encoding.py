"""Any value that a move carries, as bytes. It has the parts of a message, and nothing is pickled.

byte counts of the header, the scalars and the leaves | header | inline scalars | leaves
"""

import struct
from collections.abc import Iterator

import numpy as np

from collectives.core.dtypes import Array
from collectives.core.request import Request
from collectives.core.specs import Device, Tree
from collectives.groups.communicator import Communicator
from collectives.groups.handshake.descriptions import Descriptions
from collectives.groups.handshake.frames import MOST_TEXT, check_length
from collectives.groups.handshake.headers import Header, fits_specs, read_header, read_scalars
from collectives.groups.inbox import Message, Packing
from collectives.groups.message_plans import RecvPlan, SendPlan
from collectives.runtime.buckets import BYTE, FlatBuffer
from collectives.runtime.invocation import CallOptions
from collectives.transports.wire import expect, reading

_COUNTS = struct.Struct("<IIQ")


class Codec:
    """One rank's encoder and decoder."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator, self._describe = communicator, Descriptions(0, 1).describe

    def encode(self, x: Tree) -> Array:
        communicator = self._communicator
        options = CallOptions(Request("send"))
        invocation, description = self._describe(options, x, None, communicator.world.device)
        header, scalars = description.header, description.scalars(invocation)
        check_length(header, scalars)
        arrays = SendPlan(communicator, invocation.specs).read_all(invocation)
        nbytes = sum(array.nbytes for array in arrays)
        text = _COUNTS.pack(len(header), len(scalars), nbytes) + header + scalars
        encoded = np.empty(len(text) + nbytes, BYTE)
        encoded.data[: len(text)] = text
        FlatBuffer(arrays, encoded[len(text) :]).packed()
        return encoded

    def decode(self, encoded: Array, senders: range, device: Device) -> list[Tree]:
        """The values that lie end to end, one from each sender. They allocate no more than that."""
        parts = list(_parts(encoded, senders))
        options = CallOptions(Request("recv"), device=device)
        communicator, values = self._communicator, []
        home = communicator.home(device, communicator.world.device)
        invocation, description = self._describe(options, None, None, home)
        for rank, (header, message, leaves) in zip(senders, parts):
            plan = RecvPlan(communicator, invocation, description, header, message)
            arrays, finish, _ = plan.bind(invocation, message, rank)
            FlatBuffer([arrays[i] for i in range(len(arrays))], leaves).unpack()
            values.append(finish())
        return values


def _parts(encoded: Array, senders: range) -> Iterator[tuple[Header, Message, Array]]:
    for rank in senders:
        with reading(rank):
            header_bytes, scalar_bytes, nbytes = _COUNTS.unpack_from(encoded.data)
            start = _COUNTS.size + header_bytes + scalar_bytes
            if header_bytes + scalar_bytes > MOST_TEXT or start + nbytes > encoded.size:
                raise ValueError("its lengths are out of range")
            text = encoded[_COUNTS.size :][:header_bytes].tobytes()
            header = expect(Header, read_header(text))
            scalars = read_scalars(encoded[start - scalar_bytes : start].tobytes())
            packing = Packing(header.specs)
            given = header.specs or header.treespec
            if not (given and fits_specs(scalars.numbers, packing.number_specs)):
                raise ValueError("its values do not fit it")
            if nbytes != sum(packing.nbytes):
                raise ValueError("its tensors do not fit it")
        yield header, Message(0, text, header, scalars, packing, []), encoded[start:][:nbytes]
        encoded = encoded[start + nbytes :]
