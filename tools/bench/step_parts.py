"""The operations of one real step, recorded so that they can be timed apart from it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...gpu.device import Device, Epilogue

Call = partial[None]

NAMES = {
    "gather": "gather",
    "attend": "attention",
    "add_norm": "add_norm",
    "sample": "sample",
    "matmul": None,
}
MATMULS = {Epilogue.ACTIVATION: "qkv", Epilogue.SWIGLU: "gate_up", Epilogue.FLOAT: "head"}


def record_step(device: Device, step: Callable[[], object]) -> dict[str, list[Call]]:
    """Each kernel's calls, in every layer. They can be made again until the next step overwrites the batch.

    The step must not be a replay of graphs, which would call nothing.
    """
    calls: dict[str, list[Call]] = {}
    last = ""

    def record(name: str | None, operation: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        nonlocal last
        last = name or MATMULS.get(arguments[-1], "o" if last == "attention" else "down")
        calls.setdefault(last, []).append(partial(operation, *arguments, **keywords))
        calls[last][-1]()

    for method, name in NAMES.items():
        setattr(device, method, partial(record, name, getattr(device, method)))
    try:
        step()
    finally:
        for method in NAMES:
            delattr(device, method)
    return calls


def bare_products(calls: dict[str, list[Call]]) -> Callable[[], None]:
    """For a step on the CPU: NumPy's products with the same weights in the same layout, and nothing else."""
    layers = zip(*(calls[name] for name in ("qkv", "o", "gate_up", "down")), strict=True)
    rng, products = np.random.default_rng(0), []
    for call in [*(call for layer in layers for call in layer), *calls["head"]]:
        _, matrix, out, _ = call.args
        x = rng.standard_normal((len(out), matrix.inputs), np.float32)
        products.append((x, matrix.values.T, np.empty((len(out), matrix.outputs), np.float32)))

    def multiply() -> None:
        for x, weights, out in products:
            np.matmul(x, weights, out=out)

    return multiply
