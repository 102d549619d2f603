"""`nybble bench soak`."""

from __future__ import annotations

import re
import signal
import sys
import tempfile
from collections import Counter
from itertools import chain
from pathlib import Path

import click
import uvloop

from .... import NybbleError
from ....gpu.spans import PAGE_TOKENS
from ....server.http.listener import allow_open_files
from ...bench.flags import json_flag
from ...bench.server_process import READY, running_server
from ...bench.tables import json_text
from ..synthetic.decoder import write_checkpoint
from .neighbours import Neighbours
from .run import ROUNDS, Soak, SoakSettings, faults_of

FLOAT32_TOLERANCE, NARROW_TOLERANCE = 0.001, 0.1
LONG_SESSION = 32_768  # of the tiny model that gets the largest requests


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[MODEL] [SERVE FLAGS]")
@click.option("--requests", type=click.IntRange(ROUNDS, 10**7), default=10_000, help="How many to send.")
@click.option("--clients", type=click.IntRange(1, 16_384), default=256, help="The most at once.")
@click.option("--cases", type=click.IntRange(1, 100_000), default=256, help="Different requests to check.")
@click.option(
    "--seconds", type=click.IntRange(min=1), default=3600, help="Send no more after so long, and fail."
)
@click.option("--timeout", type=click.IntRange(min=1), default=300, help="Seconds until a request has hung.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 1),
    help=f"Rounding allowed in a logit. Default: {FLOAT32_TOLERANCE} in float32, or {NARROW_TOLERANCE}.",
)
@click.option(
    "--largest",
    type=click.FloatRange(0, 3600),
    default=5.0,
    metavar="SECONDS",
    help="Send each kind of largest request for so long. 0 sends none.",
)
@click.option("--seed", type=int, default=0, help="Fixes the requests, and what each client does.")
@json_flag
def soak(
    arguments: tuple[str, ...], tolerance: float | None, largest: float, as_json: bool, **given: int
) -> None:
    """Send rough traffic to a server, and fail on a wrong answer, a hang, an error, a leak or a pause.

    It starts `nybble serve` on a free loopback port, with MODEL or a tiny random model, and any other flags.
    """
    if not Path("/proc/self/fd").is_dir():
        raise NybbleError("a soak reads the server's memory and descriptors from /proc, so it needs Linux")
    clients = given["clients"]
    if (allowed := allow_open_files()) < 2 * clients + 100:
        raise NybbleError(f"{allowed} open files are too few for {clients} clients; lower --clients")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is not left behind
    with tempfile.TemporaryDirectory() as folder:
        own_model = bool(arguments) and not arguments[0].startswith("-")
        tiny = [] if own_model else [str(write_checkpoint(Path(folder))), "--model-name", "tiny"]
        with running_server([*_tight_flags(clients), *tiny, *arguments], {}) as server:
            line = next(line for _, line in server.lines if READY.search(line))
            tolerance = usual_tolerance(line) if tolerance is None else tolerance
            run = Soak(server, settings := SoakSettings(tolerance=tolerance, **given))
            uvloop.run(run.run())
        report = run.report(line)
        if largest:
            if not own_model:
                write_checkpoint(Path(folder), max_position_embeddings=LONG_SESSION)
                tiny += ["--kv-tokens", str(8 * LONG_SESSION)]
            with running_server([*tiny, *arguments], {}) as server:
                uvloop.run((neighbours := Neighbours(server, largest, settings.timeout, settings.seed)).run())
            report.largest = neighbours.rows
            found = chain(faults_of(server), *(row.violations(own_model) for row in report.largest))
            report.faults = dict(Counter(report.faults) + Counter(found) + neighbours.faults)
    click.echo(json_text(report) if as_json else report.table())
    if report.faults:
        sys.exit(1)


def usual_tolerance(start_line: str) -> float:
    """Where activations or KV are rounded to a few bits, the least difference can move one a whole step.

    The CPU's vector kernels give the same bits in any batch, so there is no such difference.
    """
    engine = READY.split(start_line)[-1]
    narrow = re.search(r"float16|W8A8| in int[48]", engine, re.IGNORECASE)
    return NARROW_TOLERANCE if narrow and not re.search(r"cpu \(\S+ kernels", engine) else FLOAT32_TOLERANCE


def _tight_flags(clients: int) -> list[str]:
    """So small that requests are preempted, the prefix cache always evicts, and some clients get a 429.

    The warm-up then also touches the whole pool, which on the CPU would otherwise look like a leak.
    """
    pool, queue = PAGE_TOKENS * min(48, 8 + clients // 4), max(16, clients * 3 // 4)
    return f"--max-batch-size 64 --kv-tokens {pool} --max-queue {queue}".split()
