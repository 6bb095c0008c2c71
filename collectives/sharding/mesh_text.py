"""The text of a mesh, as in `Mesh(dp=2, tp=2; ranks=0..3; devices=numpy*4)`."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby, repeat
from typing import Generic, TypeVar

from collectives.core.specs import Shape
from collectives.sharding.scanner import DIGITS, MOST_POSITIONS, Scanner

T = TypeVar("T")

NAME = r"[^\W\d]\w*"
DEVICE_NAME = r"[^\s,;*#()\[\]]+"


class Runs(Generic[T]):
    """A list as text has it. A few characters can stand for a million entries."""

    def __init__(self) -> None:
        self.runs: list[tuple[Sequence[T], int]] = []
        self._length = 0

    def add(self, run: Sequence[T], times: int) -> None:
        self.runs.append((run, times))
        self._length += len(run) * times

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        runs = chain.from_iterable(repeat(run, times) for run, times in self.runs)
        return chain.from_iterable(runs)


def written(
    shape: Shape,
    names: Sequence[str] | None,
    ranks: tuple[int, ...] | None,
    devices: Sequence[str] | None,
) -> str:
    labels = [f"{name}=" for name in names] if names else [""] * len(shape)
    parts = [", ".join(f"{label}{size}" for label, size in zip(labels, shape))]
    if ranks is not None:
        steady = len(ranks) > 2 and ranks == tuple(range(ranks[0], ranks[0] + len(ranks)))
        parts.append(f"ranks={ranks[0]}..{ranks[-1]}" if steady else f"ranks={_runs(ranks)}")
    if devices is not None:
        parts.append(f"devices={_runs(devices)}")
    return f"Mesh({'; '.join(parts)})"


def _runs(values: Sequence[object]) -> str:
    counted = ((value, len(list(run))) for value, run in groupby(values))
    return ", ".join(f"{value}*{count}" if count > 1 else str(value) for value, count in counted)


def read_fields(
    scanner: Scanner,
) -> tuple[list[tuple[str | None, int]], Runs[int] | None, Runs[str] | None]:
    """The name and size of each axis, the ranks, and the devices."""
    scanner.expect("mesh", "a mesh, such as Mesh(dp=2, tp=4)")
    ranks = devices = None
    with scanner.brackets():
        axes = scanner.listed(lambda: _read_axis(scanner), "axes")
        while scanner.take(";") and not scanner.sees(r"[\])]"):
            if ranks is None and scanner.take(r"ranks\s*="):
                ranks = _read_runs(scanner, _read_ranks)
            elif devices is None and scanner.take(r"devices\s*="):
                devices = _read_runs(scanner, _read_devices)
            else:
                scanner.fail("expected 'ranks=' or 'devices=', each at most once")
    return axes, ranks, devices


def _read_axis(scanner: Scanner) -> tuple[str | None, int]:
    name = scanner.take(NAME)
    if name:
        scanner.expect("=", "'=' and the axis's size")
    return name, scanner.integer("an axis's size")


def _read_ranks(scanner: Scanner) -> Sequence[int]:
    if many := scanner.take_many(DIGITS):
        return list(map(int, many))
    first = scanner.integer("a rank")
    return range(first, (scanner.integer("the last rank") if scanner.take(r"\.\.") else first) + 1)


def _read_devices(scanner: Scanner) -> Sequence[str]:
    names = scanner.take_many(DEVICE_NAME) or [scanner.expect(DEVICE_NAME, "a device's name")]
    return [name.lower() for name in names]


def _read_runs(scanner: Scanner, read: Callable[[Scanner], Sequence[T]]) -> Runs[T]:
    values = Runs[T]()
    for _ in scanner.entries():
        start, run = scanner.index, read(scanner)
        times = scanner.integer("a count") if scanner.take(r"\*") else 1
        if len(run) * times < 1:
            scanner.fail("expected one or more positions", start)
        scanner.check_limit(len(values) + len(run) * times, MOST_POSITIONS, "positions", start)
        values.add(run, times)
    return values
