"""Top-k routing, the experts' matmuls, and the weighted sum of their outputs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..device import Epilogue, Normed, SharedExpert
from ..routing import NOWHERE, ExpertRouting, Router
from .matmul import FloatMatrix, Floats, matmul

Array = NDArray[Any]


def select(logits: Floats, top_k: int, router: Router) -> tuple[Array, Floats]:
    """Each row's experts and routing weights. A tie goes to the first, and NaN loses to any number."""
    keys = logits
    if router.sigmoid:
        with np.errstate(over="ignore"):
            scores = 1 / (1 + np.exp(-logits))
        keys = scores + router.bias
    keys = np.fmax(keys, -np.inf)
    if router.top_groups < router.groups:
        groups = keys.reshape(len(keys), router.groups, keys.shape[1] // router.groups)
        order = np.argsort(-np.sort(groups)[..., -2:].sum(axis=2), kind="stable")
        np.put_along_axis(groups, order[:, router.top_groups :, None], np.nan, axis=1)  # which sorts last
    top = np.argsort(-keys, kind="stable")[:, :top_k]
    if not router.sigmoid:
        scores = np.exp(logits - np.take_along_axis(logits, top[:, :1], axis=1))
    weights = np.take_along_axis(scores, top, axis=1)
    if router.normalise or not router.sigmoid:
        weights /= (weights if router.normalise else scores).sum(axis=1, keepdims=True) + 1e-20
    return top, weights * router.scale * (1 if router.expert_scales is None else router.expert_scales[top])


def route(logits: Floats, routes: ExpertRouting, router: Router) -> None:
    """For as many rows as there are logits."""
    assignments, top_k = routes.assignments[: len(logits)], routes.assignments.shape[1]
    top, weights = select(logits[:, : routes.experts - router.shared], top_k - router.shared, router)
    if router.shared:
        top, weights = np.insert(top, top_k - 1, routes.experts - 1, 1), np.insert(weights, top_k - 1, 1, 1)
    order = np.argsort(top, axis=None, kind="stable")

    routes.assignments[len(logits) :] = (0, NOWHERE, 0)
    assignments["expert"], assignments["weight"] = top, weights
    assignments["sorted_row"] = np.argsort(order).reshape(top.shape)
    routes.sources[: len(order)], routes.sources[len(order) :] = order // top_k, NOWHERE

    size, (experts, counts) = routes.tile_tokens, np.unique(top, return_counts=True)
    expert_tiles = [
        (expert, first, min(size, stop - first))
        for expert, count, stop in zip(experts, counts, counts.cumsum(), strict=True)
        for first in range(stop - count, stop, size)
    ]
    total = len(expert_tiles)
    routes.expert_tiles[: max(total, 1)] = [(*tile, total) for tile in expert_tiles or [(0, 0, 0)]]


def matmul_experts(
    x: Floats | Normed, stack: FloatMatrix, routes: ExpertRouting, out: Floats, epilogue: Epilogue
) -> None:
    """An expert's tiles are neighbours, and BLAS does best with all of them at once."""
    runs: dict[int, slice] = {}
    for expert, first, tokens, _ in routes.expert_tiles[: routes.expert_tiles[0]["total"]].tolist():
        runs[expert] = slice(runs[expert].start if expert in runs else first, first + tokens)
    for expert, sorted_rows in runs.items():
        own = replace(x, row_indices=routes.sources[sorted_rows]) if isinstance(x, Normed) else x[sorted_rows]
        matmul(own, stack.experts[expert], out[sorted_rows], epilogue)


def combine(
    outputs: Floats,
    routes: ExpertRouting,
    out: Floats,
    epilogue: Epilogue,
    shared: SharedExpert | None = None,
) -> None:
    assignments = routes.assignments[routes.assignments["sorted_row"][:, 0] != NOWHERE]
    if epilogue is not Epilogue.RESIDUAL:
        out[:] = 0
    own = outputs[assignments["sorted_row"]]
    out[: len(assignments)] += np.einsum("rc,rch->rh", assignments["weight"], own)
    if shared:
        live = slice(len(assignments))
        out[live] += shared.outputs[live] / (1 + np.exp(-shared.logits[live, routes.experts, None]))
