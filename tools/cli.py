"""The `nybble` command."""

from __future__ import annotations

import importlib
import logging
from typing import Any

import click

from .. import NybbleError, __version__

# "module:attribute" in this package. A module is imported only when its command is wanted.
COMMANDS = {
    "serve": "serve:serve",
    "plan": "plan:plan",
    "eval": "eval:evaluate",
    "bench": "bench.command:bench",
    "gpu-check": "gpu_check.command:gpu_check",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, attribute = COMMANDS[cmd_name].split(":")
        command: click.Command = getattr(importlib.import_module(f".{module}", __package__), attribute)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except NybbleError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, message="nybble %(version)s")
def nybble() -> None:
    """A torch-free server for 4-bit language models."""
    logging.basicConfig(format="nybble: %(message)s")
    logging.getLogger("nybble").setLevel(logging.INFO)


def main() -> None:
    nybble(prog_name="nybble")
