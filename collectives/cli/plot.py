"""The benchmark's plot: a panel for each list of devices and operation, a line for each route."""

import importlib.util
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from collectives.cli.results import Row
from collectives.core.errors import ArgumentError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FORMATS = (".png", ".svg", ".pdf")
_MARKERS = "os^Dv<>"
_MOST_TICKS = 6


def check_can_draw(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ArgumentError(f"--plot is {path}, but must end in one of {', '.join(_FORMATS)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise ArgumentError("--plot needs matplotlib: pip install 'collectives-dispatch[plot]'.")


def draw(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    operations = list(dict.fromkeys(row.operation for row in rows))
    lists = list(dict.fromkeys(row.devices for row in rows))
    figure = Figure(figsize=(max(5, 3.6 * len(lists)), 3.2 * len(operations)), layout="constrained")
    grid = figure.subplots(len(operations), len(lists), squeeze=False, sharey=True)
    ways, dtypes = (list(dict.fromkeys(map(key, rows))) for key in (_way, lambda row: row.dtype))
    for (i, operation), (j, devices) in itertools.product(enumerate(operations), enumerate(lists)):
        panel = [row for row in rows if (row.operation, row.devices) == (operation, devices)]
        _draw_panel(grid[i, j], panel, ways, dtypes)
        grid[i, j].set_title(f"{operation}\n{_briefly(devices)}", fontsize=9, wrap=True)
    figure.supxlabel("size", fontsize=10)
    figure.supylabel("algbw (GB/s), higher is better", fontsize=10)
    figure.savefig(path, dpi=110)


def _draw_panel(axes: "Axes", rows: Sequence[Row], ways: list[str], dtypes: list[str]) -> None:
    if not rows:
        return axes.set_axis_off()
    for way, dtype in dict.fromkeys((_way(row), row.dtype) for row in rows):
        line = sorted((r.size, r.algbw / 1e9) for r in rows if (_way(r), r.dtype) == (way, dtype))
        axes.loglog(
            *zip(*line),
            color=f"C{ways.index(way)}",
            linestyle="--" if way.startswith("emulated") else "-",
            marker=_MARKERS[dtypes.index(dtype) % len(_MARKERS)],
            markersize=4,
            label=f"{way}, {dtype}",
        )
    if wrong := [(row.size, row.algbw / 1e9) for row in rows if row.wrong]:
        axes.plot(*zip(*wrong), "rx", markersize=12, label="wrong result")
    sizes = sorted({row.size for row in rows})
    ticks = sizes[:: -(-len(sizes) // _MOST_TICKS)]
    axes.set_xticks(ticks, list(map(_bytes, ticks)))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8, loc="lower right")
    return None


def _way(row: Row) -> str:
    return f"{'both routes' if row.both_routes else row.route}: {row.engine}"


def _briefly(devices: Sequence[str]) -> str:
    kinds = (name.rstrip("0123456789").rstrip(":") for name in devices)
    runs = [(kind, len(list(run))) for kind, run in itertools.groupby(kinds)]
    return ", ".join(kind if count == 1 else f"{count} x {kind}" for kind, count in runs)


def _bytes(size: int) -> str:
    for unit, scale in ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10):
        if size >= 0.99 * scale:  # sizes are rounded down to whole shares
            return f"{size / scale:.3g} {unit}"
    return f"{size} B"
