"""Lines on logarithmic axes, in a file. matplotlib is optional, so it is imported on use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ... import NybbleError

LIMIT = "limit"  # the line of this name is dashed
COLUMNS = 3  # of panels


@dataclass(frozen=True, slots=True)
class Panel:
    title: str
    x_label: str
    y_label: str
    lines: Mapping[str, Mapping[float, float]]  # by name: y for each x


def draw(path: Path, heading: Sequence[str | None], panels: Sequence[Panel]) -> None:
    from matplotlib.figure import Figure

    columns, rows = min(len(panels), COLUMNS), -(-len(panels) // COLUMNS)
    figure = Figure(figsize=(max(4.5 * columns, 7.5), 3.4 * rows + 1), layout="constrained")
    figure.suptitle("\n".join(filter(None, heading)), fontsize=10, parse_math=False)
    names = list(dict.fromkeys(name for panel in panels for name in panel.lines if name != LIMIT))
    for index, panel in enumerate(panels):
        _draw_panel(figure.add_subplot(rows, columns, index + 1), panel, names)
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise NybbleError(f"cannot write {path} ({error.strerror}): give another --plot") from None


def _draw_panel(axes: Any, panel: Panel, names: list[str]) -> None:
    """A name has the same colour in every panel."""
    from matplotlib.ticker import LogLocator

    lines = {name: points for name, points in panel.lines.items() if points}
    axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label)
    if not lines:
        return
    for name, points in lines.items():
        style = ("--", "grey") if name == LIMIT else ("o-", f"C{names.index(name)}")
        axes.loglog(list(points), list(points.values()), style[0], color=style[1], label=name, markersize=4)
    ticks = sorted({x for points in lines.values() for x in points})
    axes.set_xticks(ticks, [f"{tick:,g}" for tick in ticks])
    low, high = axes.get_ylim()
    axes.set_ylim(low / 1.5, high * 1.5)  # so that even a flat line has two ticks beside it
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axes.yaxis.set_major_formatter("{x:,.10g}")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
