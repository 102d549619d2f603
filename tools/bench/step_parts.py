"""What a decode step is made of: the least that it must do, and its operations, to be timed apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...gpu.cpu.matmul import FloatMatrix
from ...gpu.device import Matrix
from ...gpu.spans import PAGE_TOKENS
from ...models.decoder import Decoder

Call = partial[None]

OPERATIONS = [
    "gather",
    "matmul",
    "reorder",
    "prepare_heads",
    "attend",
    "add_norm",
    "route",
    "matmul_experts",
    "combine",
    "sample",
]
MATRICES = ("qkv", "o", "router", "gate_up", "down")  # of a layer


def min_work(decoder: Decoder, kv_bits: Sequence[int], batch: int, context: float) -> tuple[int, int]:
    """The bytes that a decode step must read, and its operations.

    Of the embedding it reads next to nothing. Of the experts, it may be that all its tokens choose the same.
    """
    config = decoder.config
    matrices = [decoder.loaded.head]
    for layer in decoder.loaded.layers:
        assignments = config.experts.top_k if config.experts and layer.router else 1
        matrices += [
            layer.qkv,
            layer.o,
            *filter(None, [layer.router]),
            *[layer.gate_up, layer.down] * assignments,
        ]
    seen = [batch * min(context, window or context) for window in config.windows]
    kv_bytes = sum(tokens * decoder.page_bytes([bits]) for tokens, bits in zip(seen, kv_bits, strict=True))
    weights = sum(matrix.outputs * matrix.inputs for matrix in matrices)
    return (
        sum(map(matrix_bytes, matrices)) + round(kv_bytes / PAGE_TOKENS),
        2 * batch * weights + round(4 * sum(seen) * config.heads * config.head_size),
    )


def matrix_bytes(matrix: Matrix) -> int:
    """Of one matrix, or of one expert of a stack."""
    return int(matrix.values.nbytes if isinstance(matrix, FloatMatrix) else matrix.shape.nbytes)


def record_step(decoder: Decoder, step: Callable[[], object]) -> dict[str, list[Call]]:
    """Each kernel's calls, in every layer. They can be made again until the next step overwrites the batch.

    The step must not be a replay of graphs, which would call nothing.
    """
    device, calls = decoder.device, dict[str, list[Call]]()
    names = {id(getattr(layer, name)): name for layer in decoder.loaded.layers for name in MATRICES}

    def record(name: str, operation: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        name = names.get(id(arguments[1]), "head") if name.startswith("matmul") else name
        calls.setdefault(name, []).append(partial(operation, *arguments, **keywords))
        calls[name][-1]()

    for name in OPERATIONS:
        setattr(device, name, partial(record, name, getattr(device, name)))
    try:
        step()
    finally:
        for name in OPERATIONS:
            delattr(device, name)
    return calls
