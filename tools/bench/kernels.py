"""`nybble bench kernels`: each operation of a step on its own, at a model's shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import msgspec

from ... import NybbleError
from ...gpu.cpu.device import CpuDevice
from ...gpu.cuda.device import KernelDevice
from ...gpu.cuda.records import shape_of
from ...gpu.device import Capacity, Device, Epilogue, MatmulUse
from ...gpu.driver import Driver
from ...gpu.kv_cache import PLAIN
from ...gpu.sampling import Sampling
from ...models.config import ModelConfig
from ...models.decoder import Decoder
from ...models.weights import ModelWeights
from ...server.engine.messages import DtypeName
from ...server.engine.startup import GPU_SLOTS, activation_type
from . import workloads
from .report import Report, figure, warning_for
from .timing import cold_copies, measure_bandwidth, seconds_each
from .workloads import Workload

MATMULS = ("qkv", "o", "gate_up", "down", "head")  # in the order of `Decoder.matmul_uses`
KV_FORMATS = {PLAIN: "", 8: " int8", 4: " int4"}
SAMPLINGS = {"sample greedy": Sampling(temperature=0), "sample top-p": Sampling(top_p=0.9)}

# A name, a number of tokens, and how to set the work up.
Case = tuple[str, int, Callable[[], Workload]]


class KernelRow(msgspec.Struct):
    kernel: str
    tokens: int
    bytes: int
    flops: int
    microseconds: float
    gb_per_s: float
    tflops: float
    bandwidth_share: float

    def cells(self) -> dict[str, str]:
        return {
            "kernel": self.kernel,
            "tokens": str(self.tokens),
            "microseconds": figure(self.microseconds),
            "GB/s": figure(self.gb_per_s),
            "TFLOPS": figure(self.tflops) if self.flops else "-",
            "of bandwidth": f"{self.bandwidth_share:.0%}",
        }


def bench_kernels(
    driver: Driver | None,
    config: ModelConfig,
    weights: ModelWeights,
    dtype: DtypeName,
    tokens: Sequence[int],
    context: int,
    only: str = "",
) -> Report:
    bandwidth = measure_bandwidth(driver)
    capacity = capacity_for(config, max(tokens))
    device: Device = CpuDevice(capacity)
    if driver:
        device = KernelDevice(driver, activation_type(dtype, config, weights), capacity)
        device.load_kernels({0, config.group_size or 0}, KV_FORMATS)

    def measure(name: str, count: int, prepare: Callable[[], Workload]) -> KernelRow:
        with device.scratch():
            work = prepare()
            seconds = seconds_each(driver, work.launches)
        speed, rate = work.nbytes / seconds, work.flops / seconds
        return KernelRow(
            name, count, work.nbytes, work.flops, seconds * 1e6, speed / 1e9, rate / 1e12, speed / bandwidth
        )

    copies, rows = partial(cold_copies, driver), list[KernelRow]()
    with device.scratch():
        wanted = [name for name in MATMULS if only in name]
        uses = matmul_uses(device, config, weights, capacity) if wanted else {}
        for name in wanted:
            with device.scratch():
                rows += [measure(*case) for case in _matmul_cases(device, name, uses[name], tokens, copies)]
    rows += [
        measure(*case) for case in _other_cases(device, capacity, tokens, context, copies) if only in case[0]
    ]
    if not rows:
        raise NybbleError(f"no kernel has {only!r} in its name: try attention, sample or gate_up")
    return Report(device.description, device.dtype.name, warning_for(driver), context, bandwidth / 1e9, rows)


def capacity_for(config: ModelConfig, rows: int) -> Capacity:
    slots = min(rows, GPU_SLOTS)
    return Capacity(
        rows, slots, slots, config.hidden, config.heads, config.kv_heads, config.head_size, config.vocab_size
    )


def matmul_uses(
    device: Device, config: ModelConfig, weights: ModelWeights, capacity: Capacity
) -> dict[str, MatmulUse]:
    """Load the first layer and the head."""
    decoder = Decoder(device, replace(config, layers=1), weights, capacity)
    return dict(zip(MATMULS, decoder.matmul_uses(weights), strict=True))


def _matmul_cases(
    device: Device, name: str, use: MatmulUse, tokens: Sequence[int], copies: Callable[[int], int]
) -> Iterator[Case]:
    shape, gated = shape_of(use.parts), Epilogue.SWIGLU in use.epilogues
    nbytes = device.matrix_bytes(shape.outputs, shape.inputs, shape.group)
    matrices = [use.matrix, *(device.load_matrix(use.parts, gated=gated) for _ in range(copies(nbytes) - 1))]
    for count in tokens:
        if count <= use.most_rows:
            yield name, count, partial(workloads.matmul, device, use, matrices, nbytes, count)


def _other_cases(
    device: Device, capacity: Capacity, tokens: Sequence[int], context: int, copies: Callable[[int], int]
) -> Iterator[Case]:
    """Decoding and sampling take a token from each of many requests, and prefill takes the last of one."""
    batches = [count for count in tokens if count <= capacity.slots]
    attention = partial(workloads.attention, device, capacity, copies=copies)
    for count in tokens:
        yield "add_norm", count, partial(workloads.add_norm, device, capacity.hidden, count)
    for bits, suffix in KV_FORMATS.items():
        for count in batches:
            yield f"attention decode{suffix}", count, partial(attention, bits, count, context - 1, context)
        for count in (count for count in tokens if count > 1):
            start, stop = max(context - count, 0), max(context, count)
            yield f"attention prefill{suffix}", count, partial(attention, bits, 1, start, stop)
    for name, sampling in SAMPLINGS.items():
        for count in batches:
            yield name, count, partial(workloads.sample, device, capacity.vocab_size, sampling, count)
