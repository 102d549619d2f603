"""The self-check: which comparisons with NumPy a model needs, and the fallback when one of them fails."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple

from ..batch import ANY_LENGTH
from ..cuda.device import KernelDevice
from ..cuda.variants import GEMV_TOKENS, Variant
from ..device import Device, KernelNeeds, MatmulUse, Matrix
from ..driver import DeviceError
from ..formats.base import Weight, release_pages
from ..spans import Span
from .attention import Feature, attention_error_ratio
from .columns import columns_error_ratio
from .delta_net import SHORT_SPANS, delta_net_error_ratio, long_spans
from .experts import experts_error_ratio, mixture_checks, plan_of, routing_error_ratio, row_counts
from .lora import lora_error_ratio
from .matmul import add_norm_error_ratio, matmul_error_ratio
from .matmul_heads import matmul_heads_error_ratio
from .pool import pool_error_ratio
from .ranks import ranks_error_ratio
from .sandwich import sandwich_error_ratio
from .speculation import speculation_error_ratio
from .step import SAMPLINGS, gather_error_ratio, sampling_error_ratio

log = logging.getLogger(__name__)

VECTOR_TOKENS = (1, 15)  # the second makes a full tile and a shorter one
LORA_ROWS = 43  # one adapter has a full segment and a shorter one
MAX_CHECKED_TOKENS = 2048  # more only add waves of the same tiles


@dataclass(frozen=True, slots=True)
class ModelUses:
    """How a loaded model uses the kernels."""

    needs: KernelNeeds
    matmuls: Sequence[MatmulUse]
    embedding: Matrix
    embedding_source: Weight
    attention: Sequence[tuple[int, Feature]]  # each kind of layer, by its index in `Capacity.attention`


class Case(NamedTuple):
    subject: str
    error_ratio: Callable[[], float]
    fall_back: Callable[[], str | None] = lambda: None  # retires the kernel, and names its replacement


def check_kernels(device: Device, cases: Callable[[], Iterable[Case]]) -> bool:
    """True if every kernel agreed, and False if some were replaced. Raises if one has no replacement."""
    for subject, error_ratio, fall_back in cases():
        if finding := _compare(device, subject, error_ratio):
            if not (replacement := fall_back()):
                raise _refusal(finding, device)
            message = "WARNING: %s. Using %s in its place, which is slower. Please report this."
            log.warning(message, finding, replacement)
            check_kernels(device, cases)  # the replacement has cases of its own
            return False
    return True


def vector_cases(device: Device, model: ModelUses) -> Iterator[Case]:
    """For the CPU's vector kernels. None has a fallback."""
    yield from _common_cases(device, model, VECTOR_TOKENS[-1])
    spans = [Span(0, 70, 71, 0), Span(1, 58, 69, 0)]  # across the end of a page
    compare = partial(attention_error_ratio, device, spans, device.attention_work)
    for bits, window, (shape, features) in product(model.needs.kv_bits, (None, 40), model.attention):
        error_ratio = partial(compare, bits, window, window is None, shape, features)
        yield Case(f"attention on {bits}-bit pages", error_ratio)
    for use, tokens in product(model.matmuls, VECTOR_TOKENS):
        yield from _epilogue_cases(device, use, tokens, "the matmul")


def cuda_cases(device: KernelDevice, model: ModelUses, thorough: bool) -> Iterator[Case]:
    needs, at_once = model.needs, device.capacity.samples
    yield from _common_cases(device, model, min(device.capacity.rows, 70 if thorough else 3))
    if device.capacity.pools:
        yield Case("pooling", partial(pool_error_ratio, device))
    if needs.speculates:
        yield Case("a kernel that verifies drafts", partial(speculation_error_ratio, device))
    if needs.sharded:
        yield Case("a kernel on either side of a collective", partial(ranks_error_ratio, device))
    for first in range(0, len(SAMPLINGS), at_once):
        yield Case("sampling", partial(sampling_error_ratio, device, SAMPLINGS[first : first + at_once]))
    for bits, shape in product(needs.kv_bits, dict(model.attention)):
        yield from _attention_cases(device, bits, shape, thorough)
    for bits, (shape, features) in product(needs.kv_bits, model.attention):
        yield from _feature_cases(device, bits, shape, features)
    yield from _chunked_cases(device, thorough)
    if needs.encoder_head_sizes:
        from .vision import comparisons  # a text model never imports it

        rows, dynamic = 1025 if thorough else 70, needs.dynamic_resolution
        for each in comparisons(device, needs.encoder_head_sizes, rows, dynamic=dynamic).items():
            yield Case(*each)
    yield from matmul_cases(device, model.matmuls, thorough)
    for check in mixture_checks(device, model.matmuls, thorough):
        yield Case(*check, device.fused_mixture.forbid)


def matmul_cases(device: KernelDevice, uses: Sequence[MatmulUse], thorough: bool) -> Iterator[Case]:
    def forbid(variant: Variant) -> str | None:
        return "another matmul kernel" if device.matmuls.forbid(variant) else None

    for use in uses:
        for tokens in (row_counts if use.expert_parts else token_counts)(device, use) if thorough else [1]:
            plain = device.matmuls.plan(tokens, use.matrix.shape, use.normed)
            variant = (plan_of(device, use, tokens) if use.expert_parts else plain).variant
            for case in _epilogue_cases(device, use, tokens, str(variant)):
                yield case._replace(fall_back=partial(forbid, variant))


def token_counts(device: KernelDevice, use: MatmulUse) -> list[int]:
    """One token, and for each way that the matmul can run, a count that fills as much of its tile as any."""
    counts: dict[tuple[Variant, int, bool, bool], int] = {}
    for tokens in range(1, min(use.max_rows, MAX_CHECKED_TOKENS) + 1):
        plan = device.matmuls.plan(tokens, use.matrix.shape, use.normed)
        way = (plan.variant, plan.stages, plan.whole > 0, plan.parts > 1)
        if way not in counts or tokens <= getattr(plan.variant, "tokens", GEMV_TOKENS):
            counts[way] = tokens
    return sorted({1, *counts.values()})


def _common_cases(device: Device, model: ModelUses, routed_rows: int) -> Iterator[Case]:
    gather = partial(gather_error_ratio, device, model.embedding, model.embedding_source)
    yield Case("gather, or the repacking before it,", gather)
    release_pages(model.embedding_source.data)
    yield Case("add_norm", partial(add_norm_error_ratio, device))
    if device.capacity.sandwiched:
        yield Case("sandwich_norm or softcap", partial(sandwich_error_ratio, device))
    yield Case("reorder or join", partial(columns_error_ratio, device))
    if device.capacity.experts:
        yield Case("the routing to experts", partial(routing_error_ratio, device, routed_rows))
    if any(shape.latent for shape in device.capacity.attention):
        yield Case("matmul_heads", partial(matmul_heads_error_ratio, device, routed_rows))
    if device.capacity.lora:
        for rows in (1, LORA_ROWS):
            yield Case("add_lora", partial(lora_error_ratio, device, rows))
    if device.capacity.delta_value_heads:
        yield Case("the recurrent delta net", partial(delta_net_error_ratio, device, SHORT_SPANS))


def _chunked_cases(device: KernelDevice, thorough: bool) -> Iterator[Case]:
    def use_recurrent() -> str:
        device.attention.work = replace(device.attention_work, recurrent_tokens=ANY_LENGTH)
        return "the recurrent kernel"

    if 0 < device.attention_work.recurrent_tokens < device.capacity.rows:
        spans = long_spans(device.capacity.rows, thorough)
        yield Case("the chunked delta net", partial(delta_net_error_ratio, device, spans), use_recurrent)


def _epilogue_cases(device: Device, use: MatmulUse, tokens: int, kernel: str) -> Iterator[Case]:
    compare = experts_error_ratio if use.expert_parts else matmul_error_ratio
    sizes = f"{tokens} x {use.matrix.inputs} x {use.matrix.outputs}{' for experts' * bool(use.expert_parts)}"
    return (Case(f"{kernel}, at {sizes},", partial(compare, device, use, tokens, it)) for it in use.epilogues)


def _attention_cases(device: KernelDevice, bits: int, shape: int, thorough: bool) -> Iterator[Case]:
    work, pages = device.attention_work, f"{bits}-bit pages"
    compare = partial(attention_error_ratio, device, shape=shape)
    without_decode, whole = replace(work, use_decode=False), work.whole_prefills()

    def use_prefill() -> str | None:
        device.attention.work = without_decode
        return "the prefill kernel" if work.use_decode else None

    long = [Span(0, 100, 300, 0), Span(1, 0, 3, 0), Span(2, 64, 65, 0)] if thorough else [Span(0, 60, 66, 0)]
    yield Case(f"attention_prefill on {pages}", partial(compare, long, whole, bits))
    turn = [Span(0, 440, 452, 0)]  # its merge has two levels
    split = partial(compare, turn, without_decode, bits, normed=True)
    yield Case(f"attention_prefill, split and with QK norm, on {pages}", split)
    short = [Span(0, 700, 701, 0) if thorough else Span(0, 200, 201, 0)]
    recomputed = 10 if work.recurrent_tokens else 0
    drafts = [Span(0, 61 - recomputed, 66, 0, drafts=(0,) * 4)]  # across the end of a page
    unsplit = work.with_waves(wave=1)  # so that one block goes round its ring
    for spans, own in ((short, unsplit), (short, work), (drafts, work)):
        decode = partial(compare, spans, own, bits, normed=spans is drafts)
        yield Case(f"attention_decode on {pages}", decode, use_prefill)


def _feature_cases(device: KernelDevice, bits: int, shape: int, features: Feature) -> Iterator[Case]:
    """A decode beside a prefill, both split."""
    window = 70 if device.capacity.attention[shape].window else None
    if named := ", ".join(filter(None, ["a window" if window else "", str(features)])):
        spans, work = [Span(0, 200, 201, 0), Span(1, 120, 132, 0)], device.attention_work
        compare = partial(attention_error_ratio, device, spans, work, bits, window, False, shape, features)
        yield Case(f"attention with {named} on {bits}-bit pages", compare)


def _compare(device: Device, subject: str, error_ratio: Callable[[], float]) -> str | None:
    """What is wrong, if anything. A fault leaves the card unusable, and so nothing to fall back on."""
    where = f"on {device.description}, {subject}"
    try:
        error = error_ratio()
    except DeviceError as fault:
        raise _refusal(f"{where} failed its check ({fault})", device) from fault
    return f"{where} differs from NumPy by {error:.3g} times what is allowed" if error > 1 else None


def _refusal(finding: str, device: Device) -> DeviceError:
    return DeviceError(f"{finding}, so the server will not start. {device.workaround}")
