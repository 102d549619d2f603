"""The launcher for LoRA's segmented matmul, which is Punica's SGMV: see cuda_src/lora/."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..device import Capacity, Epilogue, Normed
from ..driver import Card
from ..lora import COLUMN_STEP, MAX_PARTS, RANK_STEP, SEGMENT_ROWS, Lora, Segments, max_segments, padded
from .array import Array, expect
from .compiler import Source
from .inputs import Input, input_arguments
from .kernel import FLOAT4, Kernels, source_of
from .memory import Memory
from .variants import EPILOGUES

GROUP_RANKS = 48  # that a block of the shrink takes
SHRUNK_QUADS = SEGMENT_ROWS * GROUP_RANKS // 4  # that it leaves
CHUNK_BYTES = SEGMENT_ROWS * (2 * RANK_STEP + 4)  # of the expand's shared memory
BLOCK_COLUMNS = 256  # that a block of the expand takes at a time
SHRINK_BLOCKS, EXPAND_BLOCKS = 3, 2  # that share an SM
DECODE_ROWS = 64  # up to here the shrink has a block on each SM, where it fits beside the matmul's
LONG_RUN = 1024  # columns, over which a block of a long step's expand spreads its start
FIXED_BLOCKS = (
    16  # that shrink a segment under --batch-invariant, so that its adapter alone decides the splits
)


def lora_sources(dtype: np.dtype[Any]) -> list[Source]:
    return [source_of(f"lora/lora_{name}", dtype) for name in ("shrink", "expand")]


class LoraLauncher:
    def __init__(
        self, kernels: Kernels, memory: Memory, card: Card, dtype: np.dtype[Any], capacity: Capacity
    ) -> None:
        assert capacity.lora
        self._kernels, self._sms, self._dtype = kernels, card.sms, dtype
        self._invariant = capacity.batch_invariant
        self._shrink, self._expand = lora_sources(dtype)
        segments = max_segments(capacity.rows, capacity.lora.slots)
        blocks = self._shrink_blocks(capacity.rows, segments, MAX_PARTS * capacity.lora.rank)
        self._shrunk = memory.empty((blocks, SHRUNK_QUADS), FLOAT4)

    def _shrink_blocks(self, rows: int, segments: int, ranks: int) -> int:
        """Enough for every segment's groups of ranks, and to fill the card by splitting the inputs."""
        if self._invariant:
            return segments * FIXED_BLOCKS
        wave = self._sms * (1 if rows <= DECODE_ROWS else SHRINK_BLOCKS)
        return max(segments * -(-ranks // GROUP_RANKS), wave)

    def _expand_blocks(self, rows: int, segments: int, columns: int) -> int:
        """A wave if there is the work for it, and more for a long step."""
        wave = min(EXPAND_BLOCKS * self._sms, segments * -(-columns // BLOCK_COLUMNS))
        return max(wave, segments, rows // SEGMENT_ROWS * (columns // LONG_RUN))

    def add_lora(
        self, x: Input, lora: Lora, segments: Segments, sums: Array, out: Array, epilogue: Epilogue
    ) -> None:
        (slots, parts, rank, _), (rows, outputs) = lora.a.shape, sums.shape
        source = x.residual if isinstance(x, Normed) else x
        inputs, width, count = source.shape[1], sum(lora.widths), len(segments.table)
        expect(source, (rows, inputs), np.float32 if isinstance(x, Normed) else self._dtype)
        expect(lora.a, (slots, len(lora.widths), rank, padded(inputs, COLUMN_STEP)), self._dtype)
        expect(lora.b, (slots, rank, lora.columns[-1]), self._dtype)
        expect(sums, (rows, width + width % 2), np.float32)
        kind = self._dtype if epilogue.gives_activations else np.float32
        expect(out, (rows, outputs // 2 if epilogue.gated else outputs), kind)
        blocks, arguments = self._shrink_blocks(rows, count, parts * rank), input_arguments(x)
        uneven = epilogue.gated and lora.widths != (width // 2,) * 2
        if (
            arguments.pop("row_indices")
            or inputs % 8
            or uneven
            or parts > MAX_PARTS
            or blocks > len(self._shrunk)
        ):
            raise ValueError(f"add_lora cannot take {source.shape} by parts of {lora.widths} at rank {rank}")

        common: dict[str, Any] = {
            "inputs": inputs,
            "b": lora.b,
            "factors": lora.factors,
            "parts": parts,
            "max_rank": rank,
            **{f"width{part}": lora.widths[part] if part < parts else 0 for part in range(MAX_PARTS)},
            "segments": segments.table,
            "order": segments.order,
            "max_blocks": FIXED_BLOCKS if self._invariant else blocks,
            "shrunk": self._shrunk,
        }
        self._kernels[self._shrink].launch((blocks,), **arguments, a=lora.a, **common)
        self._kernels[self._expand].launch(
            (self._expand_blocks(rows, count, lora.columns[-1]),),
            parts * rank // RANK_STEP * CHUNK_BYTES,
            shrink_blocks=blocks,
            sums=sums,
            outputs=outputs,
            epilogue=EPILOGUES[epilogue],
            out=out,
            **common,
        )
