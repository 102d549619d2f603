"""Launchers for the matmuls and the norm. They check, pick and enqueue, and never allocate or wait."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..device import Capacity, Epilogue, Norm, Normed
from ..driver import Card
from ..weights import GROUP_SIZES
from . import tiling
from .array import DeviceArray, expect
from .kernel import Kernels, source_of
from .memory import Memory
from .records import MatrixShape, PackedMatrix

# The kernels' numbering, from cuda_src/matmul.cuh.
EPILOGUES = {
    Epilogue.ACTIVATION: 0,
    Epilogue.SWIGLU: 1,
    Epilogue.FLOAT: 2,
    Epilogue.PARTIAL: 2,
    Epilogue.RESIDUAL: 3,
}


class Matmuls:
    def __init__(
        self, kernels: Kernels, memory: Memory, card: Card, dtype: np.dtype[Any], capacity: Capacity
    ) -> None:
        self._kernels, self._card, self._dtype = kernels, card, dtype
        self.allowed = {group: tiling.variants(group, card.shared_bytes) for group in (0, *GROUP_SIZES)}
        self._sources = {each: each.source(dtype) for group in self.allowed.values() for each in group}
        self._norm_source = source_of("add_norm", dtype)
        self._plans: dict[tuple[int, MatrixShape], tiling.Plan] = {}
        self._normed = memory.empty((max(capacity.rows, capacity.picks), capacity.hidden), dtype)
        split_blocks = tiling.SPLIT_BLOCKS * card.sms
        self._partials = memory.empty((split_blocks, tiling.MAX_JOINED_BYTES // 2 // 4), np.float32)
        self._counters = memory.zeros((split_blocks,), np.uint32)

    def plan(self, tokens: int, shape: MatrixShape) -> tiling.Plan:
        if (plan := self._plans.get((tokens, shape))) is None:
            plan = self._plans[tokens, shape] = tiling.choose(
                tokens, shape, self._card, self.allowed[shape.group]
            )
        return plan

    def forbid(self, variant: tiling.Variant) -> bool:
        """Stop using a variant. False if that leaves no tile, and so nothing that takes every shape."""
        allowed = self.allowed[variant.group]
        allowed.remove(variant)
        self._plans.clear()
        return any(isinstance(other, tiling.Tile) for other in allowed)

    def matmul(
        self, x: DeviceArray | Normed[DeviceArray], matrix: PackedMatrix, out: DeviceArray, epilogue: Epilogue
    ) -> None:
        tokens, outputs = len(out), matrix.outputs + matrix.outputs % 2
        is_half = epilogue in (Epilogue.ACTIVATION, Epilogue.SWIGLU)
        width = outputs // 2 if epilogue is Epilogue.SWIGLU else outputs
        expect(out, (tokens, width), self._dtype if is_half else np.float32)
        if isinstance(x, Normed):
            expect(x.residual, (tokens if x.picked is None else len(x.residual), matrix.inputs), np.float32)
        else:
            expect(x, (tokens, matrix.inputs), self._dtype)

        plan = self.plan(tokens, matrix.shape)
        arguments: dict[str, Any]
        if isinstance(plan.variant, tiling.Tile):
            x = self._norm_now(x, tokens) if isinstance(x, Normed) else x
            arguments = {"x": x, "partials": self._partials, "counters": self._counters}
        elif isinstance(x, Normed):
            norm = {"gain": x.norm.gain, "epsilon": x.norm.epsilon}
            arguments = {"x": None, "residual": x.residual, "picked": x.picked, **norm}
        else:
            arguments = {"x": x, "residual": None, "picked": None, "gain": None, "epsilon": 0.0}
        self._kernels[self._sources[plan.variant]].launch(
            plan.grid,
            plan.shared_bytes,
            **arguments,
            weights=matrix.records,
            bias=None if epilogue is Epilogue.PARTIAL else matrix.bias,
            tokens=tokens,
            inputs=matrix.inputs,
            outputs=outputs,
            epilogue=EPILOGUES[epilogue],
            out=out,
        )

    def add_norm(
        self,
        partial: DeviceArray,
        bias: DeviceArray | None,
        residual: DeviceArray,
        norm: Norm[DeviceArray],
        out: DeviceArray,
    ) -> None:
        expect(partial, out.shape, np.float32)
        expect(residual, out.shape, np.float32)
        self._launch_norm(Normed(residual, norm), partial, bias, out)

    def _norm_now(self, x: Normed[DeviceArray], tokens: int) -> DeviceArray:
        out = self._normed[:tokens]
        expect(out, (tokens, x.residual.shape[1]), self._dtype)
        self._launch_norm(x, None, None, out)
        return out

    def _launch_norm(
        self, x: Normed[DeviceArray], partial: DeviceArray | None, bias: DeviceArray | None, out: DeviceArray
    ) -> None:
        self._kernels[self._norm_source].launch(
            (len(out),),
            residual=x.residual,
            picked=x.picked,
            partial=partial,
            bias=bias,
            gain=x.norm.gain,
            epsilon=x.norm.epsilon,
            hidden=out.shape[1],
            out=out,
        )
