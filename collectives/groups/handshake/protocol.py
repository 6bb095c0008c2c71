"""The handshake that opens every collective.

A rank guesses that a call goes as the last one of its signature did, and says so in its frame. If
all ranks guess alike, that frame was the whole handshake. If not, they read each other's headers,
and make or look up the plan. If only the shapes of a small call are new, they go on with it.
Otherwise they send another frame: with the plan's digest, or with a refusal.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, TypeAlias

from collectives.core.dtypes import Array
from collectives.core.errors import CollectiveError, PeerError
from collectives.core.interrupts import raise_if_interrupt
from collectives.core.numbers import stays_in_python
from collectives.core.rules import scatter_advice
from collectives.core.specs import Tree
from collectives.groups.handshake import frames
from collectives.groups.handshake.compare import Agreement, agree
from collectives.groups.handshake.descriptions import Description
from collectives.groups.handshake.frames import DIGEST_BYTES, NO_PLAN
from collectives.groups.handshake.headers import (
    Header,
    Refusal,
    kind_part,
    read_header,
    read_scalars,
    write_refusal,
)
from collectives.groups.handshake.scalars import ScalarReducer
from collectives.plugins.transport import Link
from collectives.runtime.cache import BoundedCache
from collectives.runtime.invocation import Invocation
from collectives.runtime.plan import Plan
from collectives.transports.wire import reading


class RankPlan(NamedTuple):
    """One rank's plan for an agreed call, and what the handshake must know of it."""

    plan: Plan | None  # None for a call with no tensors, such as a barrier
    end: int  # where the payload stops in this rank's frame
    pack: Callable[[Array, Sequence[Array]], None] | None = None  # puts that payload in the frame
    routes: bytes = b""  # says which leaves go by the link's own collectives, if any do
    sizes: Callable[[Invocation], Tree] | None = None  # for `return_sizes`


# The spans are the bytes of each rank's frame that a payload may take. With False, the link's own
# collectives may not be used.
Planner: TypeAlias = Callable[[Invocation, Description, Agreement, Sequence[range], bool], RankPlan]


class Proposal(NamedTuple):
    """This rank's plan, with the digest and the start of the frame that announce it."""

    planned: RankPlan
    agreement: Agreement
    texts: Sequence[bytes]  # the ranks' headers
    digest: bytes
    opening: bytes  # how the frame starts, if there are no inline scalars
    reducer: ScalarReducer | None
    # If the digest is that of a kind: where each rank's lengths are, and what they must be.
    lengths: Sequence[tuple[int, slice, bytes]] | None


class Refused(Exception):
    """Carries an error that every rank meets at the same point, so that the group can go on.

    `failure` is set if the link broke while the other ranks were being told.
    """

    def __init__(self, error: Exception, failure: PeerError | None = None) -> None:
        self.error, self.failure = error, failure


class Handshake:
    """One rank's side of the handshakes of one group."""

    def __init__(self, link: Link, planner: Planner) -> None:
        self._link, self._planner = link, planner
        self._proposals: BoundedCache[Proposal] = BoundedCache()

    def open(self, invocation: Invocation, description: Description, scalars: bytes) -> Proposal:
        """Agree on the call with all ranks, and bind its plan to the invocation.

        If the invocation has `frames`, the replay has shared this call's first frame already.
        """
        link, header, timeout, texts = self._link, description.header, invocation.timeout, None
        guess: Proposal | None = None if invocation.frames else description.last_agreed
        if guess and scalars and guess.planned.end + len(scalars) > link.frame_bytes:
            guess = None
        if guess and guess.planned.plan:
            try:
                guess.planned.plan.bind(invocation)
            except CollectiveError as error:  # it may be the guess that is wrong, and not the call
                raise_if_interrupt(error)
                guess = None
            except Exception as error:
                self.refuse(error, timeout)
        if guess is None and not invocation.frames:
            try:
                frames.check_length(header, scalars)
            except CollectiveError as error:
                self.refuse(error, timeout)
            invocation.frames = self._share_without_plan(header, scalars, timeout)
        if guess is None or not self._propose(guess, invocation, header, scalars):
            by_kind = frames.all_by_kind(invocation.frames)
            told, headers, texts = self._read_headers(invocation, header, scalars)
            guess = self._fit(invocation, description, told, headers) if by_kind else None
            guess = guess or self._negotiate(invocation, description, told, headers)
            self._proposals.put((description, *told), guess, 1 + len(invocation.specs) * len(told))
            description.last_agreed = guess
        if guess.reducer:
            self._reduce(guess.reducer, invocation, texts)
        return guess

    def _fit(
        self,
        invocation: Invocation,
        description: Description,
        texts: list[bytes],
        headers: list[Header],
    ) -> Proposal | None:
        """Plan a small call whose payloads are in the frames already; None if the shapes mismatch.

        It cannot refuse, since ranks that replay the call may have returned by now.
        """
        proposal = self._proposals.get((description, *texts))
        if proposal is None or proposal.lengths is None:
            try:
                agreement = agree(headers)
            except CollectiveError as error:
                raise_if_interrupt(error)
                return None
            if agreement.fitted or not agreement.outs_fit:
                return None
            proposal = self._plan(invocation, description, texts, agreement, may_be_native=False)
            if proposal.lengths is None:
                raise PeerError("a rank sent lengths that its frame cannot hold.")
        if proposal.planned.plan:
            proposal.planned.plan.bind(invocation)
        return proposal

    def _negotiate(
        self,
        invocation: Invocation,
        description: Description,
        texts: list[bytes],
        headers: list[Header],
    ) -> Proposal:
        """The plan that all ranks confirm in another frame, if none refuses."""
        # A second turn is needed where the link offers a collective on some ranks only.
        for may_be_native in (True, False):
            try:
                proposal = self._proposals.get((description, *texts)) if may_be_native else None
                if proposal is None:
                    tree = next((header.treespec.tree for header in headers if header.treespec), ())
                    with scatter_advice(headers[0].request.operation, tree or None):
                        proposal = self._plan(
                            invocation, description, texts, agree(headers), may_be_native
                        )
                if proposal.planned.plan is None:  # so no rank has anything left to refuse
                    return proposal
                proposal.planned.plan.bind(invocation)
            except Exception as error:
                self.refuse(error, invocation.timeout)
            if self._propose(proposal, invocation, description.header, b""):
                return proposal
            digests = [frame[:DIGEST_BYTES].tobytes() for frame in invocation.frames]
            others = [rank for rank, digest in enumerate(digests) if digest != proposal.digest]
            self._read_headers(invocation, description.header, b"")
        raise PeerError("the ranks read the same headers, but made different plans.", others)

    def _plan(
        self,
        invocation: Invocation,
        description: Description,
        texts: list[bytes],
        agreement: Agreement,
        may_be_native: bool,
    ) -> Proposal:
        link, lengths = self._link, None
        spans = [frames.payload_span(link, text) for text in texts]
        planned = RankPlan(None, spans[link.rank].start)
        if agreement.senders:
            planned = self._planner(invocation, description, agreement, spans, may_be_native)
        way = frames.ON_LINK if planned.routes else frames.ON_HOST
        in_frames = planned.pack or all(map(stays_in_python, agreement.call.leaves))
        if in_frames and agreement.any_shape and frames.is_short(link, max(map(len, texts))):
            told = [text[len(kind_part(text)) :] for text in texts]
            way, places = frames.BY_KIND, map(frames.lengths_span, texts)
            lengths = [each for each in zip(range(link.size), places, told) if each[2]]
        digest = frames.digest_of([*texts, planned.routes] if planned.routes else texts, way)
        reducer = ScalarReducer(agreement, link.rank)
        opening = frames.opening(link, digest, description.header)
        return Proposal(
            planned, agreement, texts, digest, opening, reducer if reducer.needed else None, lengths
        )

    def _propose(
        self, proposal: Proposal, invocation: Invocation, header: bytes, scalars: bytes
    ) -> bool:
        """Share a frame that is ready for this plan, and say whether every rank's was."""
        link, (planned, _, _, digest, opening, _, lengths) = self._link, proposal
        frame, used = link.frame(), planned.end
        if scalars:
            used = frames.write(link, digest, header, scalars, used)
        else:
            frame.data[: len(opening)] = opening
        if planned.pack:
            planned.pack(frame, invocation.sources)
        invocation.frames = shared = link.share(used, invocation.timeout)
        for other in shared:
            if other[:DIGEST_BYTES].tobytes() != digest:
                return False
        for rank, span, expected in lengths or ():
            if shared[rank][span].tobytes() != expected:
                return False
        return True

    def _share_without_plan(
        self, header: bytes, scalars: bytes, timeout: float | None
    ) -> Sequence[Array]:
        link = self._link
        used = frames.write(link, NO_PLAN, header, scalars, frames.payload_span(link, header).start)
        return link.share(used, timeout)

    def refuse(self, error: Exception, timeout: float | None) -> NoReturn:
        """Tell the other ranks of `error`, in place of this rank's next frame."""
        raise_if_interrupt(error)  # which must not wait for them
        text = write_refusal(error)
        try:
            shared = self._share_without_plan(text, b"", timeout)
            frames.read_texts(self._link, shared, text, b"", timeout)
        except PeerError as failure:  # the caller's own mistake is the more useful one to hear of
            raise Refused(error, failure) from None
        raise Refused(error)

    def _read_headers(
        self, invocation: Invocation, header: bytes, scalars: bytes
    ) -> tuple[list[bytes], list[Header], list[bytes]]:
        texts, all_scalars = frames.read_texts(
            self._link, invocation.frames, header, scalars, invocation.timeout
        )
        read: dict[bytes, Header] = {}
        for rank, text in enumerate(texts):
            if text not in read:
                with reading(rank):
                    content = read_header(text)
                if isinstance(content, Refusal):
                    raise Refused(content.error(rank))
                read[text] = content
        return texts, [read[text] for text in texts], all_scalars

    def _reduce(
        self, reducer: ScalarReducer, invocation: Invocation, texts: list[bytes] | None
    ) -> None:
        scalars = []
        for rank, text in enumerate(texts or frames.read_scalars(self._link, invocation.frames)):
            with reading(rank):
                scalars.append(read_scalars(text))
        try:
            invocation.weights, invocation.numbers = reducer.reduce(scalars)
        except PeerError:
            raise
        except CollectiveError as error:
            raise Refused(error) from None
