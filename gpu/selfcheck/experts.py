"""Routing, the experts' matmuls and their weighted sum, each against NumPy on its own inputs."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ..batch import COUNTS
from ..cpu import experts as reference
from ..cuda.device import KernelDevice
from ..cuda.tiling import MatmulPlan
from ..device import Device, Epilogue, MatmulUse, empty_routes, upload
from ..routing import ASSIGNMENT, EXPERT_TILE, ExpertRouting, max_expert_tiles
from .error import error_ratio
from .matmul import draw_input, output_row, rows_error_ratio, spread, upload_input

SAMPLED_ROWS = 8  # of each sampled expert


def plan_of(device: KernelDevice, use: MatmulUse, rows: int) -> MatmulPlan:
    routes = _host_routes(device, rows)
    return device.matmuls.plan(routes.tile_tokens, use.matrix.shape, use.normed, len(routes.expert_tiles))


def row_counts(device: KernelDevice, use: MatmulUse) -> list[int]:
    """For each way that a stack's matmul can run, the fewest rows that make it, give or take a quarter."""
    counts: dict[object, int] = {}
    rows = 1
    while rows <= use.max_rows:
        plan = plan_of(device, use, rows)
        counts.setdefault((plan.variant, plan.stages, plan.whole > 0, min(rows, 2)), rows)
        rows = max(min(rows * 5 // 4, use.max_rows), rows + 1)
    return list(counts.values())


def routing_error_ratio(device: Device, rows: int) -> float:
    """Experts, sorted rows and expert tiles must be equal, and routing weights and weighted sums close."""
    rng, hidden, errors = np.random.default_rng(rows), device.capacity.hidden, []
    for epilogue in (Epilogue.RESIDUAL, Epilogue.PARTIAL):
        normalise = epilogue is Epilogue.RESIDUAL
        logits, live, wanted = _draw_routes(rng, device, rows, normalise)
        counts = np.zeros(1, COUNTS)
        counts["rows"] = live
        outputs, sums = (rng.standard_normal((n, hidden), np.float32) for n in (len(wanted.sources), rows))
        with device.scratch():
            routes = empty_routes(device, wanted.experts, *wanted.assignments.shape).first(rows)
            device.route(upload(device, logits), upload(device, counts), routes, normalise=normalise)
            assignments, sources, expert_tiles = map(device.read, routes.arrays)
            total = wanted.expert_tiles[0]["total"]
            pairs = [(assignments[name], wanted.assignments[name]) for name in ("expert", "sorted_row")]
            pairs += [(sources, wanted.sources), (expert_tiles[:total], wanted.expert_tiles[:total])]
            if not all(np.array_equal(*pair) for pair in pairs):
                return float("inf")  # before a wrong sorted row can send the next kernel out of bounds
            out = upload(device, sums)
            device.combine(upload(device, outputs), routes, out, epilogue)
            got = device.read(out)
        reference.combine(outputs, wanted, sums, epilogue)
        errors.append(error_ratio(assignments["weight"], wanted.assignments["weight"], 1e-5))
        errors.append(error_ratio(got, sums, 1e-4))
    return max(errors)


def experts_error_ratio(device: Device, use: MatmulUse, rows: int, epilogue: Epilogue) -> float:
    """At some sorted rows of the first expert that has tokens, the last, and the busiest."""
    assert use.expert_parts
    rng = np.random.default_rng(rows)
    _, live, routes = _draw_routes(rng, device, rows, normalise=True)
    assignments, before = routes.assignments[:live].ravel(), output_row(rng, device, use, epilogue)
    x, norm = draw_input(rng, device, use, rows if use.normed else len(routes.sources))
    errors = []
    with device.scratch():
        out = device.zeros((len(routes.sources), len(before)), before.dtype)
        arrays = (upload(device, each) for each in routes.arrays)
        given = upload_input(device, x, norm)
        device.matmul_experts(given, use.matrix, ExpertRouting(routes.experts, *arrays), out, epilogue)
        experts = assignments["expert"]
        for expert in {experts.min(), experts.max(), np.bincount(experts).argmax()}:
            own = assignments["sorted_row"][experts == expert]
            sorted_rows = own[spread(len(own), SAMPLED_ROWS)]
            got = np.stack([device.read(out[sorted_row]) for sorted_row in sorted_rows.tolist()])
            inputs = x[routes.sources[sorted_rows] if use.normed else sorted_rows]
            parts = use.expert_parts(int(expert))
            errors.append(rows_error_ratio(device, parts, epilogue, inputs, norm, np.zeros_like(before), got))
    return max(errors)


def _host_routes(device: Device, rows: int) -> ExpertRouting:
    experts, top_k = device.capacity.experts, device.capacity.top_k
    assignments, sources = np.zeros((rows, top_k), ASSIGNMENT), np.zeros(rows * top_k, np.int32)
    expert_tiles = np.zeros(max_expert_tiles(experts, rows * top_k), EXPERT_TILE)
    return ExpertRouting(experts, assignments, sources, expert_tiles).first(rows)


def _draw_routes(
    rng: np.random.Generator, device: Device, rows: int, normalise: bool
) -> tuple[NDArray[np.float32], int, ExpertRouting]:
    """Logits, the rows that are not padding, and their routes. The experts' loads are uneven."""
    routes, live = _host_routes(device, rows), rows - (rows > 2)
    width = routes.experts + routes.experts % 2
    logits = rng.standard_normal((rows, width), np.float32) + rng.standard_normal(width, np.float32)
    reference.route(logits[:live, : routes.experts], routes, normalise)
    return logits, live, routes
