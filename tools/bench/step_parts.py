"""What a decode step is made of, from its trace: the least that it must do, and its operations one by one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from ...gpu.cpu.matmul import FloatMatrix
from ...gpu.cuda.device import KernelDevice
from ...gpu.cuda.mixture import MixtureProblem
from ...gpu.device import Device, Matrix
from ...gpu.mixture import unfused
from ...gpu.spans import PAGE_TOKENS
from ...gpu.trace import TracedCall
from ...models.decoder import Decoder
from ...models.matmul_uses import HEAD
from ...server.engine.runner import Runner
from .workloads import STATE_PRODUCTS


def min_work(decoder: Decoder, kv_bits: Sequence[int], batch: int, context: float) -> tuple[int, int]:
    """The bytes that a decode step must read, with the states that it writes, and its operations.

    Of the embedding it reads next to nothing. Of the experts, it may be that all its tokens choose the same.
    """
    calls = decoder.trace(1)
    matrices = [given[1] for name, given, _ in calls if name == "matmul"]
    matrices += [
        given[1] for name, given, _ in calls if name == "matmul_experts" for _ in range(len(given[3]))
    ]
    nbytes: float = sum(map(matrix_bytes, matrices))
    products: float = batch * sum(matrix.outputs * matrix.inputs for matrix in matrices)
    for weights in (given[1] for name, given, _ in decoder.trace(1) if name == "matmul_heads"):
        nbytes, products = nbytes + weights.nbytes, products + batch * math.prod(weights.shape)
    for block, bits in zip(decoder.config.attention_blocks, kv_bits, strict=True):
        seen = batch * min(context, block.window or context)
        nbytes += seen * block.page_bytes(bits, decoder.device.kv_dtype) / PAGE_TOKENS
        products += seen * len(block.heads) * (block.head_size + (block.shape.latent or block.head_size))
    nbytes += 2 * batch * decoder.state_bytes
    products += (
        batch * STATE_PRODUCTS * sum(len(block.value_heads) for block in decoder.config.delta_net_blocks)
    )
    return round(nbytes), round(2 * products)


def matrix_bytes(matrix: Matrix) -> int:
    """Of one matrix, or of one expert of a stack."""
    return int(matrix.values.nbytes if isinstance(matrix, FloatMatrix) else matrix.shape.nbytes)


def record_step(runner: Runner, step: Callable[[], object]) -> dict[str, list[Callable[[], None]]]:
    """Each kernel's calls, in every layer. They can be made again until the next step overwrites the batch.

    The step must not be a replay of graphs, which would call nothing.
    """
    decoder, calls = runner.decoder, defaultdict[str, list[Callable[[], None]]](list)
    names = {id(matrix): name for block in decoder.blocks for name, matrix in block.matrices.items()}

    def record(call: TracedCall) -> None:
        for part in [call] if _is_fused(decoder.device, call) else unfused(decoder.device, [call]):
            is_matmul = part.operation in ("matmul", "matmul_experts")
            name = names.get(id(part.arguments[1]), HEAD) if is_matmul else part.operation
            calls[name].append(part.enqueue)
        call.enqueue()

    runner.decoder = decoder.traced(record)
    try:
        step()
    finally:
        runner.decoder = decoder
    return calls


def _is_fused(device: Device, call: TracedCall) -> bool:
    if call.operation != "mix_experts" or not isinstance(device, KernelDevice):
        return False
    _, gate_up, down, mixture, *_ = call.arguments
    return bool(device.fused_mixture.plan(MixtureProblem.of(gate_up, down, mixture.routes)))
