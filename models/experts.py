"""A mixture of experts: many MLPs in place of a layer's one, and a router that picks a few for each token."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from .. import NybbleError
from ..gpu.device import Array, Device, Epilogue, MatmulUse, Matrix, Normed, Routing, empty_routes
from ..gpu.formats.base import Weight
from ..gpu.routing import MAX_TOP_K, ExpertRouting
from .config import Experts
from .weights import LayerWeights, Mlp


def load_experts(device: Device, experts: Sequence[Mlp]) -> tuple[Matrix, Matrix]:
    """The stacks of gate_up and of down."""
    first = experts[0]

    def read(index: int) -> tuple[Weight, Weight, Weight]:
        own = experts[index] if index else first
        return _like(first.gate, own.gate), _like(first.up, own.up), _like(first.down, own.down)

    return device.load_experts(len(experts), read)


def _like(first: Weight, weight: Weight) -> Weight:
    """One launch runs all of a layer's experts, so they may differ in nothing but their values."""
    if weight.format != first.format:
        raise NybbleError(
            f"{weight.name} holds {weight.format}, and {first.name} holds {first.format}: "
            "all the experts of a layer must be stored alike"
        )
    if weight.bias is not None:
        raise NybbleError(f"{weight.name} has a bias, and experts with biases are not supported")
    if weight.order is not None:
        raise NybbleError(
            f"{weight.name} is in act-order, which experts do not support: use a checkpoint in AWQ, "
            "or in GPTQ with desc_act false"
        )
    return weight


def expert_uses(
    weights: LayerWeights, router: Matrix, gate_up: Matrix, down: Matrix, rows: int
) -> Iterator[MatmulUse]:
    """For the self-check."""
    assert weights.router
    chooser = MatmulUse(router, [weights.router], (Epilogue.FLOAT,), rows, normed=True)
    gated = Routing(chooser, lambda index: [(mlp := weights.experts[index]).gate, mlp.up])
    yield MatmulUse(gate_up, [weights.gate, weights.up], (Epilogue.SWIGLU,), rows, normed=True, routing=gated)
    downs = Routing(chooser, lambda index: [weights.experts[index].down])
    yield MatmulUse(down, [weights.down], (Epilogue.PARTIAL,), rows, routing=downs)


class Mixture:
    """The buffers that a routed MLP works in. The experts' have a row for each assignment."""

    def __init__(self, device: Device, experts: Experts, rows: int, hidden: int, width: int) -> None:
        if experts.top_k > MAX_TOP_K:
            raise NybbleError(f"num_experts_per_tok is {experts.top_k}, expected at most {MAX_TOP_K}")
        self._device, self._normalise = device, experts.normalise
        self._routes = empty_routes(device, experts.count, rows, experts.top_k)
        self._logits = device.empty((rows, experts.count + experts.count % 2), np.float32)
        self._gated = device.empty((rows * experts.top_k, width), device.dtype)
        self._outputs = device.empty((rows * experts.top_k, hidden), np.float32)

    def route(
        self, x: Array | Normed[Array], router: Matrix, rows: int, counts: Array | None
    ) -> ExpertRouting[Array]:
        routes, logits = self._routes.first(rows), self._logits[:rows]
        self._device.matmul(x, router, logits, Epilogue.FLOAT)
        self._device.route(logits, counts, routes, normalise=self._normalise)
        return routes

    def outputs(self, x: Normed[Array], gate_up: Matrix, down: Matrix, routes: ExpertRouting[Array]) -> Array:
        gated, outputs = self._gated[: len(routes.sources)], self._outputs[: len(routes.sources)]
        self._device.matmul_experts(x, gate_up, routes, gated, Epilogue.SWIGLU)
        self._device.matmul_experts(gated, down, routes, outputs, Epilogue.PARTIAL)
        return outputs
