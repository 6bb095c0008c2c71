"""`Scheduler`: how a rank starts its threads, and how they wait for each other."""

import threading
from collections.abc import Callable


class Scheduler:
    """This one leaves all to the operating system. The `simulated` transport has its own."""

    takes_turns = False

    def admit(self) -> None:
        """Called on a thread that is about to make a blocking call."""

    def start(self, target: Callable[[], None], name: str) -> threading.Thread:
        thread = threading.Thread(target=target, name=name, daemon=True)
        thread.start()
        return thread

    def join(self, thread: threading.Thread, timeout: float) -> None:
        thread.join(timeout)

    def condition(self) -> threading.Condition:
        """For `wait_for`, where running out of time means that a peer has not come."""
        return threading.Condition()

    def pause(self, until: Callable[[], object], timeout: float | None = None) -> float | None:
        """To be called before any other wait. Returns the timeout to give that wait."""
        return timeout


class HasScheduler:
    """A link whose ranks' threads must go through its scheduler."""

    scheduler: Scheduler
