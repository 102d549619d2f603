"""The `wide` stage: attention over heads of 512 and over the latent, and then whole models that have them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from ....gpu.attention import AttentionShape
from ....gpu.backend import GPU
from ....gpu.cuda.device import KernelDevice
from ....gpu.cuda.wide_attention import QUERIES, WIDE_SHARED_BYTES, wide_sources
from ....gpu.driver import Driver
from ....gpu.kv_cache import KV_BITS, PLAIN
from ....gpu.selfcheck.attention import Feature, attention_error_ratio
from ....gpu.spans import Span
from ...dev.synthetic.decoder import GEMMA4_WHOLE
from ..builds import Build, compile_without_spills, repeat, split_attention
from ..check import Check, Target, skip
from ..comparisons import RAGGED, Errors, attention_errors
from ..shapes import half_types
from ..whole_models import batch_invariance, model_against_cpu, quantized_kv

SHAPES = {
    "Gemma 4 26B-A4B": AttentionShape(16, 2, 512),
    "GLM-4.7-Flash": AttentionShape(20, 1, 576, latent=512),
    "DeepSeek-V3": AttentionShape(128, 1, 576, latent=512),
}
# Top-k selects every expert, so that no near tie in the router can make it differ from the CPU.
GEMMA_4 = GEMMA4_WHOLE | {"model_type": "gemma4", "head_dim": 256, "global_head_dim": 512, "num_experts": 2}
MODELS: dict[str, dict[str, Any]] = {
    "gemma4": GEMMA_4,
    "deepseek_v3": {"model_type": "deepseek_v3", "num_hidden_layers": 2, "first_k_dense_replace": 2},
}
STAND_INS = {"heads of 512": AttentionShape(2, 1, 512), "a latent": AttentionShape(3, 1, 576, latent=512)}
SHORT_CONTEXT = 140  # three pages, which go round the ring


def checks(target: Target) -> Iterator[Check]:
    driver, card = target.driver, target.driver.card
    if card.shared_bytes < WIDE_SHARED_BYTES:
        yield Check("attention", skip, f"{card.name} has too little shared memory: it needs sm_80")
        return
    rows, context, repeats = (GPU.step_tokens, 1500, 500) if target.on_gpu else (80, 200, 4)

    wanted = [source for half in half_types(card) for source in wide_sources(half)]
    yield Check("compile", compile_without_spills, card, wanted)
    for half, (name, shape) in product(half_types(card), (SHAPES if target.on_gpu else STAND_INS).items()):
        build = Build(driver, half, replace(RAGGED, rows=rows, attention=(shape,)))
        yield build.compare(f"{name}: a long decode", _long_decode_errors, context)
        yield build.compare(f"{name}: drafts and norms", _feature_errors)
        if shape.group > QUERIES:  # a token has two items, which run as the others' do
            continue
        yield build.compare(f"{name}: attention", attention_errors, SHORT_CONTEXT)
        for bits, tokens in (*((bits, 1) for bits in KV_BITS), (PLAIN, 12)):
            phase = f"split {'prefill' if tokens > 1 else 'decode'} on {bits}-bit pages"
            prepare = partial(split_attention, bits=bits, context=context, tokens=tokens)
            yield Check(f"{name}: repeats of {phase}, {half.name}", repeat, build, prepare, repeats)
    for name, settings in MODELS.items() if target.on_gpu else ():  # tests run such models on the emulator
        yield Check(f"{name}, bfloat16", model_against_cpu, target, settings | {"dtype": "bfloat16"})
        yield Check(f"{name}, --kv-cache int4", quantized_kv, target, settings, "int4")
        yield Check(f"{name}, --batch-invariant", batch_invariance, target, settings, "auto")


def small_wide_errors(driver: Driver, half: np.dtype[Any]) -> Errors:
    """For the sanitizer: a split decode beside a prefill, for each kind of head and of stage."""
    device = KernelDevice(driver, half, replace(RAGGED, attention=tuple(STAND_INS.values())))
    spans, work = [Span(0, 130, 131, 0), Span(1, 60, 70, 0)], device.attention_work
    return {
        f"{name}, {bits}-bit pages": attention_error_ratio(device, spans, work, bits, shape=shape)
        for (shape, name), bits in product(enumerate(STAND_INS), (PLAIN, 4))
    }


def _long_decode_errors(device: KernelDevice, context: int) -> Errors:
    """On a card it has more splits than queries, except with 128 heads. One merge serves every format."""
    spans = [Span(0, context, context + 1, 0)]
    return {f"{PLAIN}-bit pages": attention_error_ratio(device, spans, device.attention_work, PLAIN)}


def _feature_errors(device: KernelDevice) -> Errors:
    """Drafts across the end of a page beside a prefill, in each kind of layer that Gemma 4 has."""
    spans, work = [Span(0, 61, 66, 0, drafts=(0,) * 4), Span(1, 60, 70, 0)], device.attention_work
    kinds = [Feature.SCALE]
    if not device.capacity.attention[0].latent:
        kinds = [Feature.SCALE | Feature.VALUE_NORM | Feature.K_IS_V, Feature.SCALE | Feature.SHARED_KV]
    return {
        f"{kind}, {bits}-bit pages": attention_error_ratio(
            device, spans, work, bits, normed=True, features=kind
        )
        for kind, bits in product(kinds, KV_BITS)
    }
