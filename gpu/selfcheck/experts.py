"""Routing, the experts' matmuls and the weighing of their outputs, each against NumPy on its own inputs."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..batch import COUNTS
from ..cpu import experts as reference
from ..cuda.device import KernelDevice
from ..cuda.tiling import MatmulPlan
from ..device import Device, Epilogue, MatmulUse, empty_routes, upload
from ..routing import BUNDLE, VISIT, ExpertRouting, bundle_room
from .error import error_ratio
from .matmul import draw_input, output_row, rows_error_ratio, spread, upload_input

SAMPLED_PLACES = 8  # of each sampled expert


def plan_of(device: KernelDevice, use: MatmulUse, rows: int) -> MatmulPlan:
    routes = _host_routes(device, rows)
    return device.matmuls.plan(routes.bundle_tokens, use.matrix.shape, use.normed, len(routes.bundles))


def row_counts(device: KernelDevice, use: MatmulUse) -> list[int]:
    """For each way that a stack's matmul can run, the fewest rows that make it, give or take a quarter."""
    chosen: dict[object, int] = {}
    rows = 1
    while rows <= use.max_rows:
        plan = plan_of(device, use, rows)
        chosen.setdefault((plan.variant, plan.stages, plan.whole > 0, min(rows, 2)), rows)
        rows = max(min(rows * 5 // 4, use.max_rows), rows + 1)
    return list(chosen.values())


def routing_error_ratio(device: Device, rows: int) -> float:
    """Choices, places and bundles must be equal, and shares and their weighted sums close."""
    rng, hidden, errors = np.random.default_rng(rows), device.capacity.hidden, []
    for epilogue in (Epilogue.RESIDUAL, Epilogue.PARTIAL):
        normalise = epilogue is Epilogue.RESIDUAL
        logits, live, wanted = _draw_routes(rng, device, rows, normalise)
        counts = np.zeros(1, COUNTS)
        counts["rows"] = live
        outputs, sums = (rng.standard_normal((n, hidden), np.float32) for n in (len(wanted.sources), rows))
        with device.scratch():
            routes = empty_routes(device, wanted.experts, *wanted.visits.shape).first(rows)
            device.route(upload(device, logits), upload(device, counts), routes, normalise=normalise)
            visits, sources, bundles = map(device.read, (routes.visits, routes.sources, routes.bundles))
            total = wanted.bundles[0]["total"]
            pairs = [(visits[name], wanted.visits[name]) for name in ("expert", "place")]
            pairs += [(sources, wanted.sources), (bundles[:total], wanted.bundles[:total])]
            if not all(np.array_equal(*pair) for pair in pairs):
                return float("inf")  # before a wrong place can send the next kernel out of bounds
            out = upload(device, sums)
            device.combine(upload(device, outputs), routes, out, epilogue)
            got = device.read(out)
        reference.combine(outputs, wanted, sums, epilogue)
        errors += [error_ratio(visits["share"], wanted.visits["share"], 1e-5), error_ratio(got, sums, 1e-4)]
    return max(errors)


def experts_error_ratio(device: Device, use: MatmulUse, rows: int, epilogue: Epilogue) -> float:
    """At some places of the first expert that is chosen, the last, and the busiest."""
    assert use.routing
    rng = np.random.default_rng(rows)
    _, live, routes = _draw_routes(rng, device, rows, normalise=True)
    visits, before = routes.visits[:live].ravel(), output_row(rng, device, use, epilogue)
    x, norm = draw_input(rng, device, use, rows if use.normed else len(routes.sources))
    errors = []
    with device.scratch():
        out = device.zeros((len(routes.sources), len(before)), before.dtype)
        arrays = (upload(device, each) for each in (routes.visits, routes.sources, routes.bundles))
        given = upload_input(device, x, norm)
        device.matmul_experts(given, use.matrix, ExpertRouting(routes.experts, *arrays), out, epilogue)
        chosen = visits["expert"]
        for expert in {chosen.min(), chosen.max(), np.bincount(chosen).argmax()}:
            own = visits["place"][chosen == expert]
            places = own[spread(len(own), SAMPLED_PLACES)]
            got = np.stack([device.read(out[place]) for place in places.tolist()])
            inputs = x[routes.sources[places] if use.normed else places]
            parts = use.routing.parts_of(int(expert))
            errors.append(rows_error_ratio(device, parts, epilogue, inputs, norm, np.zeros_like(before), got))
    return max(errors)


def _host_routes(device: Device, rows: int) -> ExpertRouting[NDArray[Any]]:
    experts, chosen = device.capacity.experts, device.capacity.chosen
    visits, sources = np.zeros((rows, chosen), VISIT), np.zeros(rows * chosen, np.int32)
    return ExpertRouting(
        experts, visits, sources, np.zeros(bundle_room(experts, rows * chosen), BUNDLE)
    ).first(rows)


def _draw_routes(
    rng: np.random.Generator, device: Device, rows: int, normalise: bool
) -> tuple[NDArray[np.float32], int, ExpertRouting[NDArray[Any]]]:
    """Logits, the rows that are not padding, and their routes. Some experts are favourites."""
    routes, live = _host_routes(device, rows), rows - (rows > 2)
    width = routes.experts + routes.experts % 2
    logits = rng.standard_normal((rows, width), np.float32) + rng.standard_normal(width, np.float32)
    reference.route(logits[:live, : routes.experts], routes, normalise)
    return logits, live, routes
