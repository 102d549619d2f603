"""What a decode step is made of, from its trace: the least that it must do, and its operations one by one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from ...gpu.cpu.matmul import FloatMatrix
from ...gpu.device import Matrix
from ...gpu.spans import PAGE_TOKENS
from ...gpu.trace import TracedCall
from ...models.decoder import Decoder
from ...models.matmul_uses import HEAD
from ...server.engine.runner import Runner


def min_work(decoder: Decoder, kv_bits: Sequence[int], batch: int, context: float) -> tuple[int, int]:
    """The bytes that a decode step must read, and its operations.

    Of the embedding it reads next to nothing. Of the experts, it may be that all its tokens choose the same.
    """
    repeats = {"matmul": 1, "matmul_experts": decoder.capacity.top_k}
    matrices = [given[1] for name, given, _ in decoder.trace(1) for _ in range(repeats.get(name, 0))]
    nbytes: float = sum(map(matrix_bytes, matrices))
    products: float = batch * sum(matrix.outputs * matrix.inputs for matrix in matrices)
    for block, bits in zip(decoder.config.attention_blocks, kv_bits, strict=True):
        seen = batch * min(context, block.window or context)
        nbytes += seen * block.page_bytes(bits, decoder.device.kv_dtype) / PAGE_TOKENS
        products += 2 * seen * len(block.heads) * block.head_size
    return round(nbytes), round(2 * products)


def matrix_bytes(matrix: Matrix) -> int:
    """Of one matrix, or of one expert of a stack."""
    return int(matrix.values.nbytes if isinstance(matrix, FloatMatrix) else matrix.shape.nbytes)


def record_step(runner: Runner, step: Callable[[], object]) -> dict[str, list[Callable[[], None]]]:
    """Each kernel's calls, in every layer. They can be made again until the next step overwrites the batch.

    The step must not be a replay of graphs, which would call nothing.
    """
    decoder, calls = runner.decoder, defaultdict(list)
    names = {id(matrix): name for block in decoder.blocks for name, matrix in block.matrices.items()}

    def record(call: TracedCall) -> None:
        is_matmul = call.operation.startswith("matmul")
        calls[names.get(id(call.arguments[1]), HEAD) if is_matmul else call.operation].append(call.enqueue)
        call.enqueue()

    runner.decoder = decoder.traced(record)
    try:
        step()
    finally:
        runner.decoder = decoder
    return calls
