"""Runs the comparisons of gpu/selfcheck on every variant of a kernel, not only those that a model picks.

Each function returns errors by the name of the case, as ratios to what rounding can explain.
"""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from itertools import product

import numpy as np

from ...gpu.attention import AttentionShape
from ...gpu.cuda.attention import HeadAttention, PrefillProblem
from ...gpu.cuda.device import KernelDevice
from ...gpu.cuda.tiling import MatmulProblem
from ...gpu.cuda.tuning import is_wgmma
from ...gpu.cuda.variants import GEMV_TOKENS, Gemm, Variant, variants, wgmma_variants
from ...gpu.cuda.wide_attention import is_wide
from ...gpu.device import Capacity, Epilogue, MatmulUse
from ...gpu.driver import Card
from ...gpu.formats.base import Weight, WeightFormat
from ...gpu.formats.dense import DENSE
from ...gpu.kv_cache import KV_BITS, PLAIN
from ...gpu.selfcheck.attention import Feature, attention_error_ratio
from ...gpu.selfcheck.experts import experts_error_ratio, plan_of, row_counts
from ...gpu.selfcheck.matmul import add_norm_error_ratio, matmul_error_ratio
from ...gpu.selfcheck.sandwich import sandwich_error_ratio
from ...gpu.selfcheck.step import SAMPLINGS, gather_error_ratio, sampling_error_ratio
from ...gpu.spans import Span
from .check import require

Errors = dict[str, float]

# No size is a multiple of a GEMM tile, the vocabulary is odd and in two slices, and 3 heads share a KV head.
RAGGED = Capacity(
    rows=320, slots=4, samples=4, hidden=328, attention=(AttentionShape(6, 2, 64),), vocab_size=4201
)


def ragged_with(**shape: int) -> Capacity:
    return replace(RAGGED, attention=(replace(RAGGED.attention[0], **shape),))


def judge(errors: Errors) -> str:
    wrong = [f"{case}: {error:.3g} times what is allowed" for case, error in errors.items() if not error <= 1]
    require(not wrong, "\n".join([f"{len(wrong)} of {len(errors)} cases are wrong", *wrong]))
    return f"{len(errors)} cases, the worst at {max(errors.values()):.2f} of what is allowed"


def matmul_variants(format: WeightFormat, card: Card) -> list[Variant]:
    return [*variants(format, card.shared_bytes), *(wgmma_variants(format) if card.has_wgmma else ())]


def variant_errors(device: KernelDevice, variant: Variant) -> Errors:
    """One matmul kernel on ragged sizes, with every epilogue, and with and without split-K."""
    format, errors, splits = variant.format, Errors(), set[bool]()
    max_tokens = variant.tokens + 3 if isinstance(variant, Gemm) else GEMV_TOKENS
    for records, outputs, tokens, pick in ((9, 264, max_tokens, min), (11, 40, 5, max)):
        inputs = (records - 1) * format.record_inputs + (format.group_size or 8)
        with device.scratch():
            restricted = _restricted_to(device, variant, inputs)
            for use in _uses(restricted, outputs, inputs, format, tokens):
                problem = MatmulProblem.of(tokens, use.matrix.shape, use.normed)
                plan = pick(restricted.matmuls.candidates(problem), key=lambda each: each.parts)
                restricted.tuning.prefer(problem, plan)
                splits.add(plan.parts > 1)
                errors |= use_errors(restricted, use, [tokens])
    if isinstance(variant, Gemm):
        require(splits == {False, True}, "the shapes of this check no longer run K both whole and split")
    return errors


def use_errors(device: KernelDevice, use: MatmulUse, counts: list[int]) -> Errors:
    errors = {}
    for tokens, epilogue in product(counts, use.epilogues):
        plan = device.matmuls.plan(tokens, use.matrix.shape, use.normed)
        case = f"{tokens} x {use.matrix.inputs} to {use.matrix.outputs}, {epilogue.name}"
        errors[f"{case}, {plan}"] = matmul_error_ratio(device, use, tokens, epilogue)
    return errors


def expert_errors(device: KernelDevice, use: MatmulUse) -> Errors:
    """The grouped GEMM of one projection of all the experts, with each plan that the launcher would pick."""
    sizes = f"{use.matrix.inputs} to {use.matrix.outputs}"
    return {
        f"{rows} x {sizes}, {plan_of(device, use, rows)}": experts_error_ratio(
            device, use, rows, *use.epilogues
        )
        for rows in row_counts(device, use)
    }


def attention_errors(device: KernelDevice, context: int) -> Errors:
    work = device.attention_work
    mixed = [Span(0, context - 70, context, 0), Span(1, 0, 3, 0), Span(2, 64, 65, 0)]
    decodes = [Span(slot, start, start + 1, 0) for slot, start in enumerate((context, 0, 63, 64))]
    items = work.shapes[0].decode_items(list(enumerate(decodes)))
    require(len(items) > len(decodes), "no decode of this check is split")
    cases = {
        "prefill, whole": (mixed, work.whole_prefills()),
        "prefill, split between blocks": (mixed, replace(work, use_decode=False)),
        "prefill beside a decode": (mixed, work),
        "decode, whole": (decodes, work.with_waves(wave=1)),
        "decode, split between blocks": (decodes, work),
    }
    errors = {
        f"{name}, {bits}-bit pages": attention_error_ratio(device, *case, bits)
        for bits in KV_BITS
        for name, case in cases.items()
    }
    if is_wide(device.capacity.attention[0]):
        return errors
    features = Feature.SCALE | Feature.SCALE_BY_POSITION | Feature.SINKS | Feature.VALUE_NORM
    errors[str(features)] = attention_error_ratio(device, mixed, work, PLAIN, features=features)
    return errors | {"a sliding window": attention_error_ratio(device, mixed, work, PLAIN, context // 3)}


def wgmma_attention_errors(device: KernelDevice, context: int) -> Errors:
    prefer_wgmma_attention(device)
    try:
        return attention_errors(device, context)
    finally:  # later checks share the device
        device.tuning.use({})


def prefer_wgmma_attention(device: KernelDevice) -> None:
    shape, launcher = device.capacity.attention[0], device.attention.launchers[0]
    assert isinstance(launcher, HeadAttention)
    sizes = shape.heads, shape.kv_heads, shape.head_size
    for bits, short, windowed in product(KV_BITS, (True, False), (True, False)):
        problem = PrefillProblem(*sizes, bits, short, windowed)
        (kernel,) = filter(is_wgmma, launcher.prefill_kernels(problem))
        device.tuning.prefer(problem, kernel)


def other_errors(device: KernelDevice) -> Errors:
    table = DENSE.random(np.random.default_rng(0), "embedding", 301, device.capacity.hidden)
    with device.scratch():
        gather = gather_error_ratio(device, device.load_matrix([table]), table)
    return {
        "gather": gather,
        "add_norm": add_norm_error_ratio(device),
        "sandwich_norm and softcap": sandwich_error_ratio(device),
        "sampling": sampling_error_ratio(device, SAMPLINGS),
    }


def _restricted_to(device: KernelDevice, variant: Variant, hidden: int) -> KernelDevice:
    """The same device, with one matmul kernel to choose from."""
    restricted, capacity = copy(device), replace(device.capacity, hidden=hidden, quantized_inputs=hidden)
    restricted.new_matmuls(capacity)
    restricted.matmuls.allowed[variant.format] = [variant]
    return restricted


def _uses(
    device: KernelDevice, outputs: int, inputs: int, format: WeightFormat, rows: int
) -> Iterator[MatmulUse]:
    rng = np.random.default_rng(inputs)
    for sizes, epilogues, normed in (
        ([outputs], (Epilogue.ACTIVATION, Epilogue.RESIDUAL, Epilogue.PARTIAL), False),
        ([outputs, outputs], (Epilogue.SWIGLU,), True),
        ([outputs if format.group_size else outputs + 1], (Epilogue.FLOAT,), True),
    ):
        parts = [_weight(rng, size, inputs, format) for size in sizes]
        yield MatmulUse(device.load_matrix(parts, gated=len(parts) == 2), parts, epilogues, rows, normed)


def _weight(rng: np.random.Generator, outputs: int, inputs: int, format: WeightFormat) -> Weight:
    """Independent values: the rows of `RandomWeights` overlap, and could hide a transposed fragment."""
    bias = rng.standard_normal(outputs, np.float32)
    return replace(format.random(rng, "weight", outputs, inputs), bias=bias)
