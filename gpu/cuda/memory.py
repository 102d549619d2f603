"""Device memory, and copies to and from it through fixed pinned buffers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..driver import Driver, Event
from .arena import ALIGNMENT, Allocator
from .array import DeviceArray, expect

SEGMENTS, SEGMENT_BYTES = 4, 4 << 20


class Memory:
    def __init__(self, driver: Driver, result_bytes: int, allocator: Allocator | None = None) -> None:
        self._driver, self.allocator = driver, allocator or driver
        self._arrays: list[DeviceArray] = []
        self._counters: list[DeviceArray] = []
        # Copies take turns through a ring. A segment is reused only after the event that closed it.
        self._ring = driver.allocate_pinned(SEGMENTS * SEGMENT_BYTES).reshape(SEGMENTS, SEGMENT_BYTES)
        self._closed: list[Event | None] = [None] * SEGMENTS
        self._segment, self._used = 0, 0
        self._results = [driver.allocate_pinned(result_bytes) for _ in range(2)]

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        kind = np.dtype(dtype)
        address = self.allocator.allocate(max(1, math.prod(shape) * kind.itemsize))
        self._arrays.append(DeviceArray(address, shape, kind))
        return self._arrays[-1]

    @property
    def used_bytes(self) -> int:
        return sum(-(-max(1, array.nbytes) // ALIGNMENT) * ALIGNMENT for array in self._arrays)

    def on_host(self, shape: tuple[int, ...]) -> DeviceArray:
        """Bytes in the host's memory that kernels can address. They are never freed."""
        return DeviceArray(self._driver.allocate_mapped(math.prod(shape)), shape, np.dtype(np.uint8))

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        """Zeros of uint32 are counters of blocks, which every launch must leave at zero."""
        array = self.empty(shape, dtype)
        self._driver.fill(array.address, 0, array.nbytes)
        if array.dtype == np.uint32:
            self._counters.append(array)
        return array

    def counters_are_clear(self) -> bool:
        return not any(self.read(each).any() for each in self._counters)

    def clear_counters(self) -> None:
        """After a kernel that may be wrong."""
        for each in self._counters:
            self._driver.fill(each.address, 0, each.nbytes)

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """Free, at the end of the block, every array that was allocated within it."""
        kept = len(self._arrays)
        yield
        while len(self._arrays) > kept:
            array = self._arrays.pop()
            self._counters = [each for each in self._counters if each is not array]
            self.allocator.release(array.address)

    def write(self, array: DeviceArray, values: NDArray[Any]) -> None:
        expect(array, values.shape, values.dtype)
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        for start in range(0, len(data), SEGMENT_BYTES):
            piece = data[start : start + SEGMENT_BYTES]
            pinned = self._take(len(piece))
            pinned[:] = piece
            self._driver.copy_to_device(array.address + start, pinned)

    def write_joined(self, array: DeviceArray, parts: Sequence[NDArray[Any]]) -> None:
        """Matrices side by side. They are joined in pinned memory, so the host copies each byte once."""
        expect(array, (len(parts[0]), sum(part.shape[1] for part in parts)), parts[0].dtype)
        step = SEGMENT_BYTES // array[:1].nbytes if len(array) else 1
        for start in range(0, len(array), step):
            rows = array[start : start + step]
            pinned = self._take(rows.nbytes)
            joined = pinned.view(rows.dtype).reshape(rows.shape)
            np.concatenate([part[start : start + step] for part in parts], axis=1, out=joined)
            self._driver.copy_to_device(rows.address, pinned)

    def read(self, array: DeviceArray) -> NDArray[Any]:
        data = np.empty(array.nbytes, np.uint8)
        for start in range(0, len(data), SEGMENT_BYTES):
            piece = data[start : start + SEGMENT_BYTES]
            pinned = self._take(len(piece))
            self._driver.copy_to_host(pinned, array.address + start)
            self._driver.record().wait()
            piece[:] = pinned
        return data.view(array.dtype).reshape(array.shape)

    def start_read(self, array: DeviceArray) -> Callable[[], NDArray[Any]]:
        self._results.reverse()
        pinned = self._results[0][: array.nbytes]
        if array.nbytes:
            self._driver.copy_to_host(pinned, array.address)
        copied = self._driver.record()

        def result() -> NDArray[Any]:
            copied.wait()
            return pinned.copy().view(array.dtype).reshape(array.shape)

        return result

    def _take(self, nbytes: int) -> NDArray[np.uint8]:
        if self._used + nbytes > SEGMENT_BYTES:
            self._closed[self._segment] = self._driver.record()
            self._segment, self._used = (self._segment + 1) % SEGMENTS, 0
            if closed := self._closed[self._segment]:
                closed.wait()
        start = self._used
        self._used += -(-nbytes // 256) * 256
        return self._ring[self._segment, start : start + nbytes]
