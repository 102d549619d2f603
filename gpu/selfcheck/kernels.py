"""Which comparisons a model needs, and what happens when one fails: a simpler kernel, or no start."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..cuda.device import KernelDevice
from ..cuda.tiling import Tile, Variant
from ..device import MatmulUse, Matrix
from ..driver import DeviceError
from ..spans import Span
from ..weights import DenseWeight
from .matmul import add_norm_excess, matmul_excess
from .step import SAMPLINGS, attention_excess, gather_excess, sampling_excess

log = logging.getLogger(__name__)


def check_kernels(
    device: KernelDevice,
    uses: Sequence[MatmulUse],
    embedding: Matrix,
    source: DenseWeight,
    *,
    smallest_only: bool,
) -> bool:
    """True if every kernel agreed, and False if some were replaced. Raises if one has no replacement."""
    _require(device, "gather", gather_excess(device, embedding, source))
    _require(device, "add_norm", add_norm_excess(device))
    at_once = device.capacity.picks
    for first in range(0, len(SAMPLINGS), at_once):
        _require(device, "sampling", sampling_excess(device, SAMPLINGS[first : first + at_once]))
    clean = _check_attention(device, smallest_only)

    while failure := _first_failure(device, uses, smallest_only):
        variant, error = failure
        if not device.matmuls.forbid(variant):
            _require(device, str(variant), error)
        _warn(device, str(variant), error, "another matmul kernel")
        clean = False
    return clean


def token_counts(device: KernelDevice, use: MatmulUse) -> list[int]:
    """One token, and for each way that the matmul can run, a count that fills as much of its tile as any."""
    chosen: dict[tuple[Variant, bool], int] = {}
    for tokens in range(1, use.most_rows + 1):
        plan = device.matmuls.plan(tokens, use.matrix.shape)
        way = (plan.variant, plan.grid[2] > 1)
        if way not in chosen or not isinstance(plan.variant, Tile) or tokens <= plan.variant.tokens:
            chosen[way] = tokens
    return sorted({1, *chosen.values()})


def _first_failure(
    device: KernelDevice, uses: Sequence[MatmulUse], smallest_only: bool
) -> tuple[Variant, float] | None:
    for use in uses:
        for tokens in [1] if smallest_only else token_counts(device, use):
            if (error := max(matmul_excess(device, use, tokens, epilogue) for epilogue in use.epilogues)) > 1:
                return device.matmuls.plan(tokens, use.matrix.shape).variant, error
    return None


def _check_attention(device: KernelDevice, smallest_only: bool) -> bool:
    work = device.attention_work
    long = (
        [Span(0, 60, 66, 0)]
        if smallest_only
        else [Span(0, 100, 300, 0), Span(1, 0, 3, 0), Span(2, 64, 65, 0)]
    )
    _require(device, "attention_prefill", attention_excess(device, long, replace(work, use_decode=False)))
    if (error := max(_decode_excesses(device, 200 if smallest_only else 700))) > 1:
        _warn(device, "attention_decode", error, "the prefill kernel")
        device.attention.work = replace(work, use_decode=False)
    return error <= 1


def _decode_excesses(device: KernelDevice, context: int) -> Iterator[float]:
    """Whole, which goes round the ring of stages, and split, which merges between blocks."""
    work = device.attention_work
    for wave in (1, max(work.wave, 2)):
        yield attention_excess(device, [Span(0, context, context + 1, 0)], replace(work, wave=wave))


def _finding(device: KernelDevice, kernel: str, error: float) -> str:
    return f"on {device.description}, {kernel} differs from NumPy by {error:.3g} times what is allowed"


def _warn(device: KernelDevice, kernel: str, error: float, replacement: str) -> None:
    finding = _finding(device, kernel, error)
    log.warning(
        "WARNING: %s. Using %s in its place, which is slower. Please report this.", finding, replacement
    )


def _require(device: KernelDevice, kernel: str, error: float) -> None:
    if error > 1:
        raise DeviceError(
            f"{_finding(device, kernel, error)}, and nothing can replace it, so the server will not start. "
            "Please report this with the output of `nybble gpu-check`; --device cpu avoids the kernels."
        )
