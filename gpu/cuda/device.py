"""The `cuda` and `emulator` devices: the same launchers, over either driver."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..batch import AttentionWork, Batch
from ..device import Capacity, Epilogue, Norm, Normed, ReadExpert, TablePart
from ..driver import Driver, Graph
from ..formats.base import Weight, WeightFormat
from ..kv_cache import PLAIN, LayerCache
from ..routing import ExpertRouting
from ..sampling import SAMPLE
from ..tables import Tables
from . import heads, ranks, tiling
from .arena import Allocator
from .array import DeviceArray, expect
from .attention import Attention, attention_build
from .compiler import Source
from .experts import COMBINE, ROUTE, Router, combine
from .kernel import Kernels, source_of
from .matmul import Matmuls
from .memory import Memory
from .records import PackedMatrix, Repacker, repack_source
from .sampling import SAMPLING_SOURCES, Sampler

if TYPE_CHECKING:
    from .vision import KernelVision

Array = DeviceArray


def sources(
    dtype: np.dtype[Any],
    formats: Iterable[WeightFormat],
    head_size: int,
    shared_bytes: int,
    kv_bits: Iterable[int] = (PLAIN,),
) -> list[Source]:
    """Every kernel that one rank may need. Sizes are arguments and not macros, so this set is small."""
    found = []
    for bits in kv_bits:
        attention = attention_build(dtype, head_size, bits, shared_bytes)
        found += [attention.prefill, attention.decode, attention.append]
    for format in formats:
        found += [variant.source(dtype) for variant in tiling.variants(format, shared_bytes)]
        found.append(repack_source(dtype, format))
        found += [source_of(format.input_kernel, dtype)] if format.input_kernel else []
    found += [source_of("attention/prepare_heads", dtype), source_of("common/reorder", dtype), ROUTE, COMBINE]
    return [*found, source_of("common/gather", dtype), source_of("common/add_norm", dtype), *SAMPLING_SOURCES]


class KernelDevice:
    def __init__(
        self, driver: Driver, dtype: DTypeLike, capacity: Capacity, allocator: Allocator | None = None
    ) -> None:
        self.driver, self.capacity = driver, capacity
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.kv_dtype, self.pads_steps = self.dtype, True
        self.description = driver.card.name
        self.kernels = Kernels(driver)
        self.memory = Memory(driver, capacity.samples * SAMPLE.itemsize, allocator)
        self.matmuls = Matmuls(self.kernels, self.memory, driver.card, self.dtype, capacity)
        self.attention = Attention(self.kernels, self.memory, driver.card, self.dtype, capacity)
        self._sampler = Sampler(self.kernels, self.memory, capacity)
        self._router = Router(self.kernels, self.memory, capacity) if capacity.experts else None
        self.repacker = Repacker(self.kernels, self.memory, self.dtype)

    def load_kernels(self, formats: Iterable[WeightFormat], kv_bits: Iterable[int] = (PLAIN,)) -> None:
        """Compile and load at once what would otherwise be loaded at its first use."""
        formats = list(formats)
        self.matmuls.start(self.driver, formats)
        self.kernels.load(
            sources(self.dtype, formats, self.capacity.head_size, self.driver.card.shared_bytes, kv_bits)
        )

    @property
    def attention_work(self) -> AttentionWork:
        return self.attention.work

    @cached_property
    def vision(self) -> KernelVision:
        from .vision import KernelVision

        return KernelVision(self.kernels, self.driver.card, self.dtype)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self.memory.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        return self.memory.zeros(shape, dtype)

    def scratch(self) -> AbstractContextManager[None]:
        return self.memory.scratch()

    def write(self, array: Array, values: NDArray[Any]) -> None:
        self.memory.write(array, values)

    def start_read(self, array: Array) -> Callable[[], NDArray[Any]]:
        return self.memory.start_read(array)

    def read(self, array: Array) -> NDArray[Any]:
        return self.memory.read(array)

    def copy(self, source: Array, out: Array) -> None:
        self.vision.take_rows(source, None, out)

    def capture(self, enqueue: Callable[[], None]) -> Graph:
        return self.driver.capture(enqueue)

    def load_matrix(
        self, parts: Sequence[Weight], *, gated: bool = False, on_host: bool = False, of_encoder: bool = False
    ) -> PackedMatrix:
        matrix = self.repacker.allocate(parts, on_host=on_host, of_encoder=of_encoder)
        self.repacker.fill(matrix, parts, gated)
        return matrix

    def load_experts(self, count: int, read: ReadExpert) -> tuple[PackedMatrix, PackedMatrix]:
        gate_ups, downs = self.repacker.allocate_stacks(count, *read(0))
        for index in range(count):
            gate, up, down = read(index)
            self.repacker.fill(gate_ups.expert(index), [gate, up], gated=True)
            self.repacker.fill(downs.expert(index), [down], gated=False)
        return gate_ups, downs

    def gather(
        self,
        batch: Batch[Array],
        tables: Tables[Array],
        embedding: PackedMatrix,
        residual: Array,
        part: TablePart[Array] | None = None,
    ) -> None:
        expect(residual, (len(batch.rows), embedding.inputs), np.float32)
        own = part.own if part else range(embedding.outputs)
        self.kernels[source_of("common/gather", self.dtype)].launch(
            (len(residual),),
            counts=batch.counts,
            rows=batch.rows,
            page_writes=batch.page_writes,
            drafts=batch.drafts,
            tokens=tables.tokens,
            session_len=tables.tokens.shape[1],
            given=part.tokens if part else None,
            embedding=embedding.records,
            first=part.first if part else 0,
            own_start=own.start,
            own_stop=own.stop,
            hidden=embedding.inputs,
            pages=tables.pages,
            residual=residual,
        )

    def row_tokens(self, batch: Batch[Array], tables: Tables[Array], out: Array) -> None:
        ranks.row_tokens(self.kernels, batch, tables, out)

    def join_logits(self, parts: Array, width: int, vocab: int, out: Array) -> None:
        ranks.join_logits(self.kernels, parts, width, vocab, out)

    def convert(self, source: Array, out: Array) -> None:
        ranks.convert(self.kernels, source, out)

    def matmul(self, x: Array | Normed[Array], matrix: PackedMatrix, out: Array, epilogue: Epilogue) -> None:
        self.matmuls.matmul(x, matrix, out, epilogue)

    def route(
        self, logits: Array, counts: Array | None, routes: ExpertRouting[Array], *, normalise: bool
    ) -> None:
        assert self._router, "the capacity has no experts"
        self._router.route(logits, counts, routes, normalise)

    def matmul_experts(
        self,
        x: Array | Normed[Array],
        stack: PackedMatrix,
        routes: ExpertRouting[Array],
        out: Array,
        epilogue: Epilogue,
    ) -> None:
        self.matmuls.matmul(x, stack, out, epilogue, routes)

    def combine(self, outputs: Array, routes: ExpertRouting[Array], out: Array, epilogue: Epilogue) -> None:
        combine(self.kernels, outputs, routes, out, epilogue)

    def add_norm(
        self, partial: Array, bias: Array | None, residual: Array, norm: Norm[Array], out: Array
    ) -> None:
        self.matmuls.add_norm(partial, bias, residual, norm, out)

    def reorder(self, x: Array | Normed[Array], order: Array, out: Array) -> None:
        heads.reorder(self.kernels, x, order, out)

    def prepare_heads(self, qkv: Array, norm: Norm[Array] | None, out: Array) -> None:
        heads.prepare_heads(self.kernels, self.capacity, qkv, norm, out)

    def attend(
        self,
        batch: Batch[Array],
        tables: Tables[Array],
        qkv: Array,
        rope: Array,
        cache: LayerCache[Array],
        out: Array,
    ) -> None:
        self.attention.attend(batch, tables, qkv, rope, cache, out)

    def sample(
        self,
        batch: Batch[Array],
        tables: Tables[Array],
        logits: Array,
        samples: Array,
        *,
        known: int,
        plain: bool,
    ) -> None:
        self._sampler.sample(batch, tables, logits, samples, known, plain)
