"""Which comparisons a model needs, and what happens when one fails: a simpler kernel, or no start."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ..cuda.device import KernelDevice
from ..cuda.variants import Gemm, Variant
from ..device import Device, MatmulUse, Matrix
from ..driver import DeviceError
from ..formats.dense import DenseWeight
from ..spans import Span
from .attention import attention_error_ratio
from .error import refusal
from .experts import experts_error_ratio, plan_of, routing_error_ratio, row_counts
from .heads import qk_norm_and_permutation_error_ratio
from .matmul import add_norm_error_ratio, matmul_error_ratio
from .ranks import ranks_error_ratio
from .step import SAMPLINGS, gather_error_ratio, sampling_error_ratio

log = logging.getLogger(__name__)


def check_kernels(
    device: KernelDevice,
    uses: Sequence[MatmulUse],
    embedding: Matrix,
    source: DenseWeight,
    kv_bits: Sequence[int],
    *,
    head_size: int,
    windowed: bool,
    split: bool,
    smallest_only: bool,
) -> bool:
    """True if every kernel agreed, and False if some were replaced. Raises if one has no replacement."""
    require(
        device, "gather, or the repacking before it,", partial(gather_error_ratio, device, embedding, source)
    )
    require(device, "add_norm", partial(add_norm_error_ratio, device))
    require(
        device, "prepare_heads or reorder", partial(qk_norm_and_permutation_error_ratio, device, head_size)
    )
    if split:
        require(device, "a kernel on either side of a collective", partial(ranks_error_ratio, device))
    if device.capacity.experts:
        rows = min(device.capacity.rows, 3 if smallest_only else 70)
        require(device, "the routing to experts", partial(routing_error_ratio, device, rows))
    at_once = device.capacity.samples
    for first in range(0, len(SAMPLINGS), at_once):
        require(device, "sampling", partial(sampling_error_ratio, device, SAMPLINGS[first : first + at_once]))
    clean = True
    for bits in kv_bits:
        clean &= _check_attention(device, bits, smallest_only)
        if windowed:
            spans, work = [Span(0, 200, 201, 0), Span(1, 120, 132, 0)], device.attention_work
            comparison = partial(attention_error_ratio, device, spans, work, bits, window=70)
            require(device, f"attention with a window on {bits}-bit pages", comparison)
    return check_matmuls(device, uses, smallest_only=smallest_only) and clean


def check_matmuls(device: KernelDevice, uses: Sequence[MatmulUse], *, smallest_only: bool) -> bool:
    clean = True
    while failure := _first_matmul_failure(device, uses, smallest_only):
        variant, finding = failure
        if not device.matmuls.forbid(variant):
            raise refusal(finding, device)
        _warn(finding, "another matmul kernel")
        clean = False
    return clean


def token_counts(device: KernelDevice, use: MatmulUse) -> list[int]:
    """One token, and for each way that the matmul can run, a count that fills as much of its tile as any."""
    counts: dict[tuple[Variant, int, bool, bool], int] = {}
    for tokens in range(1, use.max_rows + 1):
        plan = device.matmuls.plan(tokens, use.matrix.shape, use.normed)
        way = (plan.variant, plan.stages, plan.whole > 0, plan.parts > 1)
        if way not in counts or not isinstance(plan.variant, Gemm) or tokens <= plan.variant.tokens:
            counts[way] = tokens
    return sorted({1, *counts.values()})


def _first_matmul_failure(
    device: KernelDevice, uses: Sequence[MatmulUse], smallest_only: bool
) -> tuple[Variant, str] | None:
    for use in (*uses, *(use.routing.router for use in uses if use.routing and use.normed)):
        counts, compared = (
            (row_counts, experts_error_ratio) if use.routing else (token_counts, matmul_error_ratio)
        )
        for tokens in [1] if smallest_only else counts(device, use):
            plain = device.matmuls.plan(tokens, use.matrix.shape, use.normed)
            variant = (plan_of(device, use, tokens) if use.routing else plain).variant
            sizes = f"{tokens} x {use.matrix.inputs} x {use.matrix.outputs}"
            subject = f"{variant}, at {sizes}{' for experts' * bool(use.routing)},"
            for epilogue in use.epilogues:
                if finding := _compare(device, subject, partial(compared, device, use, tokens, epilogue)):
                    return variant, finding
    return None


def _check_attention(device: KernelDevice, bits: int, smallest_only: bool) -> bool:
    work = device.attention_work
    without_decode = replace(work, use_decode=False)
    long = (
        [Span(0, 60, 66, 0)]
        if smallest_only
        else [Span(0, 100, 300, 0), Span(1, 0, 3, 0), Span(2, 64, 65, 0)]
    )
    require(
        device,
        f"attention_prefill on {bits}-bit pages",
        partial(attention_error_ratio, device, long, without_decode, bits),
    )

    short = [Span(0, 200, 201, 0) if smallest_only else Span(0, 700, 701, 0)]
    drafts = [Span(0, 61, 66, 0, drafts=(0,) * 4)]  # across the end of a page
    for spans, wave in ((short, 1), (short, work.wave), (drafts, work.wave)):  # round the ring, and split
        comparison = partial(attention_error_ratio, device, spans, replace(work, wave=wave), bits)
        if finding := _compare(device, f"attention_decode on {bits}-bit pages", comparison):
            _warn(finding, "the prefill kernel")
            device.attention.work = without_decode
            return False
    return True


def _compare(device: Device, subject: str, comparison: Callable[[], float]) -> str | None:
    """What is wrong, if anything. A fault leaves the card unusable, and so nothing to fall back on."""
    where = f"on {device.description}, {subject}"
    try:
        error = comparison()
    except DeviceError as fault:
        raise refusal(f"{where} failed its check ({fault})", device) from fault
    return f"{where} differs from NumPy by {error:.3g} times what is allowed" if error > 1 else None


def require(device: Device, subject: str, comparison: Callable[[], float]) -> None:
    if finding := _compare(device, subject, comparison):
        raise refusal(finding, device)


def _warn(finding: str, replacement: str) -> None:
    log.warning(
        "WARNING: %s. Using %s in its place, which is slower. Please report this.", finding, replacement
    )
