"""Made-up steps of one rank's forward pass, as calls that the tuner can repeat.

Tokens are random and the weights are the model's, so activations and the routing to experts are realistic.
No collective runs, so ranks cannot hang each other here.
"""

from __future__ import annotations

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from ....gpu.batch import ROW
from ....gpu.cpu import latent
from ....gpu.cpu.attention import store
from ....gpu.cuda.array import Array
from ....gpu.cuda.contest import MAX_LAUNCHES, Repeatable
from ....gpu.cuda.device import KernelDevice
from ....gpu.cuda.records import PackedMatrix
from ....gpu.delta_net import pool_shape
from ....gpu.device import Epilogue, Mixture, upload_batch, upload_format, upload_tables
from ....gpu.kv_cache import PLAIN, LayerCache, record_type
from ....gpu.latent_cache import LATENT, latent_record_type
from ....gpu.selfcheck.attention import random_format_for
from ....gpu.selfcheck.error import random_values
from ....gpu.spans import PAGE_TOKENS, Span, pages_for
from ....gpu.trace import TracedCall
from ....models.decoder import Decoder

MAX_CONTEXT, MAX_REQUESTS = 8192, 48
POOL_BYTES, POOL_PAGES = 256 << 20, 1024  # at most: five times an H100's L2
NOISE_PAGES, NOISE_VALUES = 5, 65521  # that repeat; primes, so that no stride meets only equal ones
COLLECTIVES = ("all_reduce", "gather_logits")


@dataclass(frozen=True, slots=True)
class StepCall:
    operation: str
    function: Callable[..., None]
    arguments: dict[str, Any]

    def enqueue(self, **changes: Any) -> None:
        self.function(**self.arguments | changes)


class TrialSteps:
    """The layers of a shape share one KV pool, and these take at most an eighth of the free memory.

    They share a pool of recurrent states too. Spans start from its last entry, which stays zero, so that
    a call can be repeated.
    """

    def __init__(self, decoder: Decoder, kv_bits: int) -> None:
        self._decoder, rng = decoder, np.random.default_rng(0)
        self._device = device = cast(KernelDevice, decoder.device)
        sizes, room = device.capacity, min(POOL_BYTES, device.memory.allocator.free_bytes() // 8)
        blocks = {block.shape: block for block in decoder.config.attention_blocks}
        page_bytes = sum(block.page_bytes(PLAIN, device.kv_dtype) for block in blocks.values())
        self._pages = pages = min(max(room // page_bytes, 1), POOL_PAGES)
        self.context = min(decoder.config.context, MAX_CONTEXT)
        length = min(sizes.rows + self.context, pages * PAGE_TOKENS)
        self._formats = [random_format_for(shape, kv_bits, pages_for(length)) for shape in blocks]
        self._caches = []
        for (shape, block), format in zip(blocks.items(), self._formats, strict=True):
            record_bytes = block.page_bytes(kv_bits, device.kv_dtype) // shape.kv_heads
            pool = device.zeros((pages, shape.kv_heads, record_bytes), np.uint8)
            self._caches.append(LayerCache(pool, upload_format(device, format)))
        slots, vocab = min(sizes.slots, MAX_REQUESTS), decoder.loaded.embedding.outputs
        tokens = rng.integers(vocab, size=(slots, length), dtype=np.int32)
        self._tables = upload_tables(device, tokens, np.zeros((slots, pages_for(length))))
        self._states = dict(zip(decoder.blocks, decoder.new_states(0, length, entries=0), strict=True))
        self._state_pool = device.zeros(
            pool_shape(slots + 1, sizes.delta_value_heads, device.dtype), np.uint8
        )
        self._abridged = decoder.abridged().blocks
        self._parameters: dict[str, list[str]] = {}
        self._alike: dict[object, list[PackedMatrix]] = defaultdict(list)
        for matrix in (each for block in decoder.blocks for each in block.matrices.values()):
            self._alike[matrix.shape, len(matrix.records)].append(matrix)
        self._noise = np.tile(random_values(rng, (NOISE_VALUES,), device.dtype), 16)

    def fill_pool(self) -> None:
        """With random keys and values, in place of zeros."""
        count = min(NOISE_PAGES, self._tables.pages.shape[1])
        rows = np.array([(0, position) for position in range(count * PAGE_TOKENS)], ROW)
        for shape, format, cache in zip(
            self._device.capacity.attention, self._formats, self._caches, strict=True
        ):
            pages = np.zeros((count, *cache.pool.shape[1:]), np.uint8)
            heads = np.resize(self._noise, (len(rows), shape.kv_heads, 2, shape.head_size)).astype(np.float32)
            table, dtype = np.arange(count)[None], self._device.kv_dtype
            if shape.latent:
                records = pages.view(latent_record_type(format.bits, dtype))[..., 0]
                latent.store(records, format, rows, table, heads[:, 0, 0, :LATENT], heads[:, :, 0, LATENT:])
            else:
                store(
                    pages.view(record_type(format.bits, shape.head_size, dtype))[..., 0],
                    format,
                    rows,
                    table,
                    heads,
                )
            self._repeat(pages, cache.pool)

    def spans(self, requests: int, tokens: int, context: int) -> list[Span]:
        """Each request has `tokens` new ones, after as much of `context` as fits. Empty if they do not."""
        sizes, (slots, length) = self._device.capacity, self._tables.tokens.shape
        stop = min(context + tokens, length, self._pages // requests * PAGE_TOKENS)
        if requests > slots or requests * tokens > sizes.rows or stop < tokens:
            return []
        samples = tokens * (requests * tokens <= sizes.samples)
        return [Span(slot, stop - tokens, stop, samples) for slot in range(requests)]

    def calls(self, spans: Sequence[Span], *, whole: bool = False) -> list[StepCall]:
        """Through each kind of layer twice, or the `whole` model. They hold until the next are made."""
        device, decoder, traced = self._device, copy.copy(self._decoder), list[TracedCall]()
        pages = np.zeros(self._tables.pages.shape, np.int32)
        each = pages_for(spans[0].stop)
        order = np.random.default_rng(0).permutation(len(spans) * each)  # the same for each candidate
        pages[: len(spans), :each] = order.reshape(len(spans), each)
        device.write(self._tables.pages, pages)
        restoring = [msgspec.structs.replace(span, restore=len(self._state_pool) - 1) for span in spans]
        batch = upload_batch(device, restoring, device.attention_work, pages.shape[1])
        decoder.blocks = decoder.blocks if whole else self._abridged
        twin = decoder.traced(traced.append)
        twin.forward(batch, self._tables, [self._states[block] for block in decoder.blocks])
        if spans[0].samples:
            twin.logits(batch)
        return [self._call(call, spans[0].stop) for call in traced if call.operation not in COLLECTIVES]

    def work(self, call: StepCall, spans: Sequence[Span]) -> Repeatable:
        """The call as it is, and then on each other layer's weights, or on other parts of the pool."""
        varied = {name: [*self._others(value, spans)] for name, value in call.arguments.items()}
        varied = {name: values for name, values in varied.items() if values}

        def launch(turn: int, out: Array) -> None:
            call.enqueue(out=out, **{name: values[turn % len(values)] for name, values in varied.items()})

        values = call.arguments.values()
        kind = tuple(it if isinstance(it, Epilogue) else getattr(it, "shape", type(it)) for it in values)
        launches = [partial(launch, turn) for turn in range(max(map(len, varied.values()), default=1))]
        room = [array for it in values if isinstance(it, Mixture) for array in (it.gated, it.outputs)]
        return Repeatable(launches, call.arguments["out"], Epilogue.RESIDUAL in kind, room, kind)

    def randomize_qkv(self, call: StepCall) -> None:
        """From a normal distribution. Some models' scores are so large that rounding decides the softmax."""
        for name in call.arguments.keys() & {"qkv", "absorbed", "q", "kv"}:
            self._repeat(self._noise, call.arguments[name].view(self._device.dtype))

    def _others(self, value: object, spans: Sequence[Span]) -> Iterator[object]:
        if isinstance(value, PackedMatrix):
            yield value
            yield from (each for each in self._alike[value.shape, len(value.records)] if each is not value)
        elif isinstance(value, LayerCache):
            used = len(spans) * pages_for(spans[0].stop)
            for first in range(0, len(value.pool) - used + 1, used)[:MAX_LAUNCHES]:
                yield replace(value, pool=value.pool[first : first + used])

    def _call(self, traced: TracedCall, context: int) -> StepCall:
        """A shard looks up its own tokens, as if it had the whole embedding.

        A sliding window is cut to less than the context, or no comparison would see it hide a key.
        """
        operation = "gather" if traced.operation == "embed" else traced.operation
        function = getattr(self._device, operation)
        if operation not in self._parameters:
            self._parameters[operation] = list(inspect.signature(function).parameters)
        arguments = dict(zip(self._parameters[operation], traced.arguments, strict=False))
        arguments |= traced.enqueue.keywords
        for name, value in arguments.items():
            if isinstance(value, LayerCache):
                window = value.window and min(value.window, max(3 * context // 4, 1))
                arguments[name] = replace(self._caches[arguments["options"].shape], window=window)
        if operation == "delta_net":
            arguments["pool"] = self._state_pool
        return StepCall(operation, function, arguments)

    def _repeat(self, values: NDArray[Any], array: Array) -> None:
        for first in range(0, len(array), len(values)):
            part = array[first : first + len(values)]
            self._device.write(part, values[: len(part)])
