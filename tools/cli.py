"""The `nybble` command."""

from __future__ import annotations

from typing import Any

import click

from .. import NybbleError, __version__
from ..server.log import start_log
from .lazy import LazyGroup
from .switching.commands import adopt

# "module:attribute" in this package. A module is imported only when its command is used.
COMMANDS = {
    "serve": "serve:serve",
    "replicas": "replicas.command:replicas",
    "chat": "chat:chat",
    "plan": "plan:plan",
    "compile": "compile:compile_kernels",
    "quantize": "quantize.command:quantize",
    "calibrate": "quantize.command:calibrate",
    "convert": "convert:convert",
    "eval": "eval:evaluate",
    "bench": "bench.command:bench",
    "gpu-check": "gpu_check.command:gpu_check",
    "check_env": "check_env.command:check_env",
    "list": "lmdeploy.templates:list_templates",  # this and the next are LMDeploy's, and are hidden
    "page": "lmdeploy.page:page",
}


class Commands(LazyGroup):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        return super().resolve_command(ctx, adopt(ctx, args))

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
    start_log("plain")


def main() -> None:
    nybble(prog_name="nybble")
