"""The parameters of `nybble replicas`: those of `serve`, and four more."""

from __future__ import annotations

import click

from ..environment import FromEnvironment
from ..serve import serve


def _count(name: str, text: str, default: int | None = None) -> click.Option:
    return click.Option([name], type=click.IntRange(1, 4096), default=default, metavar="N", help=text)


PARAMETERS = [
    *serve.params,
    _count("--replicas", "How many to start, and to keep.", 2),
    _count("--max-replicas", "Add replicas under load, up to so many."),
    _count("--target-requests", "With --max-replicas, the open requests that each replica should have.", 32),
    click.Option(
        ["--routing"],
        type=click.Choice(["prefix", "random"]),
        default="prefix",
        help="prefix keeps a conversation on the replica that has it cached.",
    ),
]


def api_keys_from_environment() -> list[str]:
    """Serve may build the application on a node that lacks the secret, while the gateway's node has it."""
    command = FromEnvironment("replicas", params=PARAMETERS)
    keys: list[str] = command.make_context("replicas", ["MODEL"]).params["api_keys"]
    return keys
