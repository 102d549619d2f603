"""What the stages that test single kernels share: a device, and checks on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...gpu.cuda.compiler import Compiler, Source, usage
from ...gpu.cuda.device import KernelDevice
from ...gpu.device import Capacity
from ...gpu.driver import Card, Driver
from ...gpu.formats.base import WeightFormat
from ...gpu.formats.dense import DENSE
from ...gpu.selfcheck.error import random_values
from ...gpu.selfcheck.experts import mixture_checks
from ...gpu.selfcheck.kernels import token_counts
from ...models.checkpoint.random_weights import RandomWeights
from ...models.config import ModelConfig
from ..bench import workloads
from ..bench.formats import in_format
from ..bench.kernels import SMALL_VOCAB, first_layer_uses
from ..bench.workloads import Workload
from .check import Check, require
from .comparisons import (
    Errors,
    expert_errors,
    judge,
    use_errors,
)

Prepare = Callable[[KernelDevice], Workload]


@dataclass
class Build:
    """A device for several checks. The first of them to run opens it."""

    driver: Driver
    half: np.dtype[Any]
    capacity: Capacity

    @cached_property
    def device(self) -> KernelDevice:
        return KernelDevice(self.driver, self.half, self.capacity)

    def compare(self, name: str, errors: Callable[..., Errors], *arguments: object) -> Check:
        return Check(f"{name}, {self.half.name}", lambda: judge(errors(self.device, *arguments)))


def compile_without_spills(card: Card, wanted: Iterable[Source]) -> str:
    """On every core at once. If this fails, each later check compiles what it needs."""
    binaries = Compiler(card.arch).compile_all(wanted)
    spilled = sorted(
        {entry for binary in binaries for entry, use in usage(binary).items() if use.spill_bytes}
    )
    require(not spilled, f"registers spill in {', '.join(spilled)}")
    return f"{len(binaries)} kernels for sm_{card.arch}, with no spills"


def model_errors(device: KernelDevice, config: ModelConfig, format: WeightFormat) -> Errors:
    """A layer and the LM head, with each plan that the launcher would pick."""
    vocab_size = SMALL_VOCAB if format != DENSE or device.capacity.experts else config.vocab_size
    config = replace(
        in_format(config, format), dtype=device.dtype.name, vocab_size=vocab_size, tied_embeddings=True
    )
    errors = Errors()
    device.matmuls.start(device.driver, [format])
    with device.scratch():
        uses = list(first_layer_uses(device, config, RandomWeights(config)).values())
        errors |= {name: compare() for name, compare in mixture_checks(device, uses, thorough=True)}
        for use in uses:
            if use.expert_parts:
                errors |= expert_errors(device, use)
            elif not device.capacity.experts:
                errors |= use_errors(device, use, token_counts(device, use))
    return errors


def split_attention(device: KernelDevice, bits: int, context: int, tokens: int = 1) -> Workload:
    """One request, whose context is split between thread blocks."""
    return workloads.attention(device, bits, 1, context - tokens, context, copies=lambda _: 1)


def repeat(build: Build, prepare: Prepare, repeats: int) -> str:
    """Two inputs alternate. With one, a block that read too early would find the last run's equal sums."""
    device, rng = build.device, np.random.default_rng(0)
    with device.scratch():
        work = prepare(device)
        inputs = [random_values(rng, work.input.shape, work.input.dtype) for _ in range(2)]

        def run(turn: int) -> bytes:
            device.write(work.input, inputs[turn % 2])
            device.driver.fill(work.output.address, 0, work.output.nbytes)
            work.launches[0]()
            return device.read(work.output).tobytes()

        first = [run(0), run(1)]
        changed = sum(run(turn) != first[turn % 2] for turn in range(repeats))
    device.tuning.use({})
    require(first[0] != first[1], "two different inputs gave the same output")
    require(not changed, f"{changed} of {repeats} repeats gave other bits than the first run")
    return f"{repeats} repeats gave the same bits"
