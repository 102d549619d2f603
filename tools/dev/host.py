"""`nybble bench host`: the CPU time that the engine's process spends on a decode step.

All that it runs is the server's own code, from polling the socket to sending the outputs, but for the driver.
"""

from __future__ import annotations

import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import click
import msgspec
import numpy as np
from numpy.typing import NDArray

from ...gpu.counting import UNLIMITED, CountingKernelDevice, NoDriver
from ...gpu.cuda.arena import Arena
from ...gpu.cuda.device import KernelDevice
from ...gpu.driver import SHARED_BYTES, Card, Driver
from ...gpu.kv_cache import KvFormat
from ...gpu.spans import MAX_GRAPH_ROWS, PAGE_TOKENS, Limits, pages_for
from ...models.checkpoint.random_weights import RandomWeights
from ...models.checkpoint.source import resolve_model
from ...models.config import ModelConfig, read_config
from ...models.decoder import Decoder, LoadedModel, capacity_of
from ...models.sharding import whole
from ...server.engine.ipc.messages import Generate
from ...server.engine.ipc.process import run_iteration
from ...server.engine.ipc.wire import Channel
from ...server.engine.loop import StepLoop
from ...server.engine.runner import Runner
from ..bench.flags import counts, json_flag
from ..bench.tables import columns, figure, json_text

H100 = Card("H100", 90, 132, SHARED_BYTES[90], "none")
H100_BYTES_PER_S = 3.35e12  # its rated peak. No kernel reaches that, so the floor is on the short side.
STEPS = 4 * PAGE_TOKENS  # so that every request pays for new pages as often as it really does


class InstantDriver(NoDriver):
    """A card on which work takes no time, and every sample is token 0. It is its own events and graphs."""

    def __init__(self) -> None:
        super().__init__(H100, Arena(0, UNLIMITED))
        self.calls = Counter[str]()

    def copy_to_device(self, address: int, pinned: NDArray[np.uint8]) -> None:
        self.calls["copies"] += 1

    def copy_to_host(self, pinned: NDArray[np.uint8], address: int) -> None:
        self.calls["copies"] += 1

    def capture(self, enqueue: Callable[[], None]) -> InstantDriver:
        return self

    def replay(self) -> None:
        self.calls["launches"] += 1

    def record(self) -> InstantDriver:
        return self

    def wait(self) -> None:
        pass


class HostRow(msgspec.Struct):
    batch: int
    context: int
    host_us: float  # the mean, in CPU time
    floor_us: float  # for an H100 to read the weights and this context once
    graph_launches: float  # for each step, as is the next
    copies: float

    def cells(self) -> dict[str, str]:
        return {
            "batch": str(self.batch),
            "context": str(self.context),
            "host µs": figure(self.host_us),
            "H100 floor µs": figure(self.floor_us),
            "of floor": f"{self.host_us / self.floor_us:.1%}",
            "graph launches": f"{self.graph_launches:g}",
            "copies": f"{self.copies:g}",
        }


def instant_runner(config: ModelConfig, limits: Limits) -> tuple[Runner, InstantDriver, int]:
    """Also the bytes of weights that a step reads."""
    capacity = capacity_of(config, limits.step_tokens, limits.slots, limits.step_samples)
    counting = CountingKernelDevice(H100, np.float16, capacity)
    before = counting.used_bytes
    loaded = LoadedModel(counting, RandomWeights(config).metadata(), whole(config))
    unread = 0 if loaded.head is loaded.embedding else loaded.embedding.shape.nbytes

    driver = InstantDriver()
    device = KernelDevice(cast(Driver, driver), np.float16, capacity, Arena(0, UNLIMITED))
    decoder = Decoder(device, loaded)
    runner = Runner(decoder, limits, config.vocab_size, [KvFormat()] * len(config.attention_blocks))
    runner.capture_graphs()
    return runner, driver, counting.used_bytes - before - unread


def measure(config: ModelConfig, batch: int, context: int) -> HostRow:
    # A shared prompt gets all the requests decoding within a few steps. Each still has its own page table.
    session_len = context + STEPS + batch + context // MAX_GRAPH_ROWS + 8
    limits = Limits(batch, session_len, batch * pages_for(session_len), MAX_GRAPH_ROWS, batch)
    runner, driver, weight_bytes = instant_runner(config, limits)
    loop = StepLoop(runner)
    for id in range(batch):
        loop.add(Generate(id, [1] * context, max_tokens=session_len))
    while len(loop.step()) < batch:
        pass

    front, engine = socket.socketpair()
    with front, engine:
        channel, reported, seconds = Channel(engine), loop.stats, 0.0
        driver.calls.clear()
        for _ in range(STEPS):
            start = time.thread_time()
            reported = run_iteration(channel, loop, reported)
            seconds += time.thread_time() - start
            with suppress(BlockingIOError):
                front.recv(1 << 20, socket.MSG_DONTWAIT)
    assert reported.running == batch, "a request ended while it was timed"
    page_bytes = runner.decoder.page_bytes(runner.kv_bits)
    floor = (weight_bytes + batch * context * page_bytes / PAGE_TOKENS) / H100_BYTES_PER_S
    calls = (driver.calls[kind] / STEPS for kind in ("launches", "copies"))
    return HostRow(batch, context, 1e6 * seconds / STEPS, 1e6 * floor, *calls)


@click.command()
@click.argument("model")
@click.option("--batch", type=counts, default="1,256", metavar="N,N,...", help="Requests at once.")
@click.option(
    "--context", type=counts, default="300,1024", metavar="N,N,...", help="Tokens that each already has."
)
@json_flag
def host(model: str, batch: list[int], context: list[int], as_json: bool) -> None:
    """Time the host's work for a decode step of MODEL, against a device that takes no time.

    MODEL is a folder, a Hugging Face id or just a config.json. No weights are read, and no GPU is needed.
    """
    if batch[-1] >= MAX_GRAPH_ROWS:
        raise click.BadParameter(f"the most is {MAX_GRAPH_ROWS - 1}", param_hint="--batch")
    config = read_config(resolve_model(model, weights=False, tokenizer=False))
    rows = [measure(config, requests, tokens) for requests in batch for tokens in context]
    if as_json:
        click.echo(json_text(rows))
        return
    click.echo(
        "CPU time of the engine's process, without the driver's own. The floor is worked out, not timed.\n"
    )
    click.echo(columns([row.cells() for row in rows]))
