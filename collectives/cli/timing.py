"""Times contenders in turn within one run, so that the machine's drift touches all alike."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter

_TURN_SECONDS = 0.02  # long enough for a contender to find its caches and threads warm


@dataclass(frozen=True)
class Timing:
    """Seconds a call. `spread` is the samples' interquartile range as a share of their median."""

    first: float
    median: float
    spread: float
    samples: int


def race(
    contenders: Mapping[str, Callable[[], object]],
    seconds: float = 0.5,
    rounds: int = 7,
    agree: Callable[[int], int] = lambda count: count,
) -> dict[str, Timing]:
    """Time each contender for about `seconds`, and at least `rounds` turns.

    A contender must wait for its own results. Where ranks race together, `agree` turns each rank's
    count of calls or rounds into one that all share.
    """
    firsts = {name: _time(run, 1) for name, run in contenders.items()}
    warm = {name: min(_time(run, 1) for _ in range(2)) for name, run in contenders.items()}
    calls = {name: agree(max(1, int(_TURN_SECONDS / warm[name]))) for name in contenders}
    one_round = sum(calls[name] * warm[name] for name in contenders)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(agree(max(2, rounds, int(seconds * len(contenders) / one_round)))):
        for name, run in contenders.items():
            if calls[name] > 1:
                run()  # untimed: it pays for what the contender before it left behind
            samples[name].append(_time(run, calls[name]))
    return {name: _summary(firsts[name], samples[name]) for name in contenders}


def _time(run: Callable[[], object], calls: int) -> float:
    start = perf_counter()
    for _ in range(calls):
        run()
    return max(perf_counter() - start, 1e-9) / calls


def _summary(first: float, samples: list[float]) -> Timing:
    lower, median, upper = statistics.quantiles(samples, n=4, method="inclusive")
    return Timing(first, median, (upper - lower) / median, len(samples))
