"""The `cpu` device in NumPy. Work runs as it is enqueued, and overflow flows on to the logits as on a GPU.

BLAS chooses its order of sums by the shapes that it is given, so under --batch-invariant it gets single rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..attention import ORDINARY, AttentionOptions
from ..batch import ANY_LENGTH, MAX_DECODE_GROUP, AttentionWork, Batch, ShapeWork
from ..delta_net import DeltaNetWeights
from ..device import Capacity, Epilogue, Norm, Normed, ReadExpert, SharedExpert, TablePart
from ..driver import Graph
from ..formats.base import Weight
from ..kv_cache import LayerCache
from ..lora import Lora, Segments
from ..mixture import mix_unfused
from ..norm import Sandwich
from ..routing import ExpertRouting, Router
from ..tables import Tables
from . import attention, delta_net, experts, latent, matmul, sampling, speculation
from .attention_decode import DecodeAttention
from .lora import add_lora
from .matmul import FloatMatrix, Floats

if TYPE_CHECKING:
    from .vision import CpuVision

Array = NDArray[Any]
_Device = TypeVar("_Device", bound="CpuDevice")
_Arguments = ParamSpec("_Arguments")


def operation(
    method: Callable[Concatenate[_Device, _Arguments], None],
) -> Callable[Concatenate[_Device, _Arguments], None]:
    """The method goes through `enqueue`, so a device that records its work can inherit it."""
    quiet = np.errstate(all="ignore")(method)

    @wraps(method)
    def enqueued(device: _Device, /, *arguments: _Arguments.args, **named: _Arguments.kwargs) -> None:
        device.enqueue(partial(quiet, device, *arguments, **named))

    return enqueued


@dataclass(frozen=True, slots=True)
class HostGraph:
    replay: Callable[[], None]


def _enter_drafts(batch: Batch, tables: Tables) -> None:
    for row, draft in enumerate(batch.drafts[: batch.counts[0]["drafts"]].tolist()):
        if draft >= 0:
            tables.tokens[batch.rows[row].item()] = draft


def attention_work(capacity: Capacity) -> AttentionWork:
    recurrent_tokens = ANY_LENGTH if capacity.delta_value_heads else 0
    shapes = tuple(
        ShapeWork(each.group, 1, decodes=each.group <= MAX_DECODE_GROUP) for each in capacity.attention
    )
    return AttentionWork(shapes, recurrent_tokens=recurrent_tokens)


class CpuDevice:
    description = "cpu (NumPy)"
    pads_steps, is_reference, workaround = False, True, ""
    dtype: np.dtype[Any] = np.dtype(np.float32)
    kv_dtype = dtype

    def __init__(self, capacity: Capacity) -> None:
        self.attention_work = attention_work(capacity)
        self.capacity = capacity
        self._decoding = [DecodeAttention(shape) for shape in capacity.attention]
        self.used_bytes = 0

    @cached_property
    def vision(self) -> CpuVision:
        from .vision import CpuVision

        return CpuVision()

    def fingerprint(self) -> object:
        return self.description, self.kv_dtype

    def set_overlap(self, wanted: bool) -> bool:
        return False

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        array = np.empty(shape, dtype)
        self.used_bytes += array.nbytes
        return array

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        array = self.empty(shape, dtype)
        array.fill(0)
        return array

    @contextmanager
    def scratch(self) -> Iterator[None]:
        before = self.used_bytes
        yield
        self.used_bytes = before

    def write(self, array: Array, values: Array) -> None:
        array[...] = values

    def start_read(self, array: Array) -> Callable[[], Array]:
        values = array.copy()
        return lambda: values

    def read(self, array: Array) -> Array:
        return array.copy()

    @operation
    def copy(self, source: Floats, out: Floats) -> None:
        out[...] = source

    def enqueue(self, work: Callable[[], None]) -> None:
        work()

    def capture(self, enqueue: Callable[[], None]) -> Graph:
        return HostGraph(enqueue)

    def load_matrix(
        self, parts: Sequence[Weight], *, gated: bool = False, on_host: bool = False, of_encoder: bool = False
    ) -> FloatMatrix:
        matrix = matmul.load_matrix(parts, by_rows=self.capacity.batch_invariant and not of_encoder)
        self.used_bytes += matrix.values.nbytes
        return matrix

    def load_experts(self, count: int, read: ReadExpert) -> tuple[FloatMatrix, FloatMatrix]:
        gate_ups, downs = [], []
        for gate, up, down in map(read, range(count)):
            gate_ups.append(self.load_matrix([gate, up], gated=True))
            downs.append(self.load_matrix([down]))
        return replace(gate_ups[0], experts=gate_ups), replace(downs[0], experts=downs)

    @operation
    def gather(
        self,
        batch: Batch,
        tables: Tables,
        embedding: FloatMatrix,
        out: Floats,
        part: TablePart | None = None,
        *,
        scale: float = 1.0,
    ) -> None:
        counts = batch.counts[0]
        rows, writes = batch.rows[: counts["rows"]], batch.page_writes[: counts["page_writes"]]
        tables.pages.put(writes["index"], writes["page"])
        _enter_drafts(batch, tables)
        tokens = part.tokens[: len(rows)] if part else tables.tokens[rows["slot"], rows["position"]]
        if part is None and tokens.max(initial=0) < embedding.outputs:
            out[: len(rows)] = scale * embedding.rows(tokens)
            return
        part = part or TablePart(tokens, 0, range(embedding.outputs))  # a draft model may have fewer tokens
        own = np.flatnonzero((tokens >= part.own.start) & (tokens < part.own.stop))
        out[: len(rows)] = 0
        out[own] = scale * embedding.rows(tokens[own] - part.first)

    @operation
    def row_tokens(self, batch: Batch, tables: Tables, out: Array) -> None:
        _enter_drafts(batch, tables)
        rows = batch.rows[: batch.counts[0]["rows"]]
        out[: len(rows)] = tables.tokens[rows["slot"], rows["position"]]

    @operation
    def join_logits(self, parts: Floats, width: int, vocab: int, out: Floats) -> None:
        for rank, part in reversed(list(enumerate(np.split(parts, len(parts) // len(out))))):
            first = min(rank * width, vocab - width)
            out[:, first : first + width] = part[:, :width]

    @operation
    def convert(self, source: Array, out: Array) -> None:
        out[...] = source

    @operation
    def matmul(self, x: Floats | Normed, matrix: FloatMatrix, out: Floats, epilogue: Epilogue) -> None:
        matmul.matmul(x, matrix, out, epilogue)

    @operation
    def add_lora(
        self,
        x: Floats | Normed,
        lora: Lora,
        segments: Segments,
        sums: Floats,
        out: Floats,
        epilogue: Epilogue,
    ) -> None:
        add_lora(x, lora, segments, sums, out, epilogue, self.capacity.batch_invariant)

    mix_experts = mix_unfused

    @operation
    def route(self, logits: Floats, counts: Array | None, routes: ExpertRouting, router: Router) -> None:
        rows = len(logits) if counts is None else counts[0]["rows"]
        experts.route(logits[:rows], routes, router)

    @operation
    def matmul_experts(
        self, x: Floats | Normed, stack: FloatMatrix, routes: ExpertRouting, out: Floats, epilogue: Epilogue
    ) -> None:
        experts.matmul_experts(x, stack, routes, out, epilogue)

    @operation
    def combine(
        self,
        outputs: Floats,
        routes: ExpertRouting,
        out: Floats,
        epilogue: Epilogue,
        shared: SharedExpert | None = None,
    ) -> None:
        experts.combine(outputs, routes, out, epilogue, shared)

    @operation
    def add_norm(
        self, partial: Floats, bias: Floats | None, residual: Floats, norm: Norm, out: Floats
    ) -> None:
        matmul.add_norm(partial, bias, residual, norm, out)

    @operation
    def sandwich_norm(
        self,
        partial: Floats,
        bias: Floats | None,
        sandwich: Sandwich,
        residual: Floats,
        norm: Norm | None,
        out: Floats | None,
    ) -> None:
        matmul.sandwich_norm(partial, bias, sandwich, residual, norm, out)

    @operation
    def softcap(self, logits: Floats, cap: float) -> None:
        logits[:] = cap * np.tanh(logits / cap) + logits * 0

    @operation
    def pool(self, x: Normed, ranges: Array, out: Floats) -> None:
        for sums, (start, stop) in zip(out, ranges, strict=True):
            matmul.rms_norm(x.residual[start:stop], x.norm).sum(axis=0, out=sums)

    @operation
    def reorder(self, x: Floats | Normed, order: Array, out: Floats) -> None:
        out[:] = (matmul.rms_norm(x.residual, x.norm) if isinstance(x, Normed) else x)[:, order]

    @operation
    def join(self, parts: Sequence[Floats], out: Floats, epilogue: Epilogue, first_up: int = 0) -> None:
        if epilogue.gated:
            matmul.gated_unit(epilogue, parts[0], parts[1][:, first_up : first_up + out.shape[1]], out)
        else:
            np.concatenate(parts, axis=1, out=out)

    @operation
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
        shape, sinks = self.capacity.attention[options.shape], options.sinks
        rows = batch.rows[: batch.counts[0]["rows"]]
        qkv, gates = attention.whole_heads(shape, qkv, norm)
        qkv = attention.scale_queries(shape, qkv, rows["position"], options)
        usual = sinks is None and qkv.shape[1] > out.shape[1]
        if self.capacity.batch_invariant:
            for own in (slice(row, row + 1) for row in range(len(rows))):
                attention.attend(rows[own], tables, qkv[own], rope, cache, out[own], sinks)
        elif not (usual and self._decoding[options.shape].attend(rows, tables, qkv, rope, cache, out)):
            attention.attend(rows, tables, qkv, rope, cache, out, sinks)
        if gates.size:
            out[: len(rows)] /= 1 + np.exp(-gates[: len(rows)])

    @operation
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
        rows = batch.rows[: batch.counts[0]["rows"]]
        scale = (
            self.capacity.attention[options.shape].head_size ** -0.5
            if options.scale is None
            else options.scale
        )
        for own in self._runs(len(rows)):
            given = (absorbed[own], q[own], kv[own], rope, cache, out[own])
            latent.attend_latent(rows[own], tables, *given, norm, scale, adjacent)

    @operation
    def matmul_heads(self, x: Floats, weights: Floats, out: Floats) -> None:
        for own in self._runs(len(x)):
            latent.matmul_heads(x[own], weights, out[own])

    def _runs(self, rows: int) -> list[slice]:
        """The rows that BLAS may take together."""
        return (
            [slice(row, row + 1) for row in range(rows)] if self.capacity.batch_invariant else [slice(rows)]
        )

    @operation
    def delta_net(
        self, batch: Batch, qkvz: Floats, ab: Floats, weights: DeltaNetWeights, pool: Array, out: Floats
    ) -> None:
        delta_net.delta_net(batch, qkvz, ab, weights, pool, out)

    @operation
    def sample(
        self, batch: Batch, tables: Tables, logits: Floats, samples: Array, *, known: int, plain: bool
    ) -> None:
        sampling.sample(batch, tables, logits[:, : self.capacity.vocab_size], samples, known)

    @operation
    def accept(self, batch: Batch, read: Array, samples: Array, rejected: Array) -> None:
        speculation.accept(batch, read, samples, rejected)

    @operation
    def rewind(self, batch: Batch, rejected: Array, *, padded: bool) -> None:
        speculation.rewind(batch, rejected, padded)

    @operation
    def hidden_states(
        self,
        batch: Batch,
        tables: Tables,
        values: Array,
        pool: Array,
        *,
        storing: bool,
        sampled: bool = False,
    ) -> None:
        speculation.hidden_states(batch, tables, values, pool, storing, sampled)
