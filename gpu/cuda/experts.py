"""Launchers for the two kernels around the experts' matmuls: top-k routing, and the weighted sum."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from ..device import Capacity, Epilogue, SharedExpert
from ..routing import ExpertRouting, Router
from .array import Array, expect
from .kernel import Kernels, source_of
from .memory import Memory

ROUTE, COMBINE = (source_of(name, np.dtype(np.float16)) for name in ("moe/moe_route", "moe/moe_combine"))
ROUTE_ROWS, COMBINE_CHANNELS = 32, 512  # in a block


def logits_arguments(logits: Array, routes: ExpertRouting, count: int) -> dict[str, Any]:
    """A row has the experts' logits, then any shared expert's, then any padding."""
    width = max(logits.shape[1], count)
    expect(logits, (len(routes.assignments), width), np.float32)
    return {"logits": logits, "logits_width": width}


def router_arguments(logits: Array, routes: ExpertRouting, router: Router) -> dict[str, Any]:
    routed = routes.experts - router.shared
    if router.sigmoid:
        expect(cast(Array, router.bias), (routed,), np.float32)
    return logits_arguments(logits, routes, routed) | {
        "has_shared": router.shared,
        "normalise": router.normalise,
        "groups": router.groups,
        "top_groups": router.top_groups,
        "scale": router.scale,
        "choice_bias": router.bias,
        "expert_scales": router.expert_scales,
    }


def shared_arguments(shared: SharedExpert | None, routes: ExpertRouting, out: Array) -> dict[str, Any]:
    if shared is None:
        return {"shared_out": None, "logits": None, "logits_width": 0}
    expect(shared.outputs, out.shape, np.float32)
    return {"shared_out": shared.outputs, **logits_arguments(shared.logits, routes, routes.experts + 1)}


class RouteLauncher:
    def __init__(self, kernels: Kernels, memory: Memory, capacity: Capacity) -> None:
        self._kernels = kernels
        self._block_counts = memory.empty((capacity.experts * -(-capacity.rows // ROUTE_ROWS),), np.int32)
        self._counter = memory.zeros((1,), np.uint32)

    def route(self, logits: Array, counts: Array | None, routes: ExpertRouting, router: Router) -> None:
        rows, top_k = routes.assignments.shape
        blocks = -(-rows // ROUTE_ROWS)
        self._kernels[ROUTE].launch(
            (blocks,),
            **router_arguments(logits, routes, router),
            counts=counts,
            rows=rows,
            experts=routes.experts,
            top_k=top_k,
            tile_tokens=routes.tile_tokens,
            assignments=routes.assignments,
            sources=routes.sources,
            expert_tiles=routes.expert_tiles,
            block_counts=self._block_counts[: routes.experts * blocks].reshape(routes.experts, blocks),
            counter=self._counter,
        )


def combine(
    kernels: Kernels,
    outputs: Array,
    routes: ExpertRouting,
    out: Array,
    epilogue: Epilogue,
    shared: SharedExpert | None = None,
) -> None:
    (rows, top_k), hidden = routes.assignments.shape, outputs.shape[1]
    expect(outputs, (rows * top_k, hidden), np.float32)
    expect(out, (rows, hidden), np.float32)
    kernels[COMBINE].launch(
        (rows, -(-hidden // COMBINE_CHANNELS)),
        outputs=outputs,
        assignments=routes.assignments,
        top_k=top_k,
        hidden=hidden,
        **shared_arguments(shared, routes, out),
        experts=routes.experts,
        add=epilogue is Epilogue.RESIDUAL,
        out=out,
    )
