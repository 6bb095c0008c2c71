"""Program order for traced calls.

An ordered effect keeps the calls within one computation in order. Between computations and eager
calls, order holds because a computation that has the effect returns only when it has run. So its
error is raised by its own caller, too, and cannot poison the next computation's token.
"""

import contextlib
import contextvars
import itertools
import queue
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, TypeAlias

import jax
from jax._src import dispatch, effects
from jax._src.api_util import InternalFloatingPointError
from jax._src.interpreters.pxla import ExecuteReplicated

from collectives import UnsupportedError
from collectives_jax.loops import keep_in_loops

# Takes None once a call is done, or else a text for XLA to fail with.
Finish: TypeAlias = Callable[[str | None], None]

_errors: dict[int, BaseException] = {}  # on their way through XLA, which carries only text
_serials, _lock = itertools.count(), threading.Lock()


class Order(effects.Effect):
    """The effect of one rank's calls. A rank that is a thread `serves` them itself."""

    def __init__(self, serves: bool) -> None:
        self.serves, self.used = serves, False
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.problem: str | None = None
        """That of a call which could not fail its computation. The later ones are skipped."""
        self._contexts: list[contextvars.Context] = []  # of the computations that are running

    def __str__(self) -> str:
        return "GroupCall"

    def perform(self, call: Callable[[], None], finish: Finish) -> None:
        """From XLA's thread. If the rank serves its calls, `finish` is called later."""
        if not self._contexts:
            finish(f"collectives cannot keep its calls in order under JAX {jax.__version__}.")
        elif self.serves:
            self._inbox.put(lambda: finish(_attempt(call)))
        else:
            finish(self._contexts[-1].copy().run(_attempt, call))

    def execute(self, computation: Callable[[], Any]) -> Any:
        """Dispatch a computation that has this effect, and wait for its end."""
        if self.serves and _rank_context().value is not self:
            raise UnsupportedError(
                "this function was traced by another rank. Import jax before starting ranks that "
                "are threads, so that each gets traces of its own."
            )
        self._contexts.append(context := contextvars.copy_context())
        try:
            results = self._serving(computation) if self.serves else self._awaited(computation)
            if self.problem:
                raise RuntimeError(self.problem)
            return results
        except InternalFloatingPointError as error:  # JAX would run it again, and so its calls
            raise FloatingPointError(f"invalid value ({error.ty}) in {error.name}") from None
        except Exception as error:
            serial = re.search(r"\[group call (\d+)\]", str(error))
            raise (serial and _errors.pop(int(serial[1]), None)) or error from None
        finally:
            self.problem = None
            self._contexts[:] = [each for each in self._contexts if each is not context]

    def _awaited(self, computation: Callable[[], Any]) -> Any:
        try:
            results = computation()
            dispatch.runtime_tokens.current_tokens.pop(self).block_until_ready()
        except BaseException:
            dispatch.runtime_tokens.clear()
            raise
        return results

    def _serving(self, computation: Callable[[], Any]) -> Any:
        """XLA has few threads, so none may wait for a peer. Another thread waits for XLA."""
        outcome: list[Any] = []

        settings = [flag(flag.value) for flag in (jax.enable_x64, jax.debug_nans, jax.debug_infs)]

        def wait() -> None:
            try:
                with contextlib.ExitStack() as stack:
                    for setting in settings:
                        stack.enter_context(setting)
                    outcome.append(self._awaited(computation))
            except BaseException as error:
                outcome.append(error)
            self._inbox.put(None)

        jax.effects_barrier()  # the other thread does not know this one's tokens
        threading.Thread(None, wait, "collectives-xla", daemon=True).start()
        while call := self._inbox.get():
            call()
        if isinstance(outcome[0], BaseException):
            raise outcome[0]
        return outcome[0]


def _attempt(call: Callable[[], None]) -> str | None:
    try:
        call()
    except BaseException as error:
        _errors[serial := next(_serials)] = error
        return f"[group call {serial}] {type(error).__name__}: {error}"
    return None


_of_process = Order(serves=False)
_idle: defaultdict[tuple[int, int], list[Order]] = defaultdict(list)
_made_context: list[Any] = []


def _rank_context() -> Any:
    """Part of the key of all JAX's caches. To make it empties them, so it is made late."""
    with _lock:
        if not _made_context:
            _made_context.append(jax.make_user_context(None))
    return _made_context[0]


def rank_state(rank: int, size: int) -> contextlib.AbstractContextManager[None]:
    """A state whose traces hold no group is used again, so that not every launch compiles anew."""

    @contextlib.contextmanager
    def state(context: Any) -> Iterator[None]:
        with _lock:
            order = idle.pop() if (idle := _idle[rank, size]) else Order(serves=True)
        with context(order):
            yield
        if not order.used:
            idle.append(order)

    return state(_rank_context())


def current(in_thread: bool = False) -> Order:
    """The effect for a call that this thread is tracing."""
    _install()
    order: Order | None = _made_context[0].value if _made_context else None
    if order is None and in_thread:  # JAX came after the launch. This holds until the thread ends
        _rank_context()(order := Order(serves=True)).__enter__()
    (order := order or _of_process).used = True
    return order


@cache
def _install() -> None:
    for table in (
        effects.ordered_effects,
        effects.shardable_ordered_effects,
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.remat_allowed_effects,
        effects.partial_eval_kept_effects,
    ):
        table.add_type(Order)
    ExecuteReplicated.__call__ = _execute  # type: ignore[method-assign]
    keep_in_loops(Order)


_dispatch = ExecuteReplicated.__call__


def _execute(executable: Any, *args: object) -> Any:
    computation = partial(_dispatch, executable, *args)
    for effect in executable.ordered_effects:
        if isinstance(effect, Order):
            if effect.serves:  # or XLA would run it later, on one of its few threads
                jax.block_until_ready(args)
            return effect.execute(computation)
    return computation()
