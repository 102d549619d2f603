"""The `hybrid` stage: the gated delta net's kernels, and then whole models of Qwen3.5's two families."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ....gpu.backend import GPU
from ....gpu.cuda.delta_net import OLDEST_ARCH, delta_net_sources
from ....gpu.cuda.device import KernelDevice
from ....gpu.selfcheck.delta_net import SHORT_SPANS, delta_net_error_ratio, long_spans
from ....gpu.spans import Span
from ...bench import workloads
from ...bench.workloads import Workload
from ..builds import Build, compile_without_spills, repeat
from ..check import Check, Target, skip
from ..comparisons import RAGGED, Errors
from ..shapes import half_types
from ..whole_models import batch_invariance, batching, model_against_cpu, quantized_kv

HEADS = {"Qwen3.6-27B": (16, 48), "Qwen3.6-35B-A3B": (16, 32)}  # key heads and value heads
DENSE: dict[str, Any] = {"model_type": "qwen3_5", "head_dim": 256}
# Top-k selects every expert, so that no near tie in the router can make it differ from the CPU.
MIXTURE = DENSE | {"model_type": "qwen3_5_moe", "group_size": 64, "num_experts_per_tok": 4}


def checks(target: Target) -> Iterator[Check]:
    driver, card = target.driver, target.driver.card
    if card.arch < OLDEST_ARCH:
        yield Check("the delta net", skip, f"it needs sm_{OLDEST_ARCH}, and {card.name} is sm_{card.arch}")
        return
    rows, prompt, repeats = (GPU.step_tokens, 600, 500) if target.on_gpu else (160, 130, 4)

    wanted = {source for half in half_types(card) for source in delta_net_sources(half)}
    yield Check("compile", compile_without_spills, card, wanted)
    for half in half_types(card):
        for name, (keys, values) in (HEADS if target.on_gpu else {"stand-in": (1, 3)}).items():
            build = Build(
                driver, half, replace(RAGGED, rows=rows, delta_key_heads=keys, delta_value_heads=values)
            )
            yield build.compare(f"{name}: the delta net", _delta_net_errors, prompt)
        for phase, tokens in (("decode", 3), ("prefill", prompt)):
            yield Check(
                f"repeats of its {phase}, {half.name}",
                repeat,
                build,
                partial(_from_zero, tokens=tokens),
                repeats,
            )
    yield Check("qwen3_5, bfloat16", model_against_cpu, target, DENSE | {"dtype": "bfloat16"})
    yield Check("qwen3_5_moe, AWQ 64, float16", model_against_cpu, target, MIXTURE)
    yield Check("--kv-cache int4", quantized_kv, target, DENSE, "int4")
    yield Check("batching", batching, target, DENSE)
    yield Check("--batch-invariant", batch_invariance, target, MIXTURE, "auto")


def _delta_net_errors(device: KernelDevice, prompt: int) -> Errors:
    """Each case has a span that starts from a snapshot, or one that carries its state a long way."""
    cases = {
        "token by token": SHORT_SPANS,
        "in chunks": long_spans(device.capacity.rows, thorough=True),
        "a prompt beside a decode": [Span(0, 0, prompt, 0), Span(1, 64, 65, 0, restore=2)],
    }
    return {name: delta_net_error_ratio(device, spans) for name, spans in cases.items()}


def _from_zero(device: KernelDevice, tokens: int) -> Workload:
    """Such a span reads no state, so one run leaves nothing to the next."""
    return workloads.delta_net(device, 1, 0, tokens, copies=lambda _: 1)
