"""From a trace of the forward pass to the matmuls that the self-check and the benchmarks must run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from ..gpu.device import MatmulUse, Normed, Routing
from ..gpu.formats.base import Weight
from .decoder import Decoder
from .weights import ModelWeights

HEAD = "head"


def matmul_uses(decoder: Decoder, weights: ModelWeights) -> list[MatmulUse]:
    """One for each projection of each shape, in the order run. A router is in its experts' `routing`."""
    loaded, capacity, abridged = decoder.loaded, decoder.capacity, decoder.abridged()
    origins = {
        id(matrix): (name, layer, index)
        for layer, blocks in enumerate(loaded.layers)
        for index, block in enumerate(blocks)
        for name, matrix in block.matrices.items()
    }
    read_layer = cache(partial(weights.layer, shard=loaded.shard))

    def parts(name: str, layer: int, index: int, expert: int | None = None) -> Sequence[Weight]:
        if name == HEAD:
            return [weights.head(loaded.shard) or weights.embedding(loaded.shard)]
        return read_layer(layer)[index].parts(name, expert)

    uses: dict[object, MatmulUse] = {}
    routers, last_plain = set[object](), None
    for operation, arguments, _ in (*abridged.trace(1), *abridged.trace(capacity.rows)):
        if operation not in ("matmul", "matmul_experts"):
            continue
        (x, matrix, *_, epilogue), routed = arguments, operation == "matmul_experts"
        name, layer, index = origins.get(id(matrix), (HEAD, 0, 0))
        key, read = (name, matrix.shape, matrix.bias is None, routed), partial(parts, name, layer, index)
        if key not in uses:
            rows = capacity.samples if name == HEAD else capacity.rows
            routing = Routing(uses[last_plain], read) if routed else None
            uses[key] = MatmulUse(matrix, read(0 if routed else None), (), rows, routing=routing, name=name)
        epilogues = tuple(dict.fromkeys((*uses[key].epilogues, epilogue)))
        uses[key] = replace(uses[key], epilogues=epilogues, normed=uses[key].normed or isinstance(x, Normed))
        if routed:
            routers.add(last_plain)
        else:
            last_plain = key
    return [use for key, use in uses.items() if key not in routers]
