"""The `cuda` and `emulator` devices: the same launchers, over either driver."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from ..attention import AttentionShape
from ..batch import AttentionWork, Batch
from ..device import Capacity, Epilogue, Matrix, Mixture, Normed, ReadExpert, TablePart
from ..driver import Driver, Graph
from ..formats.base import Weight, WeightFormat
from ..kv_cache import PLAIN
from ..mixture import mix_unfused
from ..sampling import SAMPLE
from ..tables import Tables
from . import ranks, speculation
from .arena import Allocator
from .array import Array, expect
from .attention import PagedAttention, launcher_type
from .compiler import Source
from .delta_net import DeltaNetLauncher
from .experts import COMBINE, ROUTE, RouteLauncher, combine
from .inputs import reorder
from .join import join
from .kernel import Kernels, source_of
from .lora import LoraLauncher
from .matmul import Matmuls
from .matmul_heads import matmul_heads, matmul_heads_source
from .memory import Memory
from .mixture import FusedMixture, MixtureProblem, mixture_sources
from .pool import pool
from .records import PackedMatrix, Repacker, gather_source, repack_source
from .sampling import SAMPLING_SOURCES, Sampler
from .sandwich import SOFTCAP, sandwich_norm, sandwich_source, softcap
from .tuning import Tuning
from .variants import variants

if TYPE_CHECKING:
    from .vision import KernelVision


def sources(
    dtype: np.dtype[Any],
    formats: Iterable[WeightFormat],
    attention: int | Sequence[AttentionShape],
    shared_bytes: int,
    kv_bits: Iterable[int] = (PLAIN,),
    experts: bool = True,
    sandwiched: bool = True,
) -> list[Source]:
    """Every kernel that one rank may need. Sizes are arguments and not macros, so this set is small.

    `attention` is the model's shapes, or just a head's size.
    """
    shapes = [AttentionShape(1, 1, attention)] if isinstance(attention, int) else attention
    found = []
    for bits, shape in product(kv_bits, shapes):
        found += launcher_type(shape).sources(dtype, shape, bits, shared_bytes)
    found = list(dict.fromkeys(found))
    found += [matmul_heads_source(dtype)] if any(shape.latent for shape in shapes) else []
    for format in formats:
        found += [variant.source(dtype) for variant in variants(format, shared_bytes)]
        found += mixture_sources(dtype, format) if experts else []
        found += [repack_source(dtype, format), gather_source(dtype, format)]
        found += [source_of(format.input_kernel, dtype)] if format.input_kernel else []
    found += [source_of("common/reorder", dtype), ROUTE, COMBINE]
    found += [source_of(f"common/{name}", dtype) for name in ("add_norm", "join")]
    found += [sandwich_source(dtype), SOFTCAP] if sandwiched else []
    return [*found, *SAMPLING_SOURCES]


class KernelDevice:
    """Implements `Device`. Most operations are those of its launchers."""

    pads_steps, is_reference = True, False
    workaround = "Please report this with the output of `nybble gpu-check`; --device cpu avoids the kernels."

    def __init__(
        self,
        driver: Driver,
        dtype: DTypeLike,
        capacity: Capacity,
        allocator: Allocator | None = None,
        memory: Memory | None = None,
    ) -> None:
        self.driver, self.capacity, self.description = driver, capacity, driver.card.name
        self.dtype = self.kv_dtype = np.dtype(dtype)
        self.kernels = kernels = Kernels(driver)
        pooled_bytes = 4 * capacity.slots * capacity.hidden if capacity.pools else 0
        self.memory = memory = memory or Memory(
            driver, max(capacity.samples * SAMPLE.itemsize, pooled_bytes), allocator
        )
        self.tuning = Tuning()
        self.new_matmuls(capacity)
        self.attention = PagedAttention(kernels, memory, driver.card, self.dtype, capacity, self.tuning)
        self.repacker = Repacker(kernels, memory, self.dtype)

        self.empty, self.zeros, self.scratch = memory.empty, memory.zeros, memory.scratch
        self.write, self.read, self.start_read = memory.write, memory.read, memory.start_read
        self.reorder, self.join = partial(reorder, kernels), partial(join, kernels)
        self.sandwich_norm = partial(sandwich_norm, kernels, self.dtype)
        self.softcap = partial(softcap, kernels)
        self.attend, self.attend_latent = self.attention.attend, self.attention.attend_latent
        self.matmul_heads = partial(matmul_heads, kernels)
        self.sample = Sampler(kernels, memory, capacity).sample
        if capacity.delta_value_heads:
            self.delta_net = DeltaNetLauncher(kernels, memory, driver.card, self.dtype, capacity).run
        if capacity.lora:
            self.add_lora = LoraLauncher(kernels, memory, driver.card, self.dtype, capacity).add_lora
        if capacity.experts:
            self.route = RouteLauncher(kernels, memory, capacity).route
        self.fused_mixture = FusedMixture(kernels, memory, driver.card, self.dtype, capacity, self.tuning)
        self.combine, self.pool = partial(combine, kernels), partial(pool, kernels)
        self.row_tokens = partial(ranks.row_tokens, kernels)
        self.join_logits = partial(ranks.join_logits, kernels)
        self.convert = partial(ranks.convert, kernels)
        self.accept, self.rewind = partial(speculation.accept, kernels), partial(speculation.rewind, kernels)
        self.hidden_states = partial(speculation.hidden_states, kernels)

    def new_matmuls(self, capacity: Capacity) -> None:
        self.tuning.forget()
        self.matmuls = own = Matmuls(
            self.kernels, self.memory, self.driver.card, self.dtype, capacity, self.tuning
        )
        self.matmul, self.matmul_experts, self.add_norm = own.matmul, own.matmul_experts, own.add_norm

    @property
    def attention_work(self) -> AttentionWork:
        return self.attention.work

    @cached_property
    def vision(self) -> KernelVision:
        from .vision import KernelVision

        return KernelVision(self.kernels, self.driver.card, self.dtype)

    def fingerprint(self) -> object:
        return self.kernels.digests(), self.matmuls.cublas_version, self.tuning.winners, self.driver.card

    def set_overlap(self, wanted: bool) -> bool:
        self.kernels.overlap = wanted and self.driver.card.overlaps
        return self.kernels.overlap

    def mix_experts(
        self, x: Normed, gate_up: Matrix, down: Matrix, mixture: Mixture, out: Array, epilogue: Epilogue
    ) -> None:
        if plan := self.fused_mixture.plan(MixtureProblem.of(gate_up, down, mixture.routes)):
            self.fused_mixture.mix(plan, x, gate_up, down, mixture, out, epilogue)
        else:
            mix_unfused(self, x, gate_up, down, mixture, out, epilogue)

    def copy(self, source: Array, out: Array) -> None:
        self.vision.take_rows(source, None, out)

    def capture(self, enqueue: Callable[[], None]) -> Graph:
        return self.driver.capture(enqueue)

    def load_matrix(
        self, parts: Sequence[Weight], *, gated: bool = False, on_host: bool = False, of_encoder: bool = False
    ) -> PackedMatrix:
        matrix = self.repacker.allocate(parts, on_host=on_host, of_encoder=of_encoder)
        return self.repacker.fill(matrix, parts, gated)

    def load_experts(self, count: int, read: ReadExpert) -> tuple[PackedMatrix, PackedMatrix]:
        gate_ups, downs = self.repacker.allocate_stacks(count, read)
        for index in range(count):
            gate, up, down = read(index)
            self.repacker.fill(gate_ups.expert(index), [gate, up], gated=True)
            self.repacker.fill(downs.expert(index), [down], gated=False)
        return gate_ups, downs

    def gather(
        self,
        batch: Batch,
        tables: Tables,
        embedding: PackedMatrix,
        out: Array,
        part: TablePart | None = None,
        *,
        scale: float = 1.0,
    ) -> None:
        expect(out, (len(batch.rows), embedding.inputs), np.float32)
        own = part.own if part else range(embedding.outputs)
        self.kernels[gather_source(self.dtype, embedding.format)].launch(
            (len(out),),
            counts=batch.counts,
            rows=batch.rows,
            page_writes=batch.page_writes,
            drafts=batch.drafts,
            tokens=tables.tokens,
            session_len=tables.tokens.shape[1],
            given=part.tokens if part else None,
            embedding=embedding.records,
            scales=embedding.scales,
            first=part.first if part else 0,
            own_start=own.start,
            own_stop=own.stop,
            hidden=embedding.inputs,
            factor=scale,
            pages=tables.pages,
            residual=out,
        )
