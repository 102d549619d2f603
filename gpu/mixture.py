"""The four operations that `Device.mix_experts` stands for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

from .device import Array, Device, Epilogue, Matrix, Mixture, Normed
from .trace import TracedCall, Tracer


def mix_unfused(
    device: Device, x: Normed, gate_up: Matrix, down: Matrix, mixture: Mixture, out: Array, epilogue: Epilogue
) -> None:
    """What `Device.mix_experts` means. The norm also gathers the step's rows into their sorted rows."""
    routes = mixture.routes
    device.route(mixture.logits, mixture.counts, routes, mixture.router)
    device.matmul_experts(x, gate_up, routes, mixture.gated, mixture.activation)
    device.matmul_experts(mixture.gated, down, routes, mixture.outputs, Epilogue.FLOAT)
    device.combine(mixture.outputs, routes, out, epilogue, mixture.shared)


def unfused(device: Device, calls: Iterable[TracedCall]) -> list[TracedCall]:
    """The calls, with each mixture's operations in its place."""
    found: list[TracedCall] = []
    for call in calls:
        if call.operation == "mix_experts":
            mix_unfused(cast(Device, Tracer(device, found.append)), *call.arguments)
        else:
            found.append(call)
    return found
