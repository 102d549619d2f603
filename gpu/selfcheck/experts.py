"""Routing, the experts' matmuls and their weighted sum, apart and fused, against NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..batch import COUNTS
from ..cpu import experts as reference
from ..cpu.matmul import Floats, matmul
from ..cuda.device import KernelDevice
from ..cuda.mixture import FUSED_ROWS, Fused, MixtureProblem
from ..cuda.tiling import MatmulPlan
from ..device import Array, Device, Epilogue, MatmulUse, Mixture, SharedExpert, empty_routes, upload
from ..routing import ASSIGNMENT, EXPERT_TILE, ExpertRouting, Router, max_expert_tiles
from .error import activation_rounding, error_ratio
from .matmul import (
    allowed_error,
    draw_input,
    output_row,
    rows_error_ratio,
    sample_columns,
    spread,
    upload_input,
)

SAMPLED_ROWS = 8  # of each sampled expert
SUMMING = (Epilogue.RESIDUAL, Epilogue.PARTIAL)


def plan_of(device: KernelDevice, use: MatmulUse, rows: int) -> MatmulPlan:
    routes = _host_routes(device, rows, use.lacks_shared)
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
    for epilogue in SUMMING:
        router = _draw_router(rng, device, epilogue)
        logits, live, wanted = _draw_routes(rng, device, rows, router)
        outputs, sums = (rng.standard_normal((n, hidden), np.float32) for n in (len(wanted.sources), rows))
        shared = _draw_shared(rng, device, logits)
        with device.scratch():
            routes = empty_routes(device, wanted.experts, *wanted.assignments.shape).first(rows)
            device.route(
                upload(device, logits), _upload_counts(device, live), routes, _upload_router(device, router)
            )
            assignments, sources, expert_tiles = map(device.read, routes.arrays)
            total = wanted.expert_tiles[0]["total"]
            pairs = [(assignments[name], wanted.assignments[name]) for name in ("expert", "sorted_row")]
            pairs += [(sources, wanted.sources), (expert_tiles[:total], wanted.expert_tiles[:total])]
            if not all(np.array_equal(*pair) for pair in pairs):
                return float("inf")  # before a wrong sorted row can send the next kernel out of bounds
            out = upload(device, sums)
            given = shared and SharedExpert(upload(device, logits), upload(device, shared.outputs))
            device.combine(upload(device, outputs), routes, out, epilogue, given)
            got = device.read(out)
        reference.combine(outputs, wanted, sums, epilogue, shared)
        errors.append(error_ratio(assignments["weight"], wanted.assignments["weight"], 1e-5))
        errors.append(error_ratio(got, sums, 1e-4))
    return max(errors)


def experts_error_ratio(device: Device, use: MatmulUse, rows: int, epilogue: Epilogue) -> float:
    """At some sorted rows of the first expert that has tokens, the last, and the busiest."""
    assert use.expert_parts
    rng = np.random.default_rng(rows)
    _, live, routes = _draw_routes(rng, device, rows, _draw_router(rng, device, epilogue, use.lacks_shared))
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


def mixture_checks(
    device: KernelDevice, uses: Sequence[MatmulUse], thorough: bool
) -> Iterator[tuple[str, Callable[[], float]]]:
    """Of the fused kernels, at the fewest rows and the most, whether or not they are the default there."""
    gate_ups, downs = (
        [use for use in uses if use.expert_parts and use.epilogues[0].gated == gated]
        for gated in (True, False)
    )
    for gate_up, down in product(gate_ups, downs):
        most = min(gate_up.max_rows, FUSED_ROWS if thorough else 1)
        counts = [rows for rows in range(1, most + 1) if _fused_plan(device, gate_up, down, rows)]
        for rows, epilogue in product(sorted({*counts[:1], *counts[-1:]}), SUMMING):
            error = partial(mixture_error_ratio, device, gate_up, down, rows, epilogue)
            yield f"the fused mixture of experts, at {rows} rows and as a {epilogue.name},", error


def mixture_error_ratio(
    device: KernelDevice, gate_up: MatmulUse, down: MatmulUse, rows: int, epilogue: Epilogue
) -> float:
    """All the routing, and of the last live row, each expert's gated unit and their weighted sum."""
    rng, plan = np.random.default_rng(rows), _fused_plan(device, gate_up, down, rows)
    assert plan and gate_up.expert_parts
    router, activation = _draw_router(rng, device, epilogue, gate_up.lacks_shared), gate_up.epilogues[0]
    logits, live, wanted = _draw_routes(rng, device, rows, router)
    x, norm = draw_input(rng, device, gate_up, rows)
    before, shared = rng.standard_normal(x.shape, np.float32), _draw_shared(rng, device, logits)
    with device.scratch():
        routes = empty_routes(device, wanted.experts, *wanted.assignments.shape)
        room = device.empty((len(wanted.sources), down.matrix.inputs), device.dtype)
        choice = upload(device, logits), _upload_counts(device, live), _upload_router(device, router)
        mixture = Mixture(*choice, routes, room, None, activation=activation)
        mixture = replace(mixture, shared_outputs=upload(device, shared.outputs)) if shared else mixture
        out, stacks = upload(device, before), (gate_up.matrix, down.matrix)
        device.fused_mixture.mix(plan, upload_input(device, x, norm), *stacks, mixture, out, epilogue)
        assignments, gated, got = device.read(routes.assignments)[:live], device.read(room), device.read(out)
    before *= epilogue is Epilogue.RESIDUAL
    routed = np.array_equal(assignments["expert"], wanted.assignments["expert"][:live])
    if not (routed and np.array_equal(got[live:], before[live:])):
        return float("inf")

    row = live - 1
    if shared:
        before[row] += shared.outputs[row] / (1 + np.exp(-logits[row, wanted.experts]))
    own, gated = wanted.assignments[row], np.split(gated, rows)[row]
    errors = [error_ratio(assignments["weight"], wanted.assignments["weight"][:live], 1e-5)]
    for expert, values in zip(own["expert"].tolist(), gated, strict=True):
        parts, blank = gate_up.expert_parts(expert), np.zeros_like(values)
        errors.append(rows_error_ratio(device, parts, activation, x[[row]], norm, blank, values[None]))
    return max(*errors, _sum_error_ratio(device, down, own, gated, before[row], got[row]))


def _sum_error_ratio(
    device: Device,
    down: MatmulUse,
    assignments: NDArray[Any],
    gated: NDArray[Any],
    before: Floats,
    got: Floats,
) -> float:
    """Of one row, at sampled columns."""
    assert down.expert_parts
    terms, noise = [], []
    with np.errstate(all="ignore"):
        for (expert, _, weight), x in zip(assignments.tolist(), gated.astype(np.float32), strict=True):
            matrix, columns = sample_columns(down.expert_parts(expert), gated=False)
            matmul(x[None], matrix, output := np.empty((1, len(columns)), np.float32), Epilogue.FLOAT)
            products = matrix.format.product_error(activation_rounding(device), cpu_kernels=False)
            terms.append(weight * output[0])
            noise.append(weight * allowed_error(x[None], matrix, Epilogue.FLOAT, products)[0])
        wanted = before[columns] + np.sum(terms, axis=0)
        allowed = np.linalg.norm(noise, axis=0) + 1e-6 * np.abs([before[columns], *terms]).sum(axis=0)
    sane = np.isfinite(wanted + allowed)  # an overflow of the gated unit is no fault of the kernel's
    return error_ratio(got[columns][sane], wanted[sane], allowed[sane])


def _fused_plan(device: KernelDevice, gate_up: MatmulUse, down: MatmulUse, rows: int) -> Fused | None:
    problem = MixtureProblem.of(gate_up.matrix, down.matrix, _host_routes(device, rows, down.lacks_shared))
    paired = gate_up.matrix.outputs == 2 * down.matrix.inputs and gate_up.lacks_shared == down.lacks_shared
    return device.fused_mixture.fusable(problem) if paired else None


def _upload_counts(device: Device, live: int) -> Array:
    counts = np.zeros(1, COUNTS)
    counts["rows"] = live
    return upload(device, counts)


def _host_routes(device: Device, rows: int, lacks_shared: bool) -> ExpertRouting:
    experts, top_k = device.capacity.experts - lacks_shared, device.capacity.top_k - lacks_shared
    assignments, sources = np.zeros((rows, top_k), ASSIGNMENT), np.zeros(rows * top_k, np.int32)
    expert_tiles = np.zeros(max_expert_tiles(experts, rows * top_k), EXPERT_TILE)
    return ExpertRouting(experts, assignments, sources, expert_tiles).first(rows)


def _draw_shared(rng: np.random.Generator, device: Device, logits: Floats) -> SharedExpert | None:
    if not device.capacity.shared_expert:
        return None
    return SharedExpert(logits, rng.standard_normal((len(logits), device.capacity.hidden), np.float32))


def _draw_router(
    rng: np.random.Generator, device: Device, epilogue: Epilogue, lacks_shared: bool = False
) -> Router:
    """The model's. The two epilogues try both sides of its other switches."""
    router, plain = device.capacity.router, epilogue is not Epilogue.PARTIAL
    bias, scales = rng.uniform(-0.2, 0.2, (2, device.capacity.experts - router.shared)).astype(np.float32)
    bias, scales = bias if router.sigmoid else None, None if plain else 1 + scales
    return replace(
        router, shared=router.shared and not lacks_shared, normalise=plain, bias=bias, expert_scales=scales
    )


def _upload_router(device: Device, router: Router) -> Router:
    bias, scales = (
        each if each is None else upload(device, each) for each in (router.bias, router.expert_scales)
    )
    return replace(router, bias=bias, expert_scales=scales)


def _draw_routes(
    rng: np.random.Generator, device: Device, rows: int, router: Router
) -> tuple[NDArray[np.float32], int, ExpertRouting]:
    """Logits, the rows that are not padding, and their routes. The experts' loads are uneven."""
    lacks_shared = router.shared != device.capacity.router.shared
    routes, live = _host_routes(device, rows, lacks_shared), rows - (rows > 2)
    width = -(-(routes.experts + device.capacity.shared_expert) // 2) * 2
    logits = rng.standard_normal((rows, width), np.float32) + rng.standard_normal(width, np.float32)
    if router.bias is not None:
        scores = _apart(logits[:, : len(router.bias)], router.groups) - router.bias
        logits[:, : len(router.bias)] = np.log(scores / (1 - scores))
    reference.route(logits[:live], routes, router)
    return logits, live, routes


def _apart(values: Floats, groups: int) -> NDArray[np.float64]:
    """In the same order, from 0.25 to 0.75, so that rounding cannot swap two of them or two groups' sums."""
    count = values.shape[1]
    nudges = np.arange(count) // (count // groups) / (4 * groups)
    return np.asarray(0.25 + (values.argsort().argsort() + nudges) / (2 * count))
