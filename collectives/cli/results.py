"""The benchmark's rows: as text, and as JSON that every later release must be able to read."""

import json
import reprlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from collectives.core.errors import ArgumentError

FORMAT, VERSION = "collectives-bench", 1
_MOST_BYTES = 1 << 26
_COLUMNS = "{:>11} {:>10} {:>9} {:>5} {:>10} {:>5} {:>8} {:>8} {:>6} {:>10} {:>8}  {:<9} {}"
HEADER = "\n".join(
    _COLUMNS.format(*line.split(",")).rstrip()
    for line in (
        "size,count,type,op,time,+-,algbw,busbw,#wrong,first,speedup,route,engine",
        "(B),(elements),,,(us),,(GB/s),(GB/s),,(us),,,",
    )
)


@dataclass(frozen=True)
class Row:
    """One way to run one call. Times are in seconds, and bandwidths in bytes a second."""

    operation: str
    devices: tuple[str, ...]
    size: int
    count: int
    dtype: str
    op: str | None
    route: str
    engine: str
    both_routes: bool  # route="emulated" takes the very same steps
    time: float
    spread: float
    first_time: float
    algbw: float
    busbw: float
    wrong: int

    @property
    def title(self) -> str:
        return f"{self.operation} on {' '.join(self.devices)}"

    @property
    def case(self) -> tuple[object, ...]:
        """Equal for the rows that time one call in different ways."""
        return self.title, self.dtype, self.size, self.op

    def line(self, others: Sequence["Row"]) -> str:
        """As text. Its speedup is the time of the emulated row among `others` over its own."""
        emulated = next((row for row in others if row.route == "emulated"), None)
        compared = self.route == "native" and emulated and self.time
        return _COLUMNS.format(
            self.size,
            self.count,
            self.dtype,
            self.op or "-",
            f"{self.time * 1e6:.1f}",
            f"{self.spread / 2:.0%}",
            f"{self.algbw / 1e9:.3f}",
            f"{self.busbw / 1e9:.3f}",
            self.wrong,
            f"{self.first_time * 1e6:.0f}",
            f"{emulated.time / self.time:.2f}x" if compared and emulated else "-",
            self.route,
            self.engine + " (the same on both routes)" * self.both_routes,
        )


def write(path: Path, machine: dict[str, object], rows: Sequence[Row]) -> None:
    document = {"format": FORMAT, "version": VERSION, "machine": machine}
    path.write_text(json.dumps(document | {"rows": list(map(asdict, rows))}, indent=1) + "\n")


def read(path: Path) -> tuple[dict[str, Any], list[Row]]:
    """Fields that it does not know are ignored, so adding one needs no new version."""
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ArgumentError(f"{path} is too large: the limit is {_MOST_BYTES >> 20} MiB.")
    try:
        document = json.loads(data)
        if document["format"] != FORMAT:
            raise ValueError(f"its format is {document['format']!r}")
        version = document["version"]
        if version <= VERSION:
            return dict(document["machine"]), list(map(_row, document["rows"]))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ArgumentError(f"{path} is not from 'collectives bench --json': {cause}") from error
    raise ArgumentError(
        f"{path} is of version {version}, and this release reads up to {VERSION}. Upgrade it."
    )


def _row(stored: dict[str, Any]) -> Row:
    values = {field.name: stored[field.name] for field in fields(Row)}
    for field in fields(Row):
        if not _fits(values[field.name], field.type):
            raise ValueError(f"a row's {field.name} is {reprlib.repr(values[field.name])}")
    values["devices"] = tuple(values["devices"])
    return Row(**values)


def _fits(value: object, kind: object) -> bool:
    if kind in (int, float, bool):
        return isinstance(value, int | float) and 0 <= value < 1 << 63
    if kind == tuple[str, ...]:
        return isinstance(value, list) and all(_fits(each, str) for each in value)
    return value.isprintable() if isinstance(value, str) else value is None and kind is not str
