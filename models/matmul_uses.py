"""From a trace of the forward pass to the matmuls that the self-check and the benchmarks must run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from ..gpu.device import MatmulUse, Normed
from ..gpu.formats.base import Weight
from .decoder import Decoder
from .weights import ModelWeights

HEAD, PER_LAYER, DRAFT_INPUT = "head", "per_layer_projection", "draft_input"


def matmul_uses(decoder: Decoder, weights: ModelWeights) -> list[MatmulUse]:
    """One for each projection of each shape, in the order run.

    Every layer is traced, since a matmul's input and epilogue depend on the blocks on either side of it.
    """
    loaded, capacity = decoder.loaded, decoder.capacity
    origins = {
        id(matrix): (name, layer, index)
        for layer, blocks in enumerate(loaded.layers)
        for index, block in enumerate(blocks)
        for name, matrix in block.matrices.items()
    }
    if loaded.per_layer:
        origins[id(loaded.per_layer.projection)] = (PER_LAYER, 0, 0)
    if loaded.draft_input:
        origins |= {id(half): (DRAFT_INPUT, 0, index) for index, half in enumerate(loaded.draft_input.halves)}
    read_layer = cache(partial(weights.layer, shard=loaded.shard))

    def parts(name: str, layer: int, index: int, expert: int | None = None) -> Sequence[Weight]:
        if name == HEAD:
            return [weights.head(loaded.shard) or weights.embedding(loaded.shard)]
        if name == PER_LAYER and (own := weights.per_layer(loaded.shard)):
            return [own.projection]
        if name == DRAFT_INPUT and (fed := weights.draft_input()):
            return [fed.halves[index]]
        block = read_layer(layer)[index]
        return block.parts(f"shared_{name}") if expert == len(block.experts) else block.parts(name, expert)

    uses: dict[object, MatmulUse] = {}
    for operation, arguments, _ in (*decoder.trace(1), *decoder.trace(capacity.rows)):
        if operation not in ("matmul", "matmul_experts"):
            continue
        (x, matrix, *_, epilogue), routed = arguments, operation == "matmul_experts"
        name, layer, index = origins.get(id(matrix), (HEAD, 0, 0))
        lacks_shared = routed and arguments[2].experts < capacity.experts
        key = (name, matrix.shape, matrix.bias is None, routed, lacks_shared)
        read = partial(parts, name, layer, index)
        if key not in uses:
            rows = capacity.samples if name == HEAD else capacity.rows
            first, of_expert = (read(0), read) if routed else (read(), None)
            uses[key] = MatmulUse(
                matrix, first, (), rows, expert_parts=of_expert, name=name, lacks_shared=lacks_shared
            )
        epilogues = tuple(dict.fromkeys((*uses[key].epilogues, epilogue)))
        uses[key] = replace(uses[key], epilogues=epilogues, normed=uses[key].normed or isinstance(x, Normed))
    return list(uses.values())
