"""The parameters of `nybble replicas`: those of `serve`, and four more."""

from __future__ import annotations

import click

from ..environment import FromEnvironment
from ..serve import serve

_COUNT = click.IntRange(1, 4096)

PARAMETERS = [
    *serve.params,
    click.Option(["--replicas"], type=_COUNT, default=2, metavar="N", help="How many to start, and to keep."),
    click.Option(
        ["--max-replicas"], type=_COUNT, metavar="N", help="Add replicas under load, up to so many."
    ),
    click.Option(
        ["--target-requests"],
        type=_COUNT,
        default=32,
        metavar="N",
        help="With --max-replicas, the open requests that each replica should have.",
    ),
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
