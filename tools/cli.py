"""The `nybble` command."""

from __future__ import annotations

import logging
from typing import Any

import click

from .. import NybbleError, __version__
from .lazy import LazyGroup

# "module:attribute" in this package. A module is imported only when its command is wanted.
COMMANDS = {
    "serve": "serve:serve",
    "plan": "plan:plan",
    "quantize": "quantize.command:quantize",
    "calibrate": "quantize.command:calibrate",
    "eval": "eval:evaluate",
    "bench": "bench.command:bench",
    "gpu-check": "gpu_check.command:gpu_check",
}


class Commands(LazyGroup):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except NybbleError as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=Commands,
    table=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(__version__, message="nybble %(version)s")
def nybble() -> None:
    """A torch-free server and quantizer for 4-bit language models."""
    logging.basicConfig(format="nybble: %(message)s")
    logging.getLogger("nybble").setLevel(logging.INFO)


def main() -> None:
    nybble(prog_name="nybble")
