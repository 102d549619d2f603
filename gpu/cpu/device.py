"""The `cpu` device. Work runs as it is enqueued, and overflow flows on to the logits as it does on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..batch import AttentionWork, Batch
from ..device import Capacity, Epilogue, Norm, Normed, ReadExpert, TablePart
from ..kv_cache import LayerCache
from ..routes import Routes
from ..tables import Tables
from ..weights import Weight
from . import attention, experts, heads, matmul, sampling
from .attention_decode import DecodeAttention
from .matmul import FloatMatrix, Floats

if TYPE_CHECKING:
    from .vision import CpuVision

Array = NDArray[Any]


@dataclass(frozen=True, slots=True)
class _Rerun:
    replay: Callable[[], None]


def _enter_drafts(batch: Batch[Array], tables: Tables[Array]) -> None:
    for row, draft in enumerate(batch.drafts[: batch.counts[0]["drafts"]].tolist()):
        if draft >= 0:
            tables.tokens[batch.rows[row].item()] = draft


class CpuDevice:
    description = "cpu"
    dtype: np.dtype[Any] = np.dtype(np.float32)

    def __init__(self, capacity: Capacity) -> None:
        self.attention_work = AttentionWork(capacity.heads // capacity.kv_heads, wave=1)
        self._capacity = capacity
        self._decoding = DecodeAttention(capacity)
        self.used_bytes = 0

    @cached_property
    def vision(self) -> CpuVision:
        from .vision import CpuVision

        return CpuVision()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        array = np.empty(shape, dtype)
        self.used_bytes += array.nbytes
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

    def copy(self, source: Floats, out: Floats) -> None:
        out[...] = source

    def capture(self, enqueue: Callable[[], None]) -> _Rerun:
        return _Rerun(enqueue)

    def load_matrix(
        self, parts: Sequence[Weight], *, gated: bool = False, on_host: bool = False, of_encoder: bool = False
    ) -> FloatMatrix:
        matrix = matmul.load_matrix(parts)
        self.used_bytes += matrix.values.nbytes
        return matrix

    def load_experts(self, count: int, read: ReadExpert) -> tuple[FloatMatrix, FloatMatrix]:
        gate_ups, downs = [], []
        for gate, up, down in map(read, range(count)):
            gate_ups.append(self.load_matrix([gate, up], gated=True))
            downs.append(self.load_matrix([down]))
        return replace(gate_ups[0], experts=gate_ups), replace(downs[0], experts=downs)

    def gather(
        self,
        batch: Batch[Array],
        tables: Tables[Array],
        embedding: FloatMatrix,
        residual: Floats,
        part: TablePart[Array] | None = None,
    ) -> None:
        counts = batch.counts[0]
        rows, writes = batch.rows[: counts["rows"]], batch.page_writes[: counts["page_writes"]]
        tables.pages.put(writes["index"], writes["page"])
        _enter_drafts(batch, tables)
        if part is None:
            residual[: len(rows)] = embedding.values[tables.tokens[rows["slot"], rows["position"]]]
            return
        tokens = part.tokens[: len(rows)]
        own = np.flatnonzero((tokens >= part.own.start) & (tokens < part.own.stop))
        residual[: len(rows)] = 0
        residual[own] = embedding.values[tokens[own] - part.first]

    def row_tokens(self, batch: Batch[Array], tables: Tables[Array], out: Array) -> None:
        _enter_drafts(batch, tables)
        rows = batch.rows[: batch.counts[0]["rows"]]
        out[: len(rows)] = tables.tokens[rows["slot"], rows["position"]]

    def join_logits(self, parts: Floats, width: int, vocab: int, out: Floats) -> None:
        for rank, part in reversed(list(enumerate(np.split(parts, len(parts) // len(out))))):
            first = min(rank * width, vocab - width)
            out[:, first : first + width] = part[:, :width]

    def convert(self, source: Array, out: Array) -> None:
        with np.errstate(all="ignore"):
            out[...] = source

    def matmul(
        self, x: Floats | Normed[Floats], matrix: FloatMatrix, out: Floats, epilogue: Epilogue
    ) -> None:
        with np.errstate(all="ignore"):
            matmul.matmul(x, matrix, out, epilogue)

    def route(self, logits: Floats, counts: Array | None, routes: Routes[Array], *, normalise: bool) -> None:
        rows = len(logits) if counts is None else counts[0]["rows"]
        with np.errstate(all="ignore"):
            experts.route(logits[:rows, : routes.experts], routes, normalise)

    def matmul_experts(
        self,
        x: Floats | Normed[Array],
        stack: FloatMatrix,
        routes: Routes[Array],
        out: Floats,
        epilogue: Epilogue,
    ) -> None:
        with np.errstate(all="ignore"):
            experts.matmul_experts(x, stack, routes, out, epilogue)

    def combine(self, outputs: Floats, routes: Routes[Array], out: Floats, epilogue: Epilogue) -> None:
        with np.errstate(all="ignore"):
            experts.combine(outputs, routes, out, epilogue)

    def add_norm(
        self, partial: Floats, bias: Floats | None, residual: Floats, norm: Norm[Floats], out: Floats
    ) -> None:
        with np.errstate(all="ignore"):
            matmul.add_norm(partial, bias, residual, norm, out)

    def reorder(self, x: Floats | Normed[Floats], order: Array, out: Floats) -> None:
        with np.errstate(all="ignore"):
            out[:] = (matmul.rms_norm(x.residual, x.norm) if isinstance(x, Normed) else x)[:, order]

    def prepare_heads(self, qkv: Floats, norm: Norm[Floats] | None, out: Floats) -> None:
        with np.errstate(all="ignore"):
            heads.prepare_heads(self._capacity, qkv, norm, out)

    def attend(
        self,
        batch: Batch[Array],
        tables: Tables[Array],
        qkv: Floats,
        rope: Floats,
        cache: LayerCache[Array],
        out: Floats,
    ) -> None:
        arguments = batch.rows[: batch.counts[0]["rows"]], tables.pages, qkv, rope, cache, out
        with np.errstate(all="ignore"):
            if not self._decoding.attend(*arguments):
                attention.attend(*arguments)

    def sample(
        self,
        batch: Batch[Array],
        tables: Tables[Array],
        logits: Floats,
        picks: Array,
        *,
        known: int,
        plain: bool,
    ) -> None:
        with np.errstate(all="ignore"):
            sampling.sample(batch, tables, logits[:, : self._capacity.vocab_size], picks, known)
