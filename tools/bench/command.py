"""`nybble bench`."""

from __future__ import annotations

import click

from ..lazy import LazyGroup

COMMANDS = {
    "kernels": "bench.kernels:kernels",
    "decode": "bench.decode:decode",
    "cpu": "bench.cpu:cpu",
    "tune": "bench.tune:tune",
    "audit": "dev.audit:audit",
    "serve": "bench.serve:serve",
    "routing": "bench.routing:routing",
    "front": "dev.front:front",
    "start": "bench.start:start",
    "weights": "bench.weights:weights",
    "host": "dev.host:host",
    "speculate": "bench.speculate:speculate",
    "lora": "bench.lora:lora",
    "scale": "dev.scale:scale",
    "soak": "dev.soak.command:soak",
}


@click.group(cls=LazyGroup, table=COMMANDS)
def bench() -> None:
    """Time the kernels, the step loop, a running server or its start, or soak a server."""
