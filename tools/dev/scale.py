"""`nybble bench scale`: how the server's own work grows when one size of a job is ten times the usual."""

from __future__ import annotations

import cProfile
import gc
import tempfile
import time
import tracemalloc
from collections.abc import Awaitable, Callable
from pathlib import Path

import click
import msgspec
import uvloop

from ... import NybbleError
from ...models.checkpoint.source import resolve_model
from ...server.generate.inputs import InputProcessor
from ...server.http.garbage_collection import tune_collector
from ...server.http.listener import allow_open_files
from ..bench.flags import json_flag
from ..bench.tables import columns, figure, json_text
from .front import SCALE, requests_logged_to_nowhere
from .scale_jobs import JOBS, ScaleJob
from .scale_path import Run, whole_path
from .synthetic.decoder import CHAT_TEMPLATE, write_checkpoint

Meter = Callable[[Run], Awaitable[float]]


async def cpu_seconds(run: Run) -> float:
    began = time.process_time()
    await run()
    return time.process_time() - began


async def calls(run: Run) -> float:
    """Of Python's and C's functions, on the event loop's thread. Unlike time, the count is not noisy."""
    with cProfile.Profile() as profile:
        await run()
    return sum(entry.callcount for entry in profile.getstats())


async def peak_bytes(run: Run) -> float:
    """Of Python's objects and NumPy's arrays."""
    tracemalloc.start()
    try:
        await run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class ScaleRow(msgspec.Struct):
    """Each ratio is of the figure at ten times the size to that at the usual size."""

    unit: str
    usual: int
    needs: int
    usual_cpu_seconds: float
    cpu: float
    calls: float
    memory: float

    def cells(self) -> dict[str, str]:
        milliseconds = figure(1e3 * self.usual_cpu_seconds)
        sizes = {"size": self.unit, "usual": f"{self.usual:,}", "its CPU ms": milliseconds}
        ratios = {"CPU": self.cpu, "calls": self.calls, "memory": self.memory}
        return sizes | {"job needs": f"{self.needs}x"} | {name: f"{x:.1f}x" for name, x in ratios.items()}


class Scaler:
    def __init__(self, folder: Path) -> None:
        self._processor = InputProcessor(folder)

    def measure(self, job: ScaleJob, size: int, meter: Meter) -> float:
        async def once() -> float:
            async with whole_path(self._processor, job.work(size)) as run:
                gc.collect()
                return await meter(run)

        return uvloop.run(once())

    def ratio(self, job: ScaleJob, usual: int, meter: Meter) -> float:
        return self.measure(job, SCALE * usual, meter) / self.measure(job, usual, meter)

    def row(self, job: ScaleJob, rounds: int) -> ScaleRow:
        sizes = (job.usual, SCALE * job.usual)
        times = [[self.measure(job, size, cpu_seconds) for size in sizes] for _ in range(rounds)]
        usual, tenfold = map(min, zip(*times, strict=True))
        counted = (self.ratio(job, job.usual, meter) for meter in (calls, peak_bytes))
        return ScaleRow(job.unit, job.usual, job.needs, usual, tenfold / usual, *counted)


def write_thinker(folder: Path) -> Path:
    """A tiny model whose template tells the server to look for thoughts."""
    (write_checkpoint(folder) / "chat_template.jinja").write_text("{# </think> #}" + CHAT_TEMPLATE)
    return folder


@click.command()
@click.argument("model", required=False)
@click.option("--rounds", type=click.IntRange(1, 100), default=3, help="Each time is the least of so many.")
@click.option("--only", default="", metavar="TEXT", help="Keep the rows with this in their name.")
@json_flag
def scale(model: str | None, rounds: int, only: str, as_json: bool) -> None:
    """Measure how CPU time and memory grow at ten times the prompt, `n`, the streams or the stop strings.

    Everything runs but the device. MODEL gives the tokenizer, template and shapes, and no weights are read.
    By default it is a tiny one.
    """
    if not (jobs := [job for job in JOBS if only in job.unit]):
        units = "; ".join(job.unit for job in JOBS)
        raise NybbleError(f"no row has {only!r} in its name; there are: {units}")
    allow_open_files()
    with tempfile.TemporaryDirectory() as folder:
        scaler = Scaler(resolve_model(model, weights=False) if model else write_thinker(Path(folder)))
    tune_collector()
    with requests_logged_to_nowhere():
        rows = [scaler.row(job, rounds) for job in jobs]
    heading = f"The growth at {SCALE} times each size. The clients' own work is included.\n\n"
    click.echo(json_text(rows) if as_json else heading + columns([row.cells() for row in rows]))
