"""Whether launches may overlap on this card: only if a thousand replays give the bits that they give without.

The trial runs one rank's own kernels and no collective, so ranks cannot hang each other in it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import numpy as np

from ..cuda.array import DeviceArray
from ..cuda.device import KernelDevice
from ..cuda.variants import GEMV_TOKENS
from ..device import (
    Epilogue,
    MatmulUse,
    Matrix,
    Norm,
    Normed,
    empty_routes,
    upload,
    upload_batch,
    upload_format,
    upload_tables,
)
from ..driver import DeviceError
from ..kv_cache import LayerCache, record_type
from ..spans import PAGE_TOKENS, Span
from .attention import random_format
from .result_cache import SelfCheckResult

log = logging.getLogger(__name__)

REPLAYS = 1000  # of each step
PAGES = 3  # of each request
# One token; eight, with drafts, where the smallest tile may join the GEMVs; GEMMs, add_norm and prefill.
STEPS = (
    [Span(0, 130, 131, 0)],
    [Span(0, 60, 67, 0, drafts=(0,) * 6), Span(1, 130, 131, 0)],
    [Span(0, 130, 131, 0), Span(1, 50, 73, 0)],
)


def overlap_is_safe(
    device: KernelDevice, uses: Sequence[MatmulUse], embedding: Matrix, kv_bits: Sequence[int]
) -> bool:
    """`uses` begins with a layer's qkv, o, gate_up and down. Overlap is left off, for the caller to set."""
    if not device.driver.card.overlaps:
        return False
    result = SelfCheckResult(device, uses, f"overlap with {sorted(kv_bits)}")
    if result.passed_before():
        return True
    finding = _first_finding(device, _one_layer(uses), embedding, kv_bits)
    device.kernels.overlap = False
    if finding:
        log.warning(
            "WARNING: on %s, overlapped launches %s. Serving without them, which is slower. "
            "Please report this; --no-pdl skips the trial.",
            device.description,
            finding,
        )
        return False
    result.record_pass()
    return True


def _one_layer(uses: Sequence[MatmulUse]) -> list[Matrix]:
    """Four matrices, and a router after them if any layer has one."""
    for index, use in enumerate(uses):
        if use.routing:
            return [each.matrix for each in (*uses[index - 2 : index + 2], use.routing.router)]
    return [use.matrix for use in uses[:4]]


def _first_finding(
    device: KernelDevice, matrices: Sequence[Matrix], embedding: Matrix, kv_bits: Sequence[int]
) -> str | None:
    for index, spans in enumerate(STEPS):
        if sum(span.stop - span.start for span in spans) > device.capacity.rows:
            continue
        with device.scratch():
            bits = sorted(kv_bits)[index % len(kv_bits)]
            try:
                finding = _Trial(device, matrices, embedding, spans, bits).finding()
            except DeviceError as error:  # caught here, so that the scratch memory is returned
                finding = f"cannot be run ({error})"
        if finding:
            return finding
    return None


class _Trial:
    """Two layers on two inputs in turn. With one, a kernel that read too early would find equal values."""

    def __init__(
        self,
        device: KernelDevice,
        matrices: Sequence[Matrix],
        embedding: Matrix,
        spans: Sequence[Span],
        bits: int,
    ) -> None:
        self._device, self._matrices, self._embedding = device, matrices, embedding
        rng, sizes, length = np.random.default_rng(0), device.capacity, PAGES * PAGE_TOKENS
        self._tokens = rng.integers(embedding.outputs, size=(2, len(spans), length), dtype=np.int32)
        pages = np.arange(len(spans) * PAGES).reshape(len(spans), PAGES)
        self._tables = upload_tables(device, self._tokens[0], pages)
        self._batch = upload_batch(device, spans, device.attention_work, PAGES)
        record = record_type(bits, sizes.head_size, device.dtype)
        self._cache = LayerCache(
            device.memory.zeros((pages.size, sizes.kv_heads, record.itemsize), np.uint8),
            upload_format(device, random_format(bits, sizes.kv_heads, sizes.head_size, PAGES)),
        )
        self._rope = upload(device, np.full((length, sizes.head_size // 2, 2), 0.5**0.5, np.float32))
        # A small gain keeps any model's activations finite.
        self._norm = Norm(upload(device, np.full(sizes.hidden, 0.25, np.float32)), 1e-5)

        rows, (qkv, o, gate_up, down, *router) = len(self._batch.rows), matrices
        self._experts = _Experts(device, router[0], gate_up, down, rows) if router else None
        self._residual, self._partial = (device.empty((rows, sizes.hidden), np.float32) for _ in range(2))
        # A model may have a permutation between two kernels of different widths, so a buffer takes the wider.
        self._heads = ((sizes.heads + 2 * sizes.kv_heads) * sizes.head_size, sizes.heads * sizes.head_size)
        self._normed, self._qkv, self._attended, self._gated = (
            device.memory.zeros((rows * max(widths),), device.dtype)
            for widths in (
                (sizes.hidden,),
                (qkv.outputs, self._heads[0]),
                (self._heads[1], o.inputs),
                (gate_up.outputs // 2, down.inputs),
            )
        )

    def finding(self) -> str | None:
        device = self._device
        device.kernels.overlap = False
        wanted = [self._run(turn, self._enqueue) for turn in range(2)]
        if wanted[0] == wanted[1]:
            return "cannot be tried, as two inputs give one result"
        device.kernels.overlap = True
        graph = device.capture(self._enqueue)
        for turn in range(REPLAYS):
            if self._run(turn, graph.replay) != wanted[turn % 2]:
                return f"gave other bits in replay {turn + 1} of a step of {len(self._residual)} tokens"
        return None

    def _run(self, turn: int, enqueue: Callable[[], None]) -> bytes:
        self._device.write(self._tables.tokens, self._tokens[turn % 2])
        enqueue()
        return self._device.read(self._residual).tobytes()

    def _enqueue(self) -> None:
        device, (qkv, o, gate_up, down, *_) = self._device, self._matrices
        device.gather(self._batch, self._tables, self._embedding, self._residual)
        x: DeviceArray | Normed[DeviceArray] = Normed(self._residual, self._norm)
        for _ in range(2):
            device.matmul(x, qkv, self._rows(self._qkv, qkv.outputs), Epilogue.ACTIVATION)
            heads, attended = map(self._rows, (self._qkv, self._attended), self._heads)
            device.attend(self._batch, self._tables, heads, self._rope, self._cache, attended)
            x = self._add(self._attended, o)
            if self._experts:
                x = self._experts.add(x, Normed(self._residual, self._norm))
                continue
            device.matmul(x, gate_up, self._rows(self._gated, gate_up.outputs // 2), Epilogue.SWIGLU)
            x = self._add(self._gated, down)

    def _add(self, buffer: DeviceArray, matrix: Matrix) -> DeviceArray | Normed[DeviceArray]:
        device, x = self._device, self._rows(buffer, matrix.inputs)
        if len(x) <= GEMV_TOKENS:
            device.matmul(x, matrix, self._residual, Epilogue.RESIDUAL)
            return Normed(self._residual, self._norm)
        normed = self._rows(self._normed, device.capacity.hidden)
        device.matmul(x, matrix, self._partial, Epilogue.PARTIAL)
        device.add_norm(self._partial, matrix.bias, self._residual, self._norm, normed)
        return normed

    def _rows(self, buffer: DeviceArray, width: int) -> DeviceArray:
        rows = len(self._residual)
        return buffer[: rows * width].reshape(rows, width)


class _Experts:
    def __init__(
        self, device: KernelDevice, router: Matrix, gate_up: Matrix, down: Matrix, rows: int
    ) -> None:
        self._device, self._matrices, sizes = device, (router, gate_up, down), device.capacity
        self._routes = empty_routes(device, sizes.experts, rows, sizes.top_k).first(rows)
        self._logits = device.empty((rows, sizes.experts + sizes.experts % 2), np.float32)
        self._gated = device.empty((rows * sizes.top_k, down.inputs), device.dtype)
        self._outputs = device.empty((rows * sizes.top_k, sizes.hidden), np.float32)

    def add(self, x: DeviceArray | Normed[DeviceArray], normed: Normed[DeviceArray]) -> Normed[DeviceArray]:
        device, routes, (router, gate_up, down) = self._device, self._routes, self._matrices
        device.matmul(x, router, self._logits, Epilogue.FLOAT)
        device.route(self._logits, None, routes, normalise=True)
        device.matmul_experts(normed, gate_up, routes, self._gated, Epilogue.SWIGLU)
        device.matmul_experts(self._gated, down, routes, self._outputs, Epilogue.PARTIAL)
        device.combine(self._outputs, routes, normed.residual, Epilogue.RESIDUAL)
        return normed
