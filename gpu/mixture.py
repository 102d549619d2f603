"""A mixture of experts on one step's rows, and the four operations that it stands for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

from .device import Array, Device, Epilogue, Matrix, Normed
from .routing import ExpertRouting
from .trace import TracedCall, Tracer


@dataclass(frozen=True, slots=True)
class Mixture:
    """How a step's rows choose their experts, and room to work in, which a device may use as it likes."""

    logits: Array  # float32 [rows][experts, padded to an even number]
    counts: Array  # of the batch
    normalise: bool  # the softmax is over the top k alone
    routes: ExpertRouting[Array]
    gated: Array  # activations [rows * top_k][the experts' width]
    outputs: Array  # float32 [rows * top_k][hidden]


def mix_unfused(
    device: Device, x: Normed, gate_up: Matrix, down: Matrix, mixture: Mixture, out: Array, epilogue: Epilogue
) -> None:
    """What `Device.mix_experts` means. The norm also gathers the step's rows into their sorted rows."""
    routes = mixture.routes
    device.route(mixture.logits, mixture.counts, routes, normalise=mixture.normalise)
    device.matmul_experts(x, gate_up, routes, mixture.gated, Epilogue.SWIGLU)
    device.matmul_experts(mixture.gated, down, routes, mixture.outputs, Epilogue.PARTIAL)
    device.combine(mixture.outputs, routes, out, epilogue)


def unfused(device: Device, calls: Iterable[TracedCall]) -> list[TracedCall]:
    """The calls, with each mixture's operations in its place."""
    found: list[TracedCall] = []
    for call in calls:
        if call.operation == "mix_experts":
            mix_unfused(cast(Device, Tracer(device, found.append)), *call.arguments)
        else:
            found.append(call)
    return found
