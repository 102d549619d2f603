"""Routing tokens to experts, the experts' matmuls, and weighing what they give."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..device import Epilogue, Normed
from ..routing import NOWHERE, ExpertRouting
from .matmul import FloatMatrix, Floats, matmul

Array = NDArray[Any]


def route(logits: Floats, routes: ExpertRouting[Array], normalise: bool) -> None:
    """For as many rows as there are logits. A tie goes to the first expert, and NaN loses to any number."""
    visits, chosen = routes.visits[: len(logits)], routes.visits.shape[1]
    top = np.argsort(-np.fmax(logits, -np.inf), axis=1, kind="stable")[:, :chosen]
    top_logits = np.take_along_axis(logits, top, axis=1)
    totals = np.exp((top_logits if normalise else logits) - top_logits[:, :1]).sum(axis=1, keepdims=True)
    order = np.argsort(top, axis=None, kind="stable")

    routes.visits[len(logits) :] = (0, NOWHERE, 0)
    visits["expert"], visits["share"] = top, np.exp(top_logits - top_logits[:, :1]) / totals
    visits["place"] = np.argsort(order).reshape(top.shape)
    routes.sources[: len(order)], routes.sources[len(order) :] = order // chosen, NOWHERE

    size, (experts, counts) = routes.bundle_tokens, np.unique(top, return_counts=True)
    bundles = [
        (expert, first, min(size, stop - first))
        for expert, count, stop in zip(experts, counts, counts.cumsum(), strict=True)
        for first in range(stop - count, stop, size)
    ]
    routes.bundles[: max(len(bundles), 1)] = [(*bundle, len(bundles)) for bundle in bundles or [(0, 0, 0)]]


def matmul_experts(
    x: Floats | Normed[Array],
    stack: FloatMatrix,
    routes: ExpertRouting[Array],
    out: Floats,
    epilogue: Epilogue,
) -> None:
    """An expert's bundles are neighbours, and BLAS does best with all of them at once."""
    runs: dict[int, slice] = {}
    for expert, first, tokens, _ in routes.bundles[: routes.bundles[0]["total"]].tolist():
        runs[expert] = slice(runs[expert].start if expert in runs else first, first + tokens)
    for expert, places in runs.items():
        own = replace(x, row_indices=routes.sources[places]) if isinstance(x, Normed) else x[places]
        matmul(own, stack.experts[expert], out[places], epilogue)


def combine(outputs: Floats, routes: ExpertRouting[Array], out: Floats, epilogue: Epilogue) -> None:
    visits = routes.visits[routes.visits["place"][:, 0] != NOWHERE]
    if epilogue is not Epilogue.RESIDUAL:
        out[:] = 0
    out[: len(visits)] += np.einsum("rc,rch->rh", visits["share"], outputs[visits["place"]])
