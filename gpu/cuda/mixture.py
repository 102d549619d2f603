"""The launcher for a mixture of experts in a small step, where two fused kernels stand for four launches."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..device import Capacity, Epilogue, Mixture, Normed
from ..driver import BFLOAT16_ARCH, OVERLAP_ARCH, Card
from ..formats.base import STRIP, WeightFormat
from ..routing import ExpertRouting
from .array import Array, expect
from .compiler import Source
from .experts import router_arguments, shared_arguments
from .inputs import ActivationQuantizer, Input, input_arguments
from .kernel import Kernels, source_of
from .memory import Memory
from .records import MatrixShape, PackedMatrix
from .tuning import Tuning
from .variants import EPILOGUES, GEMV_WARPS, share_of_sm

GATE_UP, DOWN = "moe/moe_gate_up", "moe/moe_down"
FUSED_ROWS = 8  # past this, many rows share each expert, and the grouped GEMM reads it once for them all


def mixture_sources(dtype: np.dtype[Any], format: WeightFormat) -> list[Source]:
    return [source_of(name, dtype, **format.macros) for name in (GATE_UP, DOWN)]


@dataclass(frozen=True, slots=True)
class MixtureProblem:
    rows: int
    experts: int
    top_k: int
    gate_up: MatrixShape
    down: MatrixShape

    @staticmethod
    def of(gate_up: PackedMatrix, down: PackedMatrix, routes: ExpertRouting) -> MixtureProblem:
        rows, top_k = routes.assignments.shape
        return MixtureProblem(rows, routes.experts, top_k, gate_up.shape, down.shape)

    def __str__(self) -> str:
        formats = " and ".join(dict.fromkeys(str(each.format) for each in (self.gate_up, self.down)))
        sizes = f"{self.down.outputs} x {self.down.inputs}"
        return f"{self.rows} x top {self.top_k} of {self.experts} experts of {sizes}, {formats}"


class GemvLaunch(NamedTuple):
    blocks: int
    shared_bytes: int
    stages: int


@dataclass(frozen=True, slots=True)
class Fused:
    gate_up: GemvLaunch
    down: GemvLaunch

    def __str__(self) -> str:
        return "fused"


UNFUSED = "unfused"


def fused_plan(problem: MixtureProblem, card: Card) -> Fused | None:
    """If the kernels can take the problem."""
    if problem.rows > FUSED_ROWS or problem.top_k > GEMV_WARPS:
        return None
    gate_up = _gemv_launch(problem.gate_up, problem.rows * problem.top_k, 1, card)
    down = _gemv_launch(problem.down, problem.rows, problem.top_k, card)
    return Fused(gate_up, down) if gate_up and down else None


def candidates(problem: MixtureProblem, card: Card) -> list[Fused | str]:
    """The fused kernels read an expert once for each row that selects it.

    With assignments for half of the experts, a fifth of those reads are repeats, if the choice is uniform.
    """
    if not (fused := fused_plan(problem, card)):
        return [UNFUSED]
    few_repeats = problem.rows == 1 or 2 * problem.rows * problem.top_k <= problem.experts
    return [fused, UNFUSED] if few_repeats else [UNFUSED, fused]


def _gemv_launch(shape: MatrixShape, matmuls: int, teams: int, card: Card) -> GemvLaunch | None:
    """A block for each SM, with the deepest rings that leave half of it to the next kernel, if any do."""
    blocks = min(matmuls * shape.strips, card.sms * -(-matmuls // card.sms))
    strips = -(-shape.strips // (blocks // matmuls))
    rest = teams * shape.records * shape.format.input_bytes + (teams * strips + GEMV_WARPS) * STRIP * 4
    depths = (4, 3, 2) if card.arch >= BFLOAT16_ARCH else (2,)  # older cards copy through registers
    launches = [GemvLaunch(blocks, GEMV_WARPS * n * shape.format.record_bytes + rest, n) for n in depths]
    rooms = [share_of_sm(card.shared_bytes, 2)] * (card.arch >= OVERLAP_ARCH) + [card.shared_bytes]
    return next((each for room in rooms for each in launches if each.shared_bytes <= room), None)


class FusedMixture:
    def __init__(
        self,
        kernels: Kernels,
        memory: Memory,
        card: Card,
        dtype: np.dtype[Any],
        capacity: Capacity,
        tuning: Tuning,
    ) -> None:
        self._kernels, self._card, self._dtype, self._tuning = kernels, card, dtype, tuning
        self._may_fuse = not capacity.batch_invariant  # the fused sums have an order of their own
        if capacity.experts and capacity.quantized_inputs:
            small = replace(capacity, rows=FUSED_ROWS, samples=0)
            self._quantizer = ActivationQuantizer(kernels, memory, dtype, small)

    def fusable(self, problem: MixtureProblem) -> Fused | None:
        return fused_plan(problem, self._card) if self._may_fuse else None

    def plan(self, problem: MixtureProblem) -> Fused | None:
        """If the fused kernels serve it."""
        if not self.fusable(problem):
            return None
        chosen = self._tuning.choose(problem, lambda each: candidates(each, self._card))
        return chosen if isinstance(chosen, Fused) else None

    def forbid(self) -> str:
        """Stop fusing, and name what serves in its place."""
        self._may_fuse = False
        self._tuning.forget()
        return "the unfused kernels"

    def mix(
        self,
        plan: Fused,
        x: Normed,
        gate_up: PackedMatrix,
        down: PackedMatrix,
        mixture: Mixture,
        out: Array,
        epilogue: Epilogue,
    ) -> None:
        routes = mixture.routes
        (rows, top_k), experts = routes.assignments.shape, routes.experts
        expect(x.residual, (rows, gate_up.inputs), np.float32)
        expect(mixture.gated, (rows * top_k, gate_up.outputs // 2), self._dtype)
        expect(mixture.gated, (rows * top_k, down.inputs), self._dtype)
        expect(out, (rows, down.outputs), np.float32)
        routing = {
            "counts": mixture.counts,
            "assignments": routes.assignments,
            "experts": experts,
            "top_k": top_k,
        }

        given, token_scales = self._input(x, gate_up, rows)
        own = input_arguments(given) | router_arguments(mixture.logits, routes, mixture.router)
        own["epilogue"] = EPILOGUES[mixture.activation]
        del own["row_indices"]
        self._launch(
            GATE_UP, plan.gate_up, gate_up, given, token_scales, **routing, **own, gated=mixture.gated
        )

        given, token_scales = self._input(mixture.gated, down, rows * top_k)
        own = {"x": given, "rows": rows, "add": epilogue is Epilogue.RESIDUAL}
        own |= shared_arguments(mixture.shared, routes, out)
        self._launch(DOWN, plan.down, down, given, token_scales, **routing, **own, out=out)

    def _input(self, x: Input, stack: PackedMatrix, rows: int) -> tuple[Input, Array | None]:
        """As the stack's format takes it, with the scale of each row if that is quantized."""
        kernel = stack.format.input_kernel
        return self._quantizer.quantize(kernel, x, rows) if kernel else (x, None)

    def _launch(
        self,
        name: str,
        launch: GemvLaunch,
        stack: PackedMatrix,
        x: Input,
        scales: Array | None,
        /,
        **own: Any,
    ) -> None:
        self._kernels[source_of(name, self._dtype, **stack.format.macros)].launch(
            (launch.blocks,),
            launch.shared_bytes,
            **own,
            weights=stack.records,
            inputs=x.shape[1] if isinstance(x, Array) else stack.inputs,
            outputs=stack.outputs,
            stages=launch.stages,
            scales=stack.scales,
            bias=stack.bias,
            token_scales=scales,
        )
