"""`python -m nybble.tools.dev.accuracy_plot docs/quantize.md docs/kl-by-size.png`: KL against file size.

The figures are read from the page's own table, so that they stand in one place.
"""

from __future__ import annotations

import re
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import click

HEADER = "| Model | Method | MB |"
SERIES = {  # by how a method's name starts: the legend's text, and the style
    "`mixed": ("nybble mixed", "o-C0"),
    "`": ("nybble, other methods", "sC9"),
    "llama.cpp": ("llama.cpp", "^C1"),
    "": ("other peers", "vC7"),
}


class AccuracyRow(NamedTuple):
    method: str
    megabytes: float
    kl: float


def read_table(page: str) -> dict[str, list[AccuracyRow]]:
    """By model."""
    if HEADER not in page:
        raise click.ClickException(f"the page has no table that starts with {HEADER}")
    lines = takewhile(bool, page[page.index(HEADER) :].splitlines())
    names, _, *rows = ([cell.strip(" *†") for cell in line.strip("|").split("|")] for line in lines)
    found: dict[str, list[AccuracyRow]] = {}
    for row in (dict(zip(names, cells, strict=True)) for cells in rows):
        measured = AccuracyRow(row["Method"], float(row["MB"].replace(",", "")), float(row["KL"]))
        found.setdefault(row["Model"], []).append(measured)
    return found


@click.command()
@click.argument("page", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("picture", type=click.Path(dir_okay=False, path_type=Path))
def plot(page: Path, picture: Path) -> None:
    """Draw each model that has several rows in the PAGE's table."""
    from matplotlib.figure import Figure

    models = {name: rows for name, rows in read_table(page.read_text("utf-8")).items() if len(rows) > 1}
    figure = Figure(figsize=(5.5 * len(models), 4.2), layout="constrained")
    for index, (model, rows) in enumerate(models.items(), 1):
        _draw(figure.add_subplot(1, len(models), index), model, rows)
    figure.savefig(picture, dpi=100)


def _draw(axes: Any, model: str, rows: list[AccuracyRow]) -> None:
    from matplotlib.ticker import LogLocator

    for start, (label, style) in SERIES.items():
        own = sorted(
            (row.megabytes, row.kl) for row in rows if start == next(filter(row.method.startswith, SERIES))
        )
        if own:
            axes.semilogy(*zip(*own, strict=True), style, label=label)
    for row in rows:
        name = re.sub(r"`|llama\.cpp | --.*|, groups of \d+|on the | text", "", row.method)
        axes.annotate(name, (row.megabytes, row.kl), (6, 2), textcoords="offset points", fontsize=8)
    axes.set(title=f"SmolLM2-{model}", xlabel="file size, MB", ylabel="KL from the original, nats")
    axes.margins(x=0.45, y=0.15)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)


if __name__ == "__main__":
    plot()
