"""The flags that several benchmarks share."""

from __future__ import annotations

import re
from importlib.util import find_spec
from pathlib import Path

import click

MAX_TOKENS = 16384  # in one step; the kernels' grids allow little more
PLOT_SUFFIXES = (".svg", ".png", ".pdf")


def counts(text: str) -> list[int]:
    if re.fullmatch(r" *\d+( *, *\d+)* *", text):
        numbers = sorted(set(map(int, text.split(","))))
        if numbers[0] > 0 and numbers[-1] <= MAX_TOKENS:
            return numbers
    raise ValueError(f"{text!r} is not a list such as 1,16,64, of numbers from 1 to {MAX_TOKENS}")


def _plot_file(text: str) -> Path:
    """Checked now, so that a long run does not end in an error."""
    path = Path(text).expanduser()
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"{text!r} does not end in {', '.join(PLOT_SUFFIXES)}")
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {str(path.parent)!r}")
    if not find_spec("matplotlib"):
        raise ValueError("a plot needs matplotlib: install it, or nybble's plot extra")
    return path


json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
plot_flag = click.option(
    "--plot", type=_plot_file, metavar="FILE", help="Also draw the figures, as .svg, .png or .pdf."
)
context_flag = click.option(
    "--context",
    type=click.IntRange(1, 1 << 20),
    metavar="N",
    help="Tokens that each request already has. Default: 1024 on a GPU, and 128 elsewhere.",
)
peers_flag = click.option("--peers/--no-peers", default=True, help="Time the peers that are installed, too.")
peer_python_flag = click.option(
    "--peer-python",
    envvar="NYBBLE_PEER_PYTHON",
    show_envvar=True,
    metavar="PYTHON",
    help="The Python that has torch and transformers. Default: this one.",
)
