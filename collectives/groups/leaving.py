"""How a rank leaves its groups: it finishes its calls, and gives up unmatched receives."""

import contextlib
import logging
from collections.abc import Sequence
from concurrent.futures import wait
from functools import partial

from collectives.core.errors import CollectiveError, PeerError
from collectives.groups.communicator import Communicator
from collectives.groups.futures import CallFuture
from collectives.groups.hangs.recorder import site_of
from collectives.groups.inbox import post_end
from collectives.groups.receives import Receives

# The waits for a peer that may still send. They add up to three seconds.
_PAUSES = (0.02, 0.08, 0.3, 0.6, 2.0)


def leave(communicator: Communicator, cause: BaseException | None) -> list[BaseException]:
    """Close it and its subgroups; without a `cause`, after their non-blocking calls.

    Returns the errors of those calls that would be news to the caller.
    """
    leaving, given_up = communicator.with_subgroups(), set()
    try:
        if cause is None:
            given_up = _finish_calls(leaving)
    finally:
        for each in leaving:
            each.close(cause)
    echoes = PeerError if any(each.queues.heard_of_failure for each in leaving) else ()
    for each in leaving:
        each.queues.close()
    _drop_unmatched(leaving, given_up)
    errors = (error for each in leaving for error in each.queues.take_errors())
    return [error for error in errors if not isinstance(error, echoes)]


def _finish_calls(leaving: Sequence[Communicator]) -> set[CallFuture]:
    """Wait for the calls in flight, but not for long for receives. Returns those that are left."""

    def pending() -> list[CallFuture]:
        return [future for each in leaving for future in each.queues.pending()]

    for each in leaving:
        each.queues.drain(lambda future: not isinstance(future.queue, Receives))
    told: set[tuple[str, int]] = set()
    for pause in _PAUSES:
        while (futures := pending()) and (
            wait(futures, pause).done or any(map(_is_under_way, pending()))
        ):
            pass
        if futures and not any(future.has_callbacks for future in futures):  # which might send
            _tell_receivers(leaving, told)
    return set(pending())


def _is_under_way(future: CallFuture) -> bool:
    return not isinstance(future.queue, Receives) or future.queue.matched


def _tell_receivers(leaving: Sequence[Communicator], told: set[tuple[str, int]]) -> None:
    """Tell the peers that expect a message from this rank that none will come."""
    world, groups = leaving[0].world, {each.key: each for each in leaving}
    for rank, status in world.recorder.ask(range(world.link.size)).items():
        for call in status.calls:
            group = groups.get(call.group)
            expects = call.operation == "recv" and world.link.rank in call.peers
            if group and expects and rank in group.ranks and (call.group, rank) not in told:
                told.add((call.group, rank))
                peer = group.ranks.index(rank)
                group.queues.to(peer).run_after_current(partial(_tell, group, peer))


def _tell(communicator: Communicator, peer: int) -> None:
    with contextlib.suppress(CollectiveError):
        post_end(communicator, peer)


def _drop_unmatched(leaving: Sequence[Communicator], given_up: set[CallFuture]) -> None:
    sites: dict[str, None] = {}
    for each in leaving:
        for future in list(each.queues.unheard):
            error = future.error() if isinstance(future.queue, Receives) else None
            no_sender = isinstance(error, PeerError) and error._kind == "left"
            if future.entry and (
                no_sender or (future in given_up and (error or not future.finished()))
            ):
                del each.queues.unheard[future]
                sites[site_of(future.entry)] = None
    if sites:
        logging.getLogger("collectives").warning(
            "rank %d leaves with a receive that no send matched, posted at %s.",
            *(leaving[0].world.link.rank, ", ".join(sites)),
        )
