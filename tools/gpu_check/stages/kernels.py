"""The `kernels` stage: every variant against NumPy, at ragged and real sizes, then for determinism."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from ....gpu.backend import GPU
from ....gpu.cuda import attention_wgmma, variants
from ....gpu.cuda.attention_wgmma import WGMMA_HEADS
from ....gpu.cuda.device import KernelDevice, sources
from ....gpu.cuda.lora import lora_sources
from ....gpu.cuda.tuning import is_wgmma
from ....gpu.cuda.vision import vision_sources
from ....gpu.driver import Card
from ....gpu.formats import WEIGHT_FORMATS
from ....gpu.kv_cache import KV_BITS, PLAIN
from ....gpu.sampling import Sampling
from ....gpu.selfcheck.experts import routing_error_ratio
from ....gpu.selfcheck.vision import comparisons
from ....models.checkpoint.random_weights import RandomWeights
from ....models.config import ModelConfig, read_config
from ...bench import workloads
from ...bench.formats import SCALED
from ...bench.kernels import SMALL_VOCAB, capacity_for, first_layer_uses
from ...bench.workloads import Workload
from ..adapters import lora_checks
from ..builds import (
    Build,
    Prepare,
    compile_without_spills,
    model_errors,
    repeat,
    split_attention,
)
from ..check import Check, Target, require
from ..comparisons import (
    RAGGED,
    Errors,
    attention_errors,
    matmul_variants,
    other_errors,
    prefer_wgmma_attention,
    ragged_with,
    variant_errors,
    wgmma_attention_errors,
)
from ..shapes import half_types, large_model, mixtures

FORMATS = [format for format in WEIGHT_FORMATS if format not in SCALED.values()]  # those have a stage
HEAD_SIZES = (64, 128)  # that every card runs


def checks(target: Target) -> Iterator[Check]:
    driver, config = target.driver, read_config(large_model(target))
    rows, context, repeats = (GPU.step_tokens, 4000, 500) if target.on_gpu else (40, 300, 4)
    large = "8B shapes" if target.on_gpu else "stand-in shapes"

    yield Check("compile", _compile_all, target)
    for half in half_types(driver.card):
        ragged = {size: Build(driver, half, ragged_with(head_size=size)) for size in HEAD_SIZES}
        build = ragged[RAGGED.attention[0].head_size]
        yield build.compare("gather, add_norm and sampling", other_errors)
        for format in FORMATS:
            for variant in matmul_variants(format, driver.card):
                yield build.compare(str(variant), variant_errors, variant)
        yield build.compare("the vision encoder's kernels", _vision_errors, 1025 if target.on_gpu else 70)
        for size, build in ragged.items():
            yield build.compare(f"attention with heads of {size}", attention_errors, 300)
            if driver.card.has_wgmma and size in WGMMA_HEADS:
                yield build.compare(f"wgmma attention with heads of {size}", wgmma_attention_errors, 300)

    for half in half_types(driver.card):
        build = Build(driver, half, capacity_for(config, rows, any_format=True))
        yield build.compare(f"{large}: gather, add_norm and sampling", other_errors)
        yield build.compare(f"{large}: attention", attention_errors, context)
        if driver.card.has_wgmma:  # only a long context reuses the stages of its rings
            yield build.compare(f"{large}: wgmma attention", wgmma_attention_errors, context)
        for format in FORMATS:
            yield build.compare(f"{large}: matmuls for {format}", model_errors, config, format)
        for name, prepare in _repeated_kernels(config, context, driver.card).items():
            yield Check(f"{large}: repeats of {name}, {half.name}", repeat, build, prepare, repeats)
    for (name, mixture), half in product(mixtures(config, target.on_gpu).items(), half_types(driver.card)):
        build = Build(driver, half, capacity_for(mixture, rows, any_format=True))
        yield build.compare(f"{name} experts: routing", _routing_errors)
        for format in (each for each in FORMATS if each.group_size in (None, 64)):
            yield build.compare(f"{name} experts: {format}", model_errors, mixture, format)
    yield from lora_checks(target, config, rows, repeats)


def _compile_all(target: Target) -> str:
    card = target.driver.card
    wanted = {
        source
        for half, size in product(half_types(card), HEAD_SIZES)
        for source in (
            *sources(half, FORMATS, size, card.shared_bytes, KV_BITS),
            *lora_sources(half),
            *vision_sources(half, [size], card.arch),
            *(variants.wgmma_sources(half, FORMATS) if card.has_wgmma else ()),
            *(attention_wgmma.wgmma_sources(half, size) if card.has_wgmma else ()),
        )
    }
    return compile_without_spills(card, wanted)


def _vision_errors(device: KernelDevice, rows: int) -> Errors:
    return {name: comparison() for name, comparison in comparisons(device, (64, 72, 128), rows).items()}


def _routing_errors(device: KernelDevice) -> Errors:
    """In one block, in two, and in as many as a step can have."""
    return {f"{rows} rows": routing_error_ratio(device, rows) for rows in (1, 8, 33, device.capacity.rows)}


def _repeated_kernels(config: ModelConfig, context: int, card: Card) -> dict[str, Prepare]:
    """Those whose last thread block reads what the others wrote, or whose products run in the background."""
    small = replace(config, vocab_size=SMALL_VOCAB)

    def matmul(device: KernelDevice, tokens: int, wgmma: bool = False) -> Workload:
        use = first_layer_uses(device, small, RandomWeights(small))["down"]
        with device.tuning.listening() as asked:
            device.matmuls.plan(tokens, use.matrix.shape)
        ((problem, plans),) = asked.items()
        split = [plan for plan in plans if plan.parts > 1 and is_wgmma(plan) == wgmma]
        require(split, "this shape no longer splits K")
        device.tuning.prefer(problem, split[0])
        return workloads.matmul(device, use, [use.matrix], use.matrix.shape.nbytes, tokens)

    attention = partial(split_attention, context=context)

    def wgmma_attention(device: KernelDevice, bits: int) -> Workload:
        """With few tokens, the splits would be too short to reuse a stage of the rings."""
        prefer_wgmma_attention(device)
        return attention(device, bits, tokens=min(device.capacity.rows, 512))

    def sampling(device: KernelDevice) -> Workload:
        return workloads.sample(device, config.vocab_size, Sampling(top_k=50, top_p=0.9, top_logprobs=5), 2)

    hoppers: dict[str, Prepare] = {
        "a split wgmma matmul": partial(matmul, tokens=40, wgmma=True),
        "wgmma attention": partial(wgmma_attention, bits=PLAIN),
        "wgmma attention on 4-bit pages": partial(wgmma_attention, bits=4),
    }
    return {
        "a split matmul of 16 tokens": partial(matmul, tokens=16),
        "a split matmul of 40 tokens": partial(matmul, tokens=40),
        **{f"split attention on {bits}-bit pages": partial(attention, bits=bits) for bits in KV_BITS},
        "split prefill": partial(attention, bits=PLAIN, tokens=40),
        "sampling": sampling,
        **(hoppers if card.has_wgmma else {}),
    }
