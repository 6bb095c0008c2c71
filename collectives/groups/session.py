"""The path of a collective on one rank: describe, agree, move, deliver."""

from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any, NoReturn

from collectives.core.dtypes import Array
from collectives.core.errors import CollectiveError, PeerError
from collectives.core.operations import OPERATIONS
from collectives.core.request import Request
from collectives.core.specs import Tensor
from collectives.groups.algorithms.landing import Outlet
from collectives.groups.algorithms.plan import Plan
from collectives.groups.connection import Connection
from collectives.groups.handshake import frames
from collectives.groups.handshake.frames import NO_PLAN, STAMP_BYTES
from collectives.groups.handshake.headers import (
    Header,
    Note,
    Refusal,
    read_header,
    read_note,
    write_refusal,
)
from collectives.groups.handshake.offers import CallOptions, DefaultDevice, Given, Offers
from collectives.groups.work_queue import WorkQueue
from collectives.runtime.cache import BoundedCache
from collectives.runtime.tracing import active_traces, record
from collectives.transports.wire import reading

_Agreed = tuple[Plan, Sequence[Array], list[Tensor], Outlet | None, list[bytes] | None]


class _Refused(Exception):
    """Carries an error that every rank meets at the same point, so the group can go on."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Session:
    """A rank guesses that a call goes as the last one like it did, and says so in its frame.

    If all ranks guess alike, that frame was the whole agreement. If not, they read each other's
    headers, make or look up the plan, and send another frame, with the plan or with a refusal.
    """

    def __init__(self, connection: Connection, default: DefaultDevice, lane: WorkQueue) -> None:
        self._connection, self._link = connection, connection.link
        self._offers = Offers(self._link.rank, self._link.size, default)
        self._plans: BoundedCache[Plan] = BoundedCache()
        self._calls = self._replicates = 0
        self.lane = lane

    def call(self, terms: Callable[[], CallOptions], x: Any, out: Any = None) -> Any:
        """`terms` parses the arguments. It is called here, so that its errors reach all ranks."""
        return self.lane.run(self.run, terms, x, out, True)

    def poll(self, name: str, values: Callable[[], Iterable[int | None]]) -> Any:
        """For whoever holds the lane's turn: all ranks' notes, each with some integers."""
        return self.run(
            lambda: CallOptions(Request(name), values=tuple(values())), None, None, True
        )

    def count_replicate(self) -> int:
        self._replicates += 1
        return self._replicates

    def run(self, terms: Callable[[], CallOptions], x: Any, out: Any, blocking: bool) -> Any:
        """For whoever holds the lane's turn. A poll gives the ranks' notes."""
        connection, start = self._connection, perf_counter()
        if connection.ended:
            raise connection.refusal()
        self._calls += 1
        weights, numbers, notes, refused = None, (), None, None
        try:
            try:
                given = Given(self._offers, terms(), x, out, blocking)
            except Exception as error:
                self._refuse(error)
            plan, shared, sources, outlet, texts = self._agree(given)
            if plan.tally.needed:
                notes = self._read_notes(shared, texts)
                weights, numbers = self._add_up(plan, notes)
            results = plan.move(shared, sources, outlet, weights, connection.timeout)
        except _Refused as refusal:
            refused = refusal.error
        except BaseException as error:
            connection.broken_by(error)
            raise
        if refused:
            raise refused

        results = plan.arrange(results, numbers)
        if plan.recording:
            plan.recording.attach(self, self._calls, given.tensors, results, weights)
        result = plan.landing and plan.landing.deliver(given, outlet, results)
        if not plan.landing and given.terms.request.operation not in OPERATIONS:
            return notes
        if active_traces.get():
            record(plan.record(given, connection.transport, perf_counter() - start))
        return (result, plan.sizes(given)) if given.terms.return_sizes else result

    def _agree(self, given: Given) -> _Agreed:
        plan, header, note = given.offer.plan, given.offer.header, given.note
        if plan and (not note or plan.end + len(note) <= self._link.frame_bytes):
            try:
                sources, outlet = plan.bind(given)
            except Exception:  # it may be the guess that is wrong, and not the call
                pass
            else:
                shared, agreed = self._propose(plan, sources, header, note)
                if agreed:
                    return plan, shared, sources, outlet, None
                return self._negotiate(given, shared)
        try:
            frames.check_length(header, note)
        except CollectiveError as error:
            self._refuse(error)
        return self._negotiate(given, self._share_without_plan(header, note))

    def _negotiate(self, given: Given, shared: Sequence[Array]) -> _Agreed:
        offer = given.offer
        texts, headers, notes = self._read_headers(shared, offer.header, given.note)
        key = (offer, *texts)
        # A second turn is needed where the link offers a collective on some ranks only.
        for may_be_native in (True, False):
            try:
                plan = self._plans.get(key) if may_be_native else None
                if plan is None:
                    plan = Plan(self._link, given, texts, headers, may_be_native)
                sources, outlet = plan.bind(given)
            except Exception as error:
                self._refuse(error)
            shared, agreed = self._propose(plan, sources, offer.header, b"")
            if agreed:
                self._plans.put(key, plan, weight=1 + len(offer.specs) * len(texts))
                offer.plan = plan
                return plan, shared, sources, outlet, notes
            stamps = [frame[:STAMP_BYTES].tobytes() for frame in shared]
            others = [rank for rank, stamp in enumerate(stamps) if stamp != plan.stamp]
            self._read_headers(shared, offer.header, b"")
        raise PeerError("the ranks read the same headers, but made different plans.", others)

    def _propose(
        self, plan: Plan, sources: list[Tensor], header: bytes, note: bytes
    ) -> tuple[Sequence[Array], bool]:
        link, stamp, used = self._link, plan.stamp, plan.end
        frame = link.frame()
        if note:
            used = frames.write(link, stamp, header, note, used)
        else:
            frame.data[: len(plan.opening)] = plan.opening
        if plan.whole:
            plan.whole.pack(frame, sources)
        shared = link.share(used, self._connection.timeout)
        for other in shared:
            if other[:STAMP_BYTES].tobytes() != stamp:
                return shared, False
        return shared, True

    def _share_without_plan(self, header: bytes, note: bytes) -> Sequence[Array]:
        link = self._link
        used = frames.write(link, NO_PLAN, header, note, frames.payload_start(link, header))
        return link.share(used, self._connection.timeout)

    def _refuse(self, error: Exception) -> NoReturn:
        """Tell the other ranks, in place of this rank's next frame."""
        text = write_refusal(error)
        try:
            shared = self._share_without_plan(text, b"")
            frames.read_texts(self._link, shared, text, b"", self._connection.timeout)
        except PeerError as failure:  # the caller's own mistake is the more useful one to hear of
            self._connection.broken_by(failure)
        raise _Refused(error)

    def _read_headers(
        self, shared: Sequence[Array], header: bytes, note: bytes
    ) -> tuple[list[bytes], list[Header], list[bytes]]:
        texts, notes = frames.read_texts(self._link, shared, header, note, self._connection.timeout)
        read: dict[bytes, Header] = {}
        for rank, text in enumerate(texts):
            if text not in read:
                with reading(rank):
                    content = read_header(text)
                if isinstance(content, Refusal):
                    raise _Refused(content.error(rank))
                read[text] = content
        return texts, [read[text] for text in texts], notes

    def _read_notes(self, shared: Sequence[Array], texts: list[bytes] | None) -> list[Note]:
        notes = []
        for rank, text in enumerate(texts or frames.read_notes(self._link, shared)):
            with reading(rank):
                notes.append(read_note(text))
        return notes

    def _add_up(self, plan: Plan, notes: list[Note]) -> Any:
        try:
            return plan.tally.add_up(notes)
        except PeerError:
            raise
        except CollectiveError as error:
            raise _Refused(error) from None
