"""`nybble bench routing`: the effect of prefix-aware routing on the prefix cache's hit rate."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Sequence

import click

from .conversations import Turn, converse
from .server_process import running_server

_COUNT = click.IntRange(1, 100_000)


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--conversations", type=_COUNT, default=16, metavar="N", help="How many chats.")
@click.option("--turns", type=_COUNT, default=6, metavar="N", help="Turns in each chat.")
@click.option("--concurrency", type=_COUNT, default=8, metavar="N", help="Chats that are open at once.")
@click.option("--seed", type=int, default=0, help="For the chats' text.")
@click.argument("arguments", nargs=-1, required=True, type=click.UNPROCESSED, metavar="MODEL [FLAGS]...")
def routing(conversations: int, turns: int, concurrency: int, seed: int, arguments: tuple[str, ...]) -> None:
    """Compare the prefix cache's hit rate under prefix and random routing.

    It starts `nybble replicas MODEL FLAGS` anew for each, and sends it the same chats.
    """
    click.echo("routing  hit rate  tokens computed  chats on one replica  requests of each replica")
    for name in ("prefix", "random"):
        with running_server([*arguments, "--routing", name], {}, subcommand="replicas") as server:
            done = asyncio.run(converse(server.url, conversations, turns, concurrency, seed))
        click.echo(row(name, done))


def row(name: str, turns: Sequence[Turn]) -> str:
    """The counts are the servers' own, from each reply's usage."""
    prompt, cached = sum(turn.prompt_tokens for turn in turns), sum(turn.cached_tokens for turn in turns)
    replicas_used = Counter(chat for chat, _ in {(turn.conversation, turn.replica) for turn in turns})
    stayed = f"{sum(count == 1 for count in replicas_used.values())} of {len(replicas_used)}"
    shares = ", ".join(str(count) for _, count in Counter(turn.replica for turn in turns).most_common())
    return f"{name:7}  {cached / prompt:8.1%}  {prompt - cached:15}  {stayed:>20}  {shares}"
