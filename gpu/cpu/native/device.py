"""The `cpu` device with vector kernels. An operation that has none is inherited, and runs in NumPy.

Activations are float32, as in the reference. Only 4-bit integers and W8A8 quantize a matmul's input.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import DTypeLike

from ...attention import ORDINARY, AttentionOptions
from ...batch import AttentionWork, Batch
from ...delta_net import DELTA_HEAD, DeltaNetWeights, pool_shape
from ...device import Capacity, Epilogue, Matrix, Norm, Normed, ReadExpert, SharedExpert
from ...driver import Graph
from ...formats.base import Weight, joined_bias
from ...kv_cache import PLAIN, LayerCache
from ...latent_cache import LATENT, TURNED
from ...lora import COLUMN_STEP, MAX_PARTS, Lora, Segments, padded
from ...norm import Sandwich
from ...routing import ExpertRouting, Router
from ...tables import Tables
from ..device import Array, CpuDevice, HostGraph
from ..device import attention_work as reference_work
from ..matmul import Floats
from .library import Field, KernelLibrary, RecordedCalls, Threads
from .matrix import HugePageArena, StripMatrix, shape_of

WORKSPACE_BYTES = 1 << 20  # for a matmul's prepared inputs, which should stay in the cache
# The numbering of core/matmul.h. The others store their sums, which is 0.
EPILOGUES = {Epilogue.RESIDUAL: 1, Epilogue.SWIGLU: 2, Epilogue.GEGLU: 3, Epilogue.CLAMPED_SWIGLU: 4}


def attention_work(capacity: Capacity) -> AttentionWork:
    """The kernel plans from the step's rows, so steps of one size share a graph whatever their spans."""
    return replace(reference_work(capacity), use_decode=False)


class NativeDevice(CpuDevice):
    """Every row's bits are independent of its batch, so --batch-invariant changes nothing here."""

    def __init__(
        self,
        library: KernelLibrary,
        threads: int,
        capacity: Capacity,
        kv_dtype: DTypeLike,
        first: NativeDevice | None = None,
    ) -> None:
        """It shares the threads of a `first` device, and records into the same graphs."""
        super().__init__(capacity)
        self.library, self._arena = library, HugePageArena()
        self._threads: Threads = first._threads if first else Threads(library, threads)
        if first:
            self.enqueue, self.capture = first.enqueue, first.capture  # type: ignore[method-assign]
        count = self._threads.count
        self.description = f"cpu ({library.isa} kernels, {count} thread{'s' * (count > 1)})"
        self.kv_dtype, self.is_reference = np.dtype(kv_dtype), False
        rebuild = f"deleting {library.path} has them built again"
        self.workaround = f"Please report this. --dtype float32 avoids the kernels, and {rebuild}."
        self.attention_work = attention_work(capacity)
        self._workspace = self.empty((WORKSPACE_BYTES,), np.uint8)
        self._next_row = self.empty((capacity.experts,), np.int32)
        self._recording: RecordedCalls | None = None

    def fingerprint(self) -> object:
        """The library's name does not tell which compiler made it."""
        return hashlib.sha256(self.library.path.read_bytes()).digest(), super().fingerprint()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """It begins at a cache line, so that no vector spans two."""
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        self.used_bytes += nbytes
        room = np.empty(nbytes + 64, np.uint8)
        return np.ndarray(shape, dtype, room, -room.ctypes.data % 64)

    def enqueue(self, work: bytes | Callable[[], None]) -> None:
        if self._recording:
            self._recording.add(work)
        elif isinstance(work, bytes):
            self._threads.run(work)
        else:
            work()

    def capture(self, enqueue: Callable[[], None]) -> Graph:
        """It is recorded at its first replay, so that every size of step can have a graph."""

        @cache
        def record() -> RecordedCalls:
            self._recording = program = RecordedCalls(self._threads)
            try:
                enqueue()
            finally:
                self._recording = None
            return program

        return HostGraph(lambda: record().replay())

    def load_matrix(
        self, parts: Sequence[Weight], *, gated: bool = False, on_host: bool = False, of_encoder: bool = False
    ) -> Matrix:
        matrix = self._allocate(parts, gated)
        self._fill(matrix, parts)
        return matrix

    def load_experts(self, count: int, read: ReadExpert) -> tuple[Matrix, Matrix]:
        gate, up, down = read(0)
        gate_ups, downs = self._allocate([gate, up], True, count), self._allocate([down], False, count)
        for index, (gate, up, down) in enumerate(map(read, range(count))):
            self._fill(gate_ups.expert(index), [gate, up])
            self._fill(downs.expert(index), [down])
        return gate_ups, downs

    def matmul(self, x: Floats | Normed, matrix: Matrix, out: Floats, epilogue: Epilogue) -> None:
        self._multiply(x, x.row_indices if isinstance(x, Normed) else None, matrix, None, out, epilogue)

    def matmul_experts(
        self, x: Floats | Normed, stack: Matrix, routes: ExpertRouting, out: Floats, epilogue: Epilogue
    ) -> None:
        self._multiply(x, routes.sources if isinstance(x, Normed) else None, stack, routes, out, epilogue)

    def add_lora(
        self,
        x: Floats | Normed,
        lora: Lora,
        segments: Segments,
        sums: Floats,
        out: Floats,
        epilogue: Epilogue,
    ) -> None:
        (values, norm), (_, parts, rank, inputs), outputs = _split(x), lora.a.shape, sum(lora.widths)
        takes = padded(values.shape[1], COLUMN_STEP) == inputs and sums.shape[1] >= outputs
        if not (takes and out.shape[1] >= (outputs // 2 if epilogue.gated else outputs)):
            raise ValueError(f"adapters of {lora.a.shape} cannot take {values.shape} to {out.shape}")
        weights = (lora.a, lora.b, 8 * lora.a.itemsize, lora.factors, parts, rank)
        given = (*weights, *lora.widths, *[0] * (MAX_PARTS - parts), segments.table, segments.order)
        rest = (sums, sums.shape[1], EPILOGUES.get(epilogue, 0), out, out.shape[1], self._workspace)
        self._call("AddLora", values.shape[1], values, *_fields(norm), *given, *rest, WORKSPACE_BYTES)

    def route(self, logits: Floats, counts: Array | None, routes: ExpertRouting, router: Router) -> None:
        rows, top_k = routes.assignments.shape
        sizes = (rows, routes.experts, top_k, router.normalise, routes.tile_tokens, logits.shape[1])
        rule = (router.shared, router.groups, router.top_groups, float(router.scale))
        arrays = (router.bias, router.expert_scales, logits, counts, *routes.arrays)
        self._call("Route", *sizes, *rule, *arrays, self._next_row)

    def combine(
        self,
        outputs: Floats,
        routes: ExpertRouting,
        out: Floats,
        epilogue: Epilogue,
        shared: SharedExpert | None = None,
    ) -> None:
        sizes = (*routes.assignments.shape, out.shape[1], epilogue is Epilogue.RESIDUAL)
        more = (shared.outputs, shared.logits, shared.logits.shape[1]) if shared else (None, None, 0)
        self._call("Combine", *sizes, outputs, routes.assignments, out, *more, routes.experts)

    def add_norm(
        self, partial: Floats, bias: Floats | None, residual: Floats, norm: Norm, out: Floats
    ) -> None:
        self._call("AddNorm", *partial.shape, partial, bias, residual, *_fields(norm), out)

    def sandwich_norm(
        self,
        partial: Floats,
        bias: Floats | None,
        sandwich: Sandwich,
        residual: Floats,
        norm: Norm | None,
        out: Floats | None,
    ) -> None:
        (first, second), epsilon = sandwich.branch_gains or (None, None), float(sandwich.norm.epsilon)
        update = (
            partial,
            bias,
            first,
            epsilon,
            second,
            epsilon,
            *_fields(sandwich.norm),
            float(sandwich.scale),
        )
        self._call("SandwichNorm", *residual.shape, *update, residual, *_fields(norm), out)

    def reorder(self, x: Floats | Normed, order: Array, out: Floats) -> None:
        values, norm = _split(x)
        self._call("Reorder", *values.shape, len(order), values, *_fields(norm), order, out)

    def attend(
        self,
        batch: Batch,
        tables: Tables,
        qkv: Floats,
        rope: Floats,
        cache: LayerCache,
        out: Floats,
        norm: Norm | None = None,
        options: AttentionOptions = ORDINARY,
    ) -> None:
        sizes, format, pool = self.capacity.attention[options.shape], cache.format, cache.pool
        if sizes.head_size not in (64, 80, 96, 128, 256, 512):
            raise ValueError(f"attention has no kernel for heads of {sizes.head_size}")
        heads = (sizes.heads, sizes.kv_heads, sizes.head_size, cache.window)
        step = (batch.counts, batch.rows, tables.pages, tables.pages.shape[1], qkv, rope, tables.rope_starts)
        bits = 8 * self.kv_dtype.itemsize if format.bits == PLAIN else format.bits
        packing = (format.scales, format.centres, None if format.centres is None else format.centres.shape[1])
        row = (*_fields(norm), len(norm.gain) if norm else 0, sizes.row_heads(qkv.shape[1]))
        scale = float(options.scale or sizes.head_size**-0.5)
        scoring = (scale, float(options.position_beta), options.position_span, options.sinks)
        self._call("Attend", *heads, *step, pool, pool.shape[2], bits, *packing, *row, *scoring, out)

    def attend_latent(
        self,
        batch: Batch,
        tables: Tables,
        absorbed: Floats,
        q: Floats,
        kv: Floats,
        rope: Floats,
        cache: LayerCache,
        out: Floats,
        norm: Norm,
        options: AttentionOptions,
        adjacent: bool = True,
    ) -> None:
        shape, format, plain_bits = (
            self.capacity.attention[options.shape],
            cache.format,
            8 * self.kv_dtype.itemsize,
        )
        if not absorbed.shape[1] == out.shape[1] == shape.heads * LATENT or kv.shape[1] < LATENT + TURNED:
            raise ValueError(f"latent attention for {shape} cannot take {absorbed.shape} and {kv.shape}")
        scale = shape.head_size**-0.5 if options.scale is None else float(options.scale)
        sizes = (shape.heads, q.shape[1] // shape.heads, kv.shape[1], adjacent, scale)
        step = (batch.counts, batch.rows, tables.pages, tables.pages.shape[1], absorbed, q, kv, rope)
        bits = plain_bits if format.bits == PLAIN else format.bits
        pool = (cache.pool, cache.pool.shape[2], plain_bits, bits, format.scales)
        self._call("AttendLatent", *sizes, *step, tables.rope_starts, *pool, *_fields(norm), out)

    def matmul_heads(self, x: Floats, weights: Array, out: Floats) -> None:
        (heads, outputs, inputs), width = weights.shape, x.shape[1] // len(weights)
        if inputs > width or inputs % 16 or outputs % 16 or out.shape != (len(x), heads * outputs):
            raise ValueError(f"{weights.shape} cannot take {x.shape} to {out.shape}")
        self._call(
            "MatmulHeads", len(x), heads, width, outputs, inputs, x, weights, 8 * weights.itemsize, out
        )

    def delta_net(
        self, batch: Batch, qkvz: Floats, ab: Floats, weights: DeltaNetWeights, pool: Array, out: Floats
    ) -> None:
        heads = (self.capacity.delta_key_heads, self.capacity.delta_value_heads)
        if (
            pool.shape != pool_shape(len(pool), heads[1], self.dtype)
            or qkvz.shape[1] != 2 * sum(heads) * DELTA_HEAD
        ):
            raise ValueError(
                f"a delta net with {heads} heads cannot take {qkvz.shape} and a pool of {pool.shape}"
            )
        step = (batch.counts["recurrent_items"], batch.recurrent_items, qkvz, ab)
        given = (weights.conv, weights.rates, weights.dt_bias, *_fields(weights.norm))
        self._call("DeltaNet", *heads, *step, *given, pool, out)

    def _allocate(self, parts: Sequence[Weight], gated: bool, experts: int = 1) -> StripMatrix:
        shape = shape_of(parts, gated)
        self.used_bytes += experts * shape.nbytes
        strips = self._arena.take(experts * shape.nbytes).reshape(experts, -1)
        bias = None if joined_bias(parts) is None else np.empty(experts * shape.outputs, np.float32)
        return StripMatrix(shape, self.library, self._threads, strips, bias)

    def _fill(self, matrix: StripMatrix, parts: Sequence[Weight]) -> None:
        if matrix.bias is not None:
            matrix.bias[:] = joined_bias(parts)
        for fields in matrix.pieces(parts):
            self._threads.run(self.library.encode("Repack", *fields))

    def _multiply(
        self,
        x: Floats | Normed,
        row_indices: Array | None,
        matrix: StripMatrix,
        routes: ExpertRouting | None,
        out: Floats,
        epilogue: Epilogue,
    ) -> None:
        values, norm = _split(x)
        rows, gated = len(values if row_indices is None else row_indices), epilogue.gated
        width = matrix.outputs // 2 if gated else matrix.outputs
        takes = values.dtype == np.float32 and values.shape[1] == matrix.inputs < WORKSPACE_BYTES // 8
        gives = out.dtype == np.float32 and len(out) >= rows and out.shape[1] >= width
        if not (takes and gives) or (gated and not matrix.shape.gated):
            raise ValueError(f"{matrix.shape} cannot take {values.shape} to {out.shape} by {epilogue}")
        bias = None if epilogue is Epilogue.PARTIAL else matrix.bias
        inputs = (rows, values, row_indices, *_fields(norm), routes.expert_tiles if routes else None)
        outputs = (bias, EPILOGUES.get(epilogue, 0), out, out.shape[1])
        self._call("Matmul", *matrix.fields(), *inputs, *outputs, self._workspace, WORKSPACE_BYTES)

    def _call(self, operation: str, *fields: Field) -> None:
        if not all(field.flags.c_contiguous for field in fields if isinstance(field, np.ndarray)):
            raise ValueError(f"{operation} takes only contiguous arrays")
        self.enqueue(self.library.encode(operation, *fields))


def _split(x: Floats | Normed) -> tuple[Floats, Norm | None]:
    return (x.residual, x.norm) if isinstance(x, Normed) else (x, None)


def _fields(norm: Norm | None) -> tuple[Field, float]:
    return (norm.gain, float(norm.epsilon)) if norm else (None, 0.0)
