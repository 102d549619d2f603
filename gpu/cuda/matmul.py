"""Launchers for the matmuls and the norm. They check, pick and enqueue, and never allocate or wait."""

from __future__ import annotations

import functools
import logging
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from ..device import Capacity, Epilogue, Norm, Normed
from ..driver import Card, DeviceError, Driver
from ..formats import WEIGHT_FORMATS
from ..formats.base import WeightFormat
from ..routing import ExpertRouting
from . import invariant, tiling, untimed
from .array import Array, expect
from .inputs import ActivationQuantizer, Input, input_arguments
from .kernel import Kernels, source_of
from .memory import Memory
from .records import MatrixShape, PackedMatrix
from .slabs import SlabMatmul, cublas_variants, library_sources, may_use_cublas
from .tiling import MatmulPlan, MatmulProblem
from .tuning import Tuning
from .variants import EPILOGUES, CublasGemm, Gemm, Gemv, Variant, WgmmaGemm, variants, wgmma_variants

log = logging.getLogger(__name__)


class Matmuls:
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
        self._invariant = capacity.batch_invariant
        self.allowed: dict[WeightFormat, list[Variant]] = {
            format: [*variants(format, card.shared_bytes)] for format in WEIGHT_FORMATS
        }
        # These are never a default, so the tuner vouches for them and not the self-check.
        has_wgmma = card.has_wgmma and not self._invariant
        self._wgmma = {format: wgmma_variants(format) if has_wgmma else [] for format in WEIGHT_FORMATS}
        every = [each for format in WEIGHT_FORMATS for each in (*self.allowed[format], *self._wgmma[format])]
        self._sources = {each: each.source(dtype) for each in every}
        self._norm_source = source_of("common/add_norm", dtype)
        rows = max(capacity.rows, capacity.samples)
        self._normed = memory.empty((rows * capacity.top_k, capacity.hidden), dtype)
        self._quantizer = (
            ActivationQuantizer(kernels, memory, dtype, capacity) if capacity.quantized_inputs else None
        )
        # Room for a wave of Stream-K blocks, each with two parts: see cuda_src/gemm/stream_k.cuh.
        tiles = [each for each in every if isinstance(each, Gemm)]
        sm_bytes = max(2 * tile.blocks * tile.sum_bytes for tile in tiles)
        sm_counters = max(tile.blocks for tile in tiles)
        self._launch_tokens = invariant.launch_tokens(rows)
        if self._invariant:
            sm_bytes, sm_counters = map(max, (sm_bytes, sm_counters), invariant.room(self._launch_tokens))
        self._partials = memory.empty((card.sms, sm_bytes // 4), np.float32)
        self._counters = memory.zeros((card.sms * sm_counters,), np.uint32)
        wants_slabs = capacity.rows >= tiling.CROSSOVER and may_use_cublas(capacity)
        self._slabs = SlabMatmul(kernels, memory, card, dtype, capacity) if wants_slabs else None

    def start(self, driver: Driver, formats: Collection[WeightFormat]) -> None:
        """Load cuBLAS, on a real card that has it."""
        self._tuning.forget()
        stream = getattr(driver, "stream_handle", None)
        if not (self._slabs and stream):
            return
        try:
            if not self._slabs.library:
                self._slabs.start(stream)
        except DeviceError as error:
            log.warning("WARNING: %s. Long prompts use our own kernels, which are slower.", error)
            return
        self._kernels.load(library_sources(self._dtype, formats))
        for variant in cublas_variants(formats):
            if variant not in self.allowed[variant.format]:
                self.allowed[variant.format].append(variant)

    @property
    def cublas_version(self) -> int | None:
        return self._slabs.library.version if self._slabs and self._slabs.library else None

    def candidates(self, problem: MatmulProblem) -> list[MatmulPlan]:
        """Of the allowed variants, the default first."""
        return self._plans_of(problem, *self.allowed[problem.shape.format])

    def _plans_of(self, problem: MatmulProblem, *allowed: Variant) -> list[MatmulPlan]:
        find = invariant.candidates if self._invariant else tiling.candidates
        return find(problem, self._card, allowed)

    def plan(
        self, tokens: int, shape: MatrixShape, normed: bool = False, expert_tiles: int = 0
    ) -> MatmulPlan:
        problem = MatmulProblem.of(tokens, shape, normed, expert_tiles)
        return self._tuning.choose(problem, self._with_wgmma, self._carried_over)

    def _with_wgmma(self, problem: MatmulProblem) -> list[MatmulPlan]:
        hoppers = tiling.wgmma_candidates(problem, self._card, self._wgmma[problem.shape.format])
        default, *others = self.candidates(problem)
        return [default, *hoppers, *others]  # the likeliest to win are timed first

    def _carried_over(self, problem: MatmulProblem) -> MatmulPlan | None:
        listed = functools.partial(self._tuning.listed, find=self._with_wgmma)
        return untimed.carried_over(problem, self._tuning.winners, listed, self._plans_of)

    def forbid(self, variant: Variant) -> bool:
        """Stop using a variant. False if that leaves no GEMM, and so nothing that takes every shape."""
        allowed = self.allowed[variant.format]
        if isinstance(variant, WgmmaGemm):
            self._wgmma[variant.format].remove(variant)
        else:
            allowed.remove(variant)
        self._tuning.forget()
        return any(isinstance(other, Gemm) for other in allowed)

    def matmul_experts(
        self, x: Input, stack: PackedMatrix, routes: ExpertRouting, out: Array, epilogue: Epilogue
    ) -> None:
        x = replace(x, row_indices=routes.sources) if isinstance(x, Normed) else x
        self._expect(x, stack, out, epilogue)
        self._launch(x, stack, out, epilogue, routes)

    def matmul(self, x: Input, matrix: PackedMatrix, out: Array, epilogue: Epilogue) -> None:
        self._expect(x, matrix, out, epilogue)
        if not self._needs_several_launches(len(out), matrix):
            self._launch(x, matrix, out, epilogue, None)
            return
        x = self._norm_now(x, len(out)) if isinstance(x, Normed) else x
        for first in range(0, len(out), self._launch_tokens):
            rows = slice(first, first + self._launch_tokens)
            self._launch(x[rows], matrix, out[rows], epilogue, None)

    def _needs_several_launches(self, tokens: int, matrix: PackedMatrix) -> bool:
        fixed = self._invariant and invariant.applies_to(matrix.shape)
        return fixed and tokens > self._launch_tokens and invariant.parts_of(matrix.shape, self._card) > 1

    def _launch(
        self, x: Input, matrix: PackedMatrix, out: Array, epilogue: Epilogue, routes: ExpertRouting | None
    ) -> None:
        tokens, expert_tiles = (routes.tile_tokens, len(routes.expert_tiles)) if routes else (len(out), 0)
        plan = self.plan(tokens, matrix.shape, isinstance(x, Normed), expert_tiles)
        bias, token_scales = None if epilogue is Epilogue.PARTIAL else matrix.bias, None
        if kernel := matrix.format.input_kernel:
            assert self._quantizer, "the capacity has no room for quantized inputs"
            x, token_scales = self._quantizer.quantize(kernel, x, len(out))

        arguments: dict[str, Any]
        if isinstance(plan.variant, Gemv):
            arguments = {**input_arguments(x), "stages": plan.stages}
        else:
            x = self._norm_now(x, len(out)) if isinstance(x, Normed) else x
            if self._slabs and isinstance(plan.variant, CublasGemm):
                self._slabs.matmul(x, matrix, bias, out, epilogue)
                return
            arguments = {"x": x, "whole": plan.whole, "partials": self._partials, "counters": self._counters}
        self._kernels[self._sources[plan.variant]].launch(
            (plan.blocks,),
            plan.shared_bytes,
            **arguments,
            weights=matrix.records,
            bias=bias,
            tokens=tokens,
            inputs=matrix.inputs if isinstance(x, Normed) else x.shape[1],
            outputs=matrix.outputs + matrix.outputs % 2,
            epilogue=EPILOGUES[epilogue],
            out=out,
            scales=matrix.scales,
            token_scales=token_scales,
            expert_tiles=routes.expert_tiles if routes else None,
        )

    def _expect(self, x: Input, matrix: PackedMatrix, out: Array, epilogue: Epilogue) -> None:
        tokens, outputs = len(out), matrix.outputs + matrix.outputs % 2
        is_half = epilogue.gives_activations
        width = outputs // 2 if epilogue.gated else outputs
        expect(out, (tokens, width), self._dtype if is_half else np.float32)
        if isinstance(x, Normed):
            rows = tokens if x.row_indices is None else len(x.residual)
            expect(x.residual, (rows, matrix.inputs), np.float32)
        else:
            expect(x, (tokens, matrix.inputs), self._dtype)

    def add_norm(self, partial: Array, bias: Array | None, residual: Array, norm: Norm, out: Array) -> None:
        expect(partial, out.shape, np.float32)
        expect(residual, out.shape, np.float32)
        self._launch_norm(Normed(residual, norm), partial, bias, out)

    def _norm_now(self, x: Normed, tokens: int) -> Array:
        width = x.residual.shape[1]  # at most the hidden size
        out = self._normed.view(self._dtype)[: tokens * width].reshape(tokens, width)
        self._launch_norm(x, None, None, out)
        return out

    def _launch_norm(self, x: Normed, partial: Array | None, bias: Array | None, out: Array) -> None:
        self._kernels[self._norm_source].launch(
            (len(out),),
            residual=x.residual,
            row_indices=x.row_indices,
            partial=partial,
            bias=bias,
            gain=x.norm.gain,
            epsilon=x.norm.epsilon,
            hidden=out.shape[1],
            out=out,
        )
