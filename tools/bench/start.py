"""`nybble bench start`: the time from the command `nybble serve` to its first token."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Sequence

import click
import msgspec

from ...server.engine.startup import milestones
from ..environment import KEYS
from .flags import json_flag
from .load_run import send_one_request
from .server_process import READY, Server, running_server
from .tables import columns, json_text


class Start(msgspec.Struct):
    seconds: float
    phases: dict[str, float]  # seconds from the command to the end of each


class StartReport(msgspec.Struct):
    server: str  # its own start-up line
    runs: list[Start]

    def table(self) -> str:
        """The two processes start concurrently, so a phase's own time is not always the gap before it."""
        names = dict.fromkeys(name for run in self.runs for name in run.phases)
        rows = [{"seconds until the end of": name} for name in names]
        for number, run in enumerate(self.runs, 1):
            for row, name in zip(rows, names, strict=True):
                row[f"run {number}"] = f"{run.phases[name]:.2f}" if name in run.phases else "-"
        return f"{self.server}\n\n{columns(rows)}"


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, required=True, type=click.UNPROCESSED, metavar="MODEL [SERVE FLAGS]")
@click.option("--runs", type=click.IntRange(1, 100), default=3, help="The first fills the caches.")
@json_flag
def start(arguments: tuple[str, ...], runs: int, as_json: bool) -> None:
    """Time `nybble serve MODEL` from the command to the first token, phase by phase.

    Other flags go to the server, which listens on a free loopback port.
    """
    servers, starts = zip(*(_run(arguments) for _ in range(runs)), strict=True)
    report = StartReport(next(line for _, line in servers[-1].lines if READY.search(line)), list(starts))
    click.echo(json_text(report) if as_json else report.table())


def _run(arguments: Sequence[str]) -> tuple[Server, Start]:
    key = secrets.token_hex(16)  # in place of any that the environment has for the real server
    with running_server(arguments, {milestones.SWITCH: "1", KEYS: key}) as server:
        timing = asyncio.run(send_one_request(server.url, key, prompt_tokens=8, output_tokens=1))
    for _, line in server.lines:
        if "WARNING" in line:
            click.echo(line, err=True)
    phases = phases_of(server) | {"first token": timing.end - server.started}
    return server, Start(phases["first token"], phases)


def phases_of(server: Server) -> dict[str, float]:
    """In order. Where several ranks report a phase, it ends with the last."""
    ends = {}
    for time, line in server.lines:
        if milestones.PREFIX in line:
            ends[line.partition(milestones.PREFIX)[2]] = time - server.started
        elif READY.search(line):
            ends["ready"] = time - server.started
    return dict(sorted(ends.items(), key=lambda item: item[1]))
