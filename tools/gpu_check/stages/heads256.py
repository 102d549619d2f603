"""The `heads256` stage: attention with heads of 256, whose kernels have tilings of their own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

from ....gpu.attention import AttentionShape
from ....gpu.backend import GPU
from ....gpu.cuda.attention import attention_build, largest_head
from ....gpu.cuda.device import KernelDevice
from ....gpu.kv_cache import KV_BITS, PLAIN
from ....gpu.selfcheck.attention import attention_error_ratio
from ....gpu.spans import Span
from ..builds import Build, compile_without_spills, repeat, split_attention
from ..check import Check, Target, skip
from ..comparisons import Errors, attention_errors, ragged_with
from ..shapes import half_types
from ..whole_models import model_against_cpu, quantized_kv

HEAD_SIZE = 256
HEADS = {"Qwen3.6-27B": (24, 4), "Qwen3.6-35B-A3B": (16, 2)}  # query heads and KV heads
MODEL: dict[str, Any] = {"model_type": "qwen3", "head_dim": HEAD_SIZE}


def checks(target: Target) -> Iterator[Check]:
    driver, ragged = target.driver, ragged_with(head_size=HEAD_SIZE)
    if largest_head(driver.card.shared_bytes) < HEAD_SIZE:
        yield Check("attention", skip, f"{driver.card.name} has too little shared memory: it needs sm_80")
        return
    rows, context, repeats = (GPU.step_tokens, 1500, 500) if target.on_gpu else (40, 300, 4)

    yield Check("compile", _compile_all, target)
    models = HEADS if target.on_gpu else {"stand-in": (2, 1)}
    for half, (model, (heads, kv_heads)) in zip(half_types(driver.card), cycle(models.items()), strict=False):
        build = Build(driver, half, ragged)
        yield build.compare("attention", attention_errors, 300)
        yield build.compare("attention with QK norm", _normed_errors)
        sizes = replace(
            ragged, rows=rows, attention=(AttentionShape(heads, kv_heads, HEAD_SIZE),), gated_attention=True
        )
        build = Build(driver, half, sizes)
        yield build.compare(f"{model}: gated attention", attention_errors, context)
        for bits, tokens in (*((bits, 1) for bits in KV_BITS), (PLAIN, 40)):
            name = f"repeats of split {'prefill' if tokens > 1 else 'decode'} on {bits}-bit pages"
            prepare = partial(split_attention, bits=bits, context=context, tokens=tokens)
            yield Check(f"{name}, {half.name}", repeat, build, prepare, repeats)
    yield Check("a model", model_against_cpu, target, MODEL)
    for kv_cache in ("int8", "int4"):
        yield Check(f"--kv-cache {kv_cache}", quantized_kv, target, MODEL, kv_cache)


def _compile_all(target: Target) -> str:
    card = target.driver.card
    builds = (
        attention_build(half, HEAD_SIZE, bits, card.shared_bytes)
        for half in half_types(card)
        for bits in KV_BITS
    )
    wanted = {source for build in builds for source in (build.prefill, build.decode, build.append)}
    return compile_without_spills(card, wanted)


def _normed_errors(device: KernelDevice) -> Errors:
    """A prefill beside a decode, so that each kernel norms some heads."""
    spans, work = [Span(0, 60, 70, 0), Span(1, 64, 65, 0)], device.attention_work
    return {
        f"{bits}-bit pages": attention_error_ratio(device, spans, work, bits, normed=True) for bits in KV_BITS
    }
